// Pooling on channels-last arrays, with vectors across the channels.
#include <cmath>
#include <vector>

#include "backends/api/staged.h"
#include "backends/base/on_host.h"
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
void max_pool_as(const Strided& out, int32_t* index, const Strided& in, const Window& window) {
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
        int32_t* const places = index != nullptr ? index + at : nullptr;
        if (count > 0) {
          max_of_pixels(out.as<T>() + at, places, source, channels, pixels.data(), count);
        } else {  // A dilated window can step over a small image.
          std::fill_n(out.as<T>() + at, channels, identity_of<T>(Combine::max));
          if (places != nullptr) std::fill_n(places, channels, 0);
        }
      }
    }
  };
  parallel_ranges(out.shape[0] * pooled[0], grain_for(pooled[1] * channels * taps), pool_rows);
}

// If no places are wanted, a row-major image is pooled as it lies, and only the result is turned.
// The maximum goes down a window's rows, and then over lines that each have one tap of every
// window.
template <class T>
void max_pool_by_rows(const Strided& out, const Strided& in, const Window& window) {
  constexpr int64_t kChannels = 16;
  const int64_t channels = in.shape[1], width = in.shape[3], columns = out.shape[3];
  const int64_t blocks = ceil_div(channels, kChannels);
  const int64_t taps = round_up(window.kernel[1], 4);  // Transposing is fast in fours.
  const int64_t padded = width + 2 * window.padding[1] + taps - window.kernel[1];
  const auto max_of_rows = row_kernels<T>().max_of_rows;
  const auto transpose = gemm_kernels<T>().transpose;
  const auto pool_rows = [&](int64_t begin, int64_t end) {
    const Scratch memory(*out.device, dtype_of<T>(), {padded + (taps + kChannels) * columns});
    T* const line = memory->as<T>();
    const Rows<T> by_tap{line + padded, columns}, maxima{by_tap[taps], columns};
    std::fill_n(line, padded, identity_of<T>(Combine::max));
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task / blocks, first = task % blocks * kChannels;
      const int64_t count = std::min(kChannels, channels - first);
      const Reach down = reach_of(window, 0, row % out.shape[2], in.shape[2]);
      const T* source = in.as<T>() + row / out.shape[2] * in.strides[0] + first * in.strides[1] +
                        down.first * in.strides[2];
      const bool is_ready = down.count == 1 && padded == width;
      for (int64_t i = 0; i < count; ++i, source += in.strides[1]) {
        if (!is_ready)
          max_of_rows(line + window.padding[1], {source, in.strides[2]}, down.count, width);
        transpose(by_tap, {is_ready ? source : line, window.stride[1]}, columns, taps);
        max_of_rows(maxima[i], by_tap, window.kernel[1], columns);
      }
      transpose({out.as<T>() + row * columns * channels + first, channels}, maxima, count, columns);
    }
  };
  parallel_ranges(out.shape[0] * out.shape[2] * blocks,
                  grain_for(std::min(kChannels, channels) * width), pool_rows);
}

bool suits_rows(const Strided& out, const Strided& in, const Window& window) {
  return in.strides[3] == 1 && in.numel() > 0 && out.shape[3] >= 16 && window.kernel[1] <= 32 &&
         window.dilation == Pair{1, 1};
}

// Along one side, the tables that make each window's mean or, `backward`, spread it.
template <class T>
class Averaging {
 public:
  Averaging(const std::optional<Window>& window, size_t side, int64_t size, int64_t windows,
            bool backward)
      : rows_(backward ? size : windows) {
    const auto for_each_tap = [&](const auto& use) {
      for (int64_t position = 0; position < windows; ++position) {
        const Reach reach = window ? reach_of(*window, side, position, size)
                                   : adaptive_reach(position, windows, size);
        for (int64_t i = 0, pixel = reach.first; i < reach.count; ++i, pixel += reach.step) {
          use(backward ? pixel : position, backward ? position : pixel,
              window ? window->kernel[side] : reach.count);
        }
      }
    };
    std::vector<int64_t> counts(rows_);
    for_each_tap([&](int64_t row, int64_t, int64_t) { taps_ = std::max(taps_, ++counts[row]); });
    index_.resize(checked_mul(rows_, taps_), -1);
    weights_.resize(index_.size());
    for_each_tap([&](int64_t row, int64_t source, int64_t count) {
      const int64_t at = row * taps_ + --counts[row];
      index_[at] = source;
      weights_[at] = T{1} / count;
    });
  }

  [[nodiscard]] Blend<T> rows(int64_t first, int64_t count) const {
    return {count, taps_, index_.data() + first * taps_, weights_.data() + first * taps_};
  }

 private:
  int64_t rows_, taps_ = 0;
  std::vector<int64_t> index_;
  std::vector<T> weights_;
};

// Each row of `out` is blended from rows of `in`, and then along itself. Values are divided before
// they are added, so a sum cannot overflow.
template <class T>
void blend_images(const Strided& out, const Strided& in, const Averaging<T>& down,
                  const Averaging<T>& across) {
  const int64_t channels = in.shape[1];
  const int64_t height = out.shape[2];
  const int64_t in_row = in.shape[3] * channels, out_row = out.shape[3] * channels;
  const int64_t in_image = in.shape[2] * in_row;
  const Blend<T> columns = across.rows(0, out.shape[3]);
  const auto blend = row_kernels<T>().blend_rows;
  parallel_ranges(out.shape[0] * height, grain_for(std::max(in_image / height, out_row)),
                  [&](int64_t begin, int64_t end) {
                    const Scratch line(*out.device, dtype_of<T>(), {in_row});
                    for (int64_t row = begin; row < end; ++row) {
                      blend({line->as<T>(), 0}, {in.as<T>() + row / height * in_image, in_row},
                            down.rows(row % height, 1), in_row);
                      blend({out.as<T>() + row * out_row, channels}, {line->as<T>(), channels},
                            columns, channels);
                    }
                  });
}

// Images that must first be turned or converted go a few at a time, so that they are still in the
// cache when they are pooled.
void for_each_few_images(const Strided& in, DType dtype,
                         FunctionRef<void(const Strided&, Range)> pool) {
  const int64_t images = in.shape[0];
  const bool is_ready = in.dtype == dtype && in.permuted({0, 2, 3, 1}).is_contiguous();
  const int64_t each = is_ready ? images : grain_for(in.numel() / images / 2);
  in.backend().launch_each(ceil_div(images, each), in.numel(), [&](int64_t i) {
    const Range part{i * each, std::min(images, (i + 1) * each)};
    pool(*Staged::input(in.sliced(0, part), dtype, kChannelsLast), part);
  });
}

}  // namespace

void CpuBackend::max_pool(const Strided& out, const Strided& index, const Strided& in,
                          const Window& window) {
  if (out.numel() == 0) return;
  with_float_type(is_floating_point(in.dtype) ? in.dtype : DType::float64, [&]<class T>(T) {
    const Staged values = Staged::output(out, dtype_of<T>(), kChannelsLast);
    const bool finds_places = index.numel() > 0;
    const Staged places = Staged::output(index, DType::int32, kChannelsLast);
    if (!finds_places && in.dtype == dtype_of<T>() && suits_rows(out, in, window)) {
      max_pool_by_rows<T>(*values, in, window);
    } else {
      for_each_few_images(in, dtype_of<T>(), [&](const Strided& images, Range part) {
        max_pool_as<T>(values->sliced(0, part),
                       finds_places ? places->sliced(0, part).as<int32_t>() : nullptr, images,
                       window);
      });
    }
    values.write_back();
    places.write_back();
  });
}

void CpuBackend::average_pool(const Strided& pooled, const Strided& image,
                              const std::optional<Window>& window, bool backward) {
  const Strided& out = backward ? image : pooled;
  if (out.numel() == 0) return;
  // A plain mean needs no transposing, if there is a wider type to sum in.
  if (!backward && !window && out.shape[2] * out.shape[3] == 1 && out.dtype != DType::float64) {
    const Scratch total(*out.device, DType::float64, out.shape);
    reduce(*total, Combine::sum, {Formula::identity, DType::float32, {image}}, image.shape);
    return map(out,
               {Formula::div, DType::float64, {*total, Scalar(image.shape[2] * image.shape[3])}});
  }
  with_float_type(out.dtype, [&]<class T>(T) {
    const Staged result = Staged::output(out, dtype_of<T>(), kChannelsLast);
    const auto averaging = [&](int64_t side) {
      return on_host(image.shape[2 + side], [&] {
        return Averaging<T>(window, side, image.shape[2 + side], pooled.shape[2 + side], backward);
      });
    };
    const Averaging<T> down = averaging(0), across = averaging(1);
    for_each_few_images(backward ? pooled : image, dtype_of<T>(),
                        [&](const Strided& images, Range part) {
                          blend_images(result->sliced(0, part), images, down, across);
                        });
    result.write_back();
  });
}

}  // namespace shardgrad::detail
