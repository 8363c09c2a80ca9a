// cuDNN's convolution, on channels-last arrays. It pads an odd number of channels, such as an
// image's three, in its workspace, and so still uses tensor cores.
#include "backends/cuda/cudnn_convolution.h"

#include <shardgrad/backends/gpu.h>

#include "backends/cuda/cudnn_call.h"

namespace shardgrad::detail::cuda::cudnn {
namespace {

// Whether y has just one pixel for each place of the window on x. A transposed convolution's output
// padding can leave room for more.
bool window_fits(const Convolution& convolution) {
  const auto& [kernel, stride, padding, dilation] = convolution.window;
  for (int64_t side = 0; side < 2; ++side) {
    const int64_t size = convolution.x.shape[side + 2];
    if (std::max({size, stride[side], padding[side], dilation[side]}) > INT32_MAX / 4) return false;
    const int64_t last_start = size + 2 * padding[side] - dilation[side] * (kernel[side] - 1) - 1;
    if (last_start < 0 || last_start / stride[side] + 1 != convolution.y.shape[side + 2]) {
      return false;
    }
  }
  return true;
}

}  // namespace

bool convolve(const Convolution& convolution) {
  const auto& [result, x, weight, y, bias, window, groups] = convolution;
  const bool alike =
      weight.dtype == x.dtype && y.dtype == x.dtype && (bias == nullptr || bias->dtype == x.dtype);
  if (!alike || !serves(x.dtype) || !window_fits(convolution)) return false;

  const auto made = static_cast<size_t>(result);
  constexpr std::array kOps{Graph::Op::dgrad, Graph::Op::wgrad, Graph::Op::fprop};
  Call call(*x.device, {.op = kOps[made],
                        .dtype = x.dtype,
                        .deterministic = gpu_deterministic(),
                        .stride = window.stride,
                        .padding = window.padding,
                        .dilation = window.dilation});
  const std::array arrays{std::pair(kX, &x), std::pair(kWeight, &weight), std::pair(kY, &y)};
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (i != made) call.reads(arrays[i].first, *arrays[i].second);
  }
  call.writes(arrays[made].first, *arrays[made].second);
  if (bias != nullptr && result == Convolution::Result::y) {
    call.reads(kBias, bias->viewed({1, y.shape[1], 1, 1}));
  }
  return call.run();
}

}  // namespace shardgrad::detail::cuda::cudnn
