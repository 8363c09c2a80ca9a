// Pooling on channels-last arrays, with vectors across the channels.
#include <cmath>

#include "backends/api/staged.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/simd/tables.h"
#include "backends/cpu/thread_pool.h"
#include "backends/cpu/windows.h"

namespace shardgrad::detail {
namespace {

constexpr auto kChannelsLast = Staged::Layout::channels_last;

// The rows (axis 0) or the columns (axis 1) of the image that one window covers.
struct Reach {
  int64_t first, count, step;
};

Reach reach_of(const Window& window, size_t axis, int64_t position, int64_t size) {
  const int64_t origin = position * window.stride[axis] - window.padding[axis];
  const int64_t step = window.dilation[axis];
  const auto [start, stop] = steps_inside(origin, step, window.kernel[axis], size);
  return {origin + start * step, std::max<int64_t>(stop - start, 0), step};
}

Reach adaptive_reach(int64_t position, int64_t positions, int64_t size) {
  const int64_t first = position * size / positions;
  return {first, ceil_div((position + 1) * size, positions) - first, 1};
}

template <class T>
void max_pool_as(const Strided& out, const Strided& index, const Strided& in,
                 const Window& window) {
  const int64_t channels = in.shape[1];
  const Pair image{in.shape[2], in.shape[3]};
  const Pair pooled{out.shape[2], out.shape[3]};
  const int64_t taps = std::min(window.kernel[0], image[0]) * std::min(window.kernel[1], image[1]);
  const auto max_of_pixels = row_kernels<T>().max_of_pixels;
  const auto pool_rows = [&](int64_t begin, int64_t end) {
    SmallVector<int32_t, 64> pixels(taps);
    for (int64_t row = begin; row < end; ++row) {
      const T* source = in.as<T>() + row / pooled[0] * image[0] * image[1] * channels;
      const Reach down = reach_of(window, 0, row % pooled[0], image[0]);
      for (int64_t column = 0; column < pooled[1]; ++column) {
        const Reach across = reach_of(window, 1, column, image[1]);
        int64_t count = 0;
        for (int64_t i = 0; i < down.count; ++i) {
          const int64_t first = (down.first + i * down.step) * image[1] + across.first;
          for (int64_t j = 0; j < across.count; ++j) pixels[count++] = first + j * across.step;
        }
        const int64_t at = (row * pooled[1] + column) * channels;
        if (count > 0) {
          max_of_pixels(out.as<T>() + at, index.as<int32_t>() + at, source, channels, pixels.data(),
                        count);
        } else {  // A dilated window can step over a small image.
          std::fill_n(out.as<T>() + at, channels, identity_of<T>(Combine::max));
          std::fill_n(index.as<int32_t>() + at, channels, 0);
        }
      }
    }
  };
  parallel_ranges(out.shape[0] * pooled[0], grain_for(pooled[1] * channels * taps), pool_rows);
}

// One channel's mean over a window, with each value divided before it is added.
template <class T>
T sum_of_shares(const T* plane, Reach down, Reach across, Pair strides, T area) {
  double total = 0;
  for (int64_t i = 0; i < down.count; ++i) {
    const T* row = plane + (down.first + i * down.step) * strides[0];
    for (int64_t j = 0; j < across.count; ++j) {
      total += row[(across.first + j * across.step) * strides[1]] / double{area};
    }
  }
  return static_cast<T>(total);
}

template <class T>
void average_pool_as(const Strided& pooled, const Strided& image,
                     const std::optional<Window>& window, bool backward) {
  const int64_t channels = image.shape[1];
  const Pair from{image.shape[2], image.shape[3]};
  const Pair to{pooled.shape[2], pooled.shape[3]};
  const auto reach = [&](size_t axis, int64_t position) {
    return window ? reach_of(*window, axis, position, from[axis])
                  : adaptive_reach(position, to[axis], from[axis]);
  };
  const auto add_rows = formula_kernels<T>().combine_rows[static_cast<size_t>(Combine::sum)];
  const auto add_up = formula_kernels<T>().fold[static_cast<size_t>(Combine::sum)];
  // `spare` holds one pixel.
  const auto pool_pixel = [&](T* mean, T* picture, Reach down, Reach across, T* spare) {
    const T area = window ? window->kernel[0] * window->kernel[1] : down.count * across.count;
    for (int64_t c = 0; c < channels; ++c) backward ? spare[c] = mean[c] / area : mean[c] = 0;
    for (int64_t i = 0; i < down.count && across.count > 0; ++i) {
      const Rows<T> seen{
          picture + ((down.first + i * down.step) * from[1] + across.first) * channels,
          across.step * channels};
      if (backward) {
        add_rows(seen, {spare, 0}, across.count, channels);
        continue;
      }
      std::fill_n(spare, channels, T{0});  // Summing by rows keeps a large window's digits.
      add_rows({spare, 0}, seen, across.count, channels);
      add_rows({mean, 0}, {spare, 0}, 1, channels);
    }
    if (backward) return;
    for (int64_t c = 0; c < channels; ++c) mean[c] /= area;
    if (std::isfinite(add_up(mean, channels))) return;
    for (int64_t c = 0; c < channels; ++c) {  // A sum may overflow where the mean does not.
      if (std::isfinite(mean[c])) continue;
      mean[c] = sum_of_shares(picture + c, down, across, {from[1] * channels, channels}, area);
    }
  };
  const int64_t size = from[0] * from[1] * channels;
  parallel_ranges(image.shape[0], grain_for(size), [&](int64_t begin, int64_t end) {
    const Scratch spare(*image.device, dtype_of<T>(), {channels});
    for (int64_t n = begin; n < end; ++n) {
      T* picture = image.as<T>() + n * size;
      T* mean = pooled.as<T>() + n * to[0] * to[1] * channels;
      if (backward) std::fill_n(picture, size, T{0});
      for (int64_t row = 0; row < to[0]; ++row) {
        for (int64_t column = 0; column < to[1]; ++column, mean += channels) {
          pool_pixel(mean, picture, reach(0, row), reach(1, column), spare->as<T>());
        }
      }
    }
  });
}

}  // namespace

void CpuBackend::max_pool(const Strided& out, const Strided& index, const Strided& in,
                          const Window& window) {
  if (out.numel() == 0) return;
  with_float_type(is_floating_point(in.dtype) ? in.dtype : DType::float64, [&]<class T>(T) {
    const Staged values = Staged::output(out, dtype_of<T>(), kChannelsLast);
    const Staged places = Staged::output(index, DType::int32, kChannelsLast);
    max_pool_as<T>(*values, *places, *Staged::input(in, dtype_of<T>(), kChannelsLast), window);
    values.write_back();
    places.write_back();
  });
}

void CpuBackend::average_pool(const Strided& pooled, const Strided& image,
                              const std::optional<Window>& window, bool backward) {
  const Strided& out = backward ? image : pooled;
  if (out.numel() == 0) return;
  with_float_type(out.dtype, [&]<class T>(T) {
    const Staged result = Staged::output(out, dtype_of<T>(), kChannelsLast);
    const Staged source = Staged::input(backward ? pooled : image, dtype_of<T>(), kChannelsLast);
    average_pool_as<T>(backward ? *source : *result, backward ? *result : *source, window,
                       backward);
    result.write_back();
  });
}

}  // namespace shardgrad::detail
