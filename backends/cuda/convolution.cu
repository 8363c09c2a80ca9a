// Convolution where cuDNN's is not used: as matrix products, on channels-last arrays. The patches
// under a bounded number of output pixels at a time are laid out as the rows of a matrix (im2col).
#include "backends/api/staged.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/cudnn_convolution.h"
#include "backends/cuda/gemm.h"
#include "backends/cuda/threads.h"

namespace shardgrad::detail::cuda {
namespace {

using Result = Convolution::Result;

constexpr int64_t kChunkElements = int64_t{1} << 25;

// Patches are (output pixels, groups, kernel height, kernel width, channels of a group). Pixels and
// rows are numbered through the whole batch.
struct Geometry {
  Window window;
  Pair image, output;
  int64_t groups, channels;  // `channels` is for one group.

  [[nodiscard]] __host__ __device__ int64_t patch() const {
    return window.kernel[0] * window.kernel[1] * channels;
  }

  // Along an axis, what a tap of the window at an output position sees. It may be in the padding.
  [[nodiscard]] __host__ __device__ int64_t seen(size_t axis, int64_t position, int64_t tap) const {
    return position * window.stride[axis] - window.padding[axis] + tap * window.dilation[axis];
  }

  // The output position whose tap sees an image position, or -1.
  [[nodiscard]] __device__ int64_t seer(size_t axis, int64_t position, int64_t tap) const {
    int64_t steps = position - seen(axis, 0, tap);
    if (steps < 0 || take_digit(steps, window.stride[axis]) != 0) return -1;
    return steps < output[axis] ? steps : -1;
  }
};

// A thread copies a pack of one tap's channels.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    gather_patches(Floats patches, Floats x, Geometry shape, Range pixels) {
  int64_t rest = thread_number();
  const int64_t channel = take_digit(rest, ceil_div(shape.channels, kPackSize<T>)) * kPackSize<T>;
  const int64_t to = rest * shape.channels + channel;
  const int64_t j = take_digit(rest, shape.window.kernel[1]);
  const int64_t i = take_digit(rest, shape.window.kernel[0]);
  const int64_t group = take_digit(rest, shape.groups);
  rest += pixels.start;
  if (rest >= pixels.stop) return;
  const int64_t column = shape.seen(1, take_digit(rest, shape.output[1]), j);
  const int64_t row = shape.seen(0, take_digit(rest, shape.output[0]), i);
  const int count = std::min<int64_t>(shape.channels - channel, int64_t{kPackSize<T>});
  Pack<T> values{};
  if (row >= 0 && row < shape.image[0] && column >= 0 && column < shape.image[1]) {
    const int64_t pixel = (rest * shape.image[0] + row) * shape.image[1] + column;
    values = x.load<T>(Run{(pixel * shape.groups + group) * shape.channels + channel, 1, count});
  }
  patches.store<T>(Run{to, 1, count}, values);
}

// A thread collects all that the patches hold for one element of x, so it needs no atomics.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    add_patches(T* x, const T* patches, Geometry shape, Range pixels, Range elements) {
  const int64_t element = elements.start + thread_number();
  if (element >= elements.stop) return;
  int64_t rest = element;
  const int64_t channel = take_digit(rest, shape.channels);
  const int64_t group = take_digit(rest, shape.groups);
  const int64_t column = take_digit(rest, shape.image[1]);
  const int64_t row = take_digit(rest, shape.image[0]);
  T total = x[element];
  for (int64_t i = 0; i < shape.window.kernel[0]; ++i) {
    const int64_t down = shape.seer(0, row, i);
    for (int64_t j = 0; down >= 0 && j < shape.window.kernel[1]; ++j) {
      const int64_t across = shape.seer(1, column, j);
      const int64_t pixel = (rest * shape.output[0] + down) * shape.output[1] + across;
      if (across < 0 || pixel < pixels.start || pixel >= pixels.stop) continue;
      total += patches[((pixel - pixels.start) * shape.groups + group) * shape.patch() +
                       (i * shape.window.kernel[1] + j) * shape.channels + channel];
    }
  }
  x[element] = total;
}

class Convolver {
 public:
  Convolver(const Convolution& convolution, const Strided& x, const Strided& weight,
            const Strided& y)
      : x_(x),
        shape_{convolution.window,
               {x.shape[2], x.shape[3]},
               {y.shape[2], y.shape[3]},
               convolution.groups,
               x.shape[1] / convolution.groups},
        filters_(y.shape[1] / shape_.groups),
        pixels_(y.numel() / y.shape[1]),
        weight_(weight.permuted({0, 2, 3, 1}).viewed({shape_.groups, filters_, shape_.patch()})),
        y_(y.permuted({0, 2, 3, 1})
               .viewed({pixels_, shape_.groups, filters_})
               .permuted({1, 0, 2})) {}

  void compute_y(const Strided* bias) const {
    std::optional<Strided> of_groups;
    if (bias != nullptr) of_groups = bias->viewed({shape_.groups, 1, filters_});
    for_each_chunk([&](Range pixels, const Strided& patches) {
      gather(patches, pixels);
      multiply(y_.sliced(1, pixels), patches, weight_.permuted({0, 2, 1}),
               of_groups ? &*of_groups : nullptr);
    });
  }

  void compute_weight() const {
    fill(weight_, 0);
    for_each_chunk([&](Range pixels, const Strided& patches) {
      gather(patches, pixels);
      add_product(weight_, y_.sliced(1, pixels).permuted({0, 2, 1}), patches);
    });
  }

  void compute_x() const {
    fill(x_, 0);
    for_each_chunk([&](Range pixels, const Strided& patches) {
      multiply(patches, y_.sliced(1, pixels), weight_);
      const int64_t row_size = shape_.image[1] * shape_.groups * shape_.channels;
      const Range elements{
          row_under(pixels.start, 0) * row_size,
          (row_under(pixels.stop - 1, shape_.window.kernel[0] - 1) + 1) * row_size};
      with_float_type(x_.dtype, [&]<class T>(T) {
        run_threads(x_, elements.stop - elements.start, add_patches<T>, operand<T>(x_),
                    operand<T>(patches), shape_, pixels, elements);
      });
    });
  }

 private:
  // The patches are given as (groups, pixels, patch).
  void for_each_chunk(FunctionRef<void(Range, const Strided&)> use) const {
    const int64_t chunk =
        std::clamp<int64_t>(kChunkElements / (shape_.groups * shape_.patch()), 1, pixels_);
    const Scratch space(*x_.device, x_.dtype, {chunk, shape_.groups, shape_.patch()});
    for (int64_t first = 0; first < pixels_; first += chunk) {
      const int64_t count = std::min(chunk, pixels_ - first);
      use({first, first + count}, space->sliced(0, 0, count).permuted({1, 0, 2}));
    }
  }

  void gather(const Strided& patches, Range pixels) const {
    with_float_type(x_.dtype, [&]<class T>(T) {
      const int64_t packs = ceil_div(shape_.channels, kPackSize<T>);
      run_threads(x_, patches.numel() / shape_.channels * packs, gather_patches<T>, patches, x_,
                  shape_, pixels);
    });
  }

  // The row of x that is nearest to what one row of an output pixel's window sees.
  [[nodiscard]] int64_t row_under(int64_t pixel, int64_t tap) const {
    const int64_t row = pixel / shape_.output[1];
    return row / shape_.output[0] * shape_.image[0] +
           std::clamp<int64_t>(shape_.seen(0, row % shape_.output[0], tap), 0, shape_.image[0] - 1);
  }

  const Strided& x_;
  Geometry shape_;
  int64_t filters_, pixels_;  // `filters_` is for one group.
  Strided weight_, y_;        // (groups, filters, patch) and (groups, pixels, filters).
};

}  // namespace

void CudaBackend::convolve(const Convolution& convolution) {
  const Result result = convolution.result;
  const std::array arrays{&convolution.x, &convolution.weight, &convolution.y};
  const Strided& out = *arrays[static_cast<size_t>(result)];
  if (out.numel() == 0) return;
  if (std::ranges::any_of(arrays, [](const Strided* array) { return array->numel() == 0; })) {
    if (result != Result::y || convolution.bias == nullptr) return fill(out, 0);
    return copy(out.permuted({0, 2, 3, 1}), *convolution.bias);
  }
  if (cudnn::convolve(convolution)) return;
  const bool alike =
      std::ranges::all_of(arrays, [&](const Strided* array) { return array->dtype == out.dtype; });
  const DType compute = out.dtype == DType::float64 ? out.dtype : DType::float32;
  const DType operand = alike && is_floating_point(out.dtype) ? out.dtype : compute;
  // The gradients are sums of several products, so they are kept wide.
  const auto stage = [&](Result role) {
    const Strided& array = *arrays[static_cast<size_t>(role)];
    constexpr auto kLayout = Staged::Layout::channels_last;
    if (role != result) return Staged::input(array, operand, kLayout);
    return Staged::output(array, role == Result::y ? operand : compute, kLayout);
  };
  const Staged x = stage(Result::x);
  const Staged weight = stage(Result::weight);
  const Staged y = stage(Result::y);
  const Convolver convolver(convolution, *x, *weight, *y);
  switch (result) {
    case Result::x: convolver.compute_x(); return x.write_back();
    case Result::weight: convolver.compute_weight(); return weight.write_back();
    case Result::y: convolver.compute_y(convolution.bias); return y.write_back();
  }
}

}  // namespace shardgrad::detail::cuda
