// Pooling, with a thread for each element that is written.
#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/threads.h"

namespace shardgrad::detail::cuda {
namespace {

// The places of the arrays in a walk.
constexpr size_t kOut = 0, kPlane = 1, kRow = 2, kColumn = 3, kIndex = 4;

// The rows or the columns of the image that one window covers.
struct Reach {
  int64_t first, count, step;

  [[nodiscard]] __device__ bool covers(int64_t position) const {
    return position >= first && position < first + count * step && (position - first) % step == 0;
  }
};

// How the windows lie along the height or the width.
struct Axis {
  int64_t image, pooled;  // The two sizes.
  int64_t kernel, stride, padding, dilation;
  bool adapts;
  Padding<7> unused{};

  [[nodiscard]] __device__ Reach reach(int64_t position) const {
    if (adapts) {
      const int64_t first = position * image / pooled;
      return {first, ceil_div((position + 1) * image, pooled) - first, 1};
    }
    const int64_t origin = position * stride - padding;
    const int64_t start = origin >= 0 ? 0 : ceil_div(-origin, dilation);
    const int64_t stop = std::min(kernel, ceil_div(image - origin, dilation));
    return {origin + start * dilation, stop > start ? stop - start : 0, dilation};
  }

  // The windows that may cover a position of the image.
  [[nodiscard]] __device__ Range windows_near(int64_t position) const {
    if (adapts) return {position * pooled / image, ceil_div((position + 1) * pooled, image)};
    const int64_t earliest = position + padding - (kernel - 1) * dilation;
    return {earliest > 0 ? ceil_div(earliest, stride) : 0,
            std::min(pooled, (position + padding) / stride + 1)};
  }

  // What a mean divides by: padding counts.
  [[nodiscard]] __device__ int64_t extent(Reach reach) const {
    return adapts ? reach.count : kernel;
  }
};

struct Pooling {
  Walk walk;  // Over the output, with the start of the input's plane for each element.
  Array in;
  int64_t row_step, column_step;
  Axis down, across;

  template <class T>
  [[nodiscard]] __device__ T input(const Loop::Offsets& at, int64_t row, int64_t column) const {
    return in.load<T>(at[kPlane] + row * row_step + column * column_step);
  }
};

Pooling plan_pooling(const Strided& out, const Strided& in, const Strided* index,
                     const std::optional<Window>& window, bool backward) {
  const Strided planes{.shape = out.shape, .strides = {in.strides[0], in.strides[1], 0, 0}};
  const Strided rows = counter(out.shape, 2);
  const Strided columns = counter(out.shape, 3);
  const Window w = window.value_or(Window{});
  const auto axis = [&](size_t i) {
    return Axis{(backward ? out : in).shape[2 + i],
                (backward ? in : out).shape[2 + i],
                w.kernel[i],
                w.stride[i],
                w.padding[i],
                w.dilation[i],
                !window};
  };
  return {Walk(Loop(out.shape, {&out, &planes, &rows, &columns, index}, kOut)),
          in,
          in.strides[2],
          in.strides[3],
          axis(0),
          axis(1)};
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads) pool_maxima(Array out, Array index, Pooling plan) {
  if (thread_number() >= plan.walk.count()) return;
  const Loop::Offsets at = plan.walk.offsets(thread_number());
  const Reach down = plan.down.reach(at[kRow]);
  const Reach across = plan.across.reach(at[kColumn]);
  T best = identity_of<T>(Combine::max);
  int64_t where = 0;
  for (int64_t i = 0; i < down.count; ++i) {
    for (int64_t j = 0; j < across.count; ++j) {
      const int64_t row = down.first + i * down.step;
      const int64_t column = across.first + j * across.step;
      const T value = plan.input<T>(at, row, column);
      if (i + j == 0 || value > best || Lane<T>(value).is_nan()) {
        best = value;
        where = row * plan.across.image + column;
      }
    }
  }
  out.store(at[kOut], best);
  if (index.exists()) index.store(at[kIndex], where);
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads) pool_means(Array out, Pooling plan) {
  if (thread_number() >= plan.walk.count()) return;
  const Loop::Offsets at = plan.walk.offsets(thread_number());
  const Reach down = plan.down.reach(at[kRow]);
  const Reach across = plan.across.reach(at[kColumn]);
  const auto sum_times = [&](T factor) {
    T total = 0;
    for (int64_t i = 0; i < down.count; ++i) {
      T of_row = 0;  // Summing by rows keeps a large window's digits.
      for (int64_t j = 0; j < across.count; ++j) {
        of_row +=
            plan.input<T>(at, down.first + i * down.step, across.first + j * across.step) * factor;
      }
      total += of_row;
    }
    return total;
  };
  const auto area = static_cast<T>(plan.down.extent(down) * plan.across.extent(across));
  const T mean = sum_times(1) / area;
  // The sum may overflow where the mean does not.
  out.store(at[kOut], std::isfinite(mean) ? mean : sum_times(1 / area));
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads) spread_means(Array out, Pooling plan) {
  if (thread_number() >= plan.walk.count()) return;
  const Loop::Offsets at = plan.walk.offsets(thread_number());
  const Range rows = plan.down.windows_near(at[kRow]);
  const Range columns = plan.across.windows_near(at[kColumn]);
  T total = 0;
  for (int64_t row = rows.start; row < rows.stop; ++row) {
    const Reach down = plan.down.reach(row);
    for (int64_t column = columns.start; column < columns.stop; ++column) {
      const Reach across = plan.across.reach(column);
      if (!down.covers(at[kRow]) || !across.covers(at[kColumn])) continue;
      total += plan.input<T>(at, row, column) /
               static_cast<T>(plan.down.extent(down) * plan.across.extent(across));
    }
  }
  out.store(at[kOut], total);
}

}  // namespace

void CudaBackend::max_pool(const Strided& out, const Strided& index, const Strided& in,
                           const Window& window) {
  with_compute_type(in.dtype, [&]<class T>(T) {
    const bool finds_places = index.numel() > 0;
    run_threads(out, out.numel(), pool_maxima<T>, out, finds_places ? Array(index) : Array(),
                plan_pooling(out, in, finds_places ? &index : nullptr, window, false));
  });
}

void CudaBackend::average_pool(const Strided& pooled, const Strided& image,
                               const std::optional<Window>& window, bool backward) {
  const Strided& out = backward ? image : pooled;
  with_float_type(out.dtype, [&]<class T>(T) {
    run_threads(out, out.numel(), backward ? spread_means<T> : pool_means<T>, out,
                plan_pooling(out, backward ? pooled : image, nullptr, window, backward));
  });
}

}  // namespace shardgrad::detail::cuda
