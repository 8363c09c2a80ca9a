// What convolution and pooling share.
#pragma once

#include "ops/common.h"

namespace shardgrad::detail {

/// The order in memory of the images that we make, in which kernels vectorise over channels.
inline Shape channels_last() { return {0, 2, 3, 1}; }

/// An option for the height and the width. With one spatial dimension, the height gets `least`.
inline Pair per_side(std::string_view what, const Dims& given, int64_t least, size_t spatial = 2) {
  constexpr int64_t kLargest = INT32_MAX;
  const Shape& list = given.list();
  if (list.size() != 1 && list.size() != spatial) {
    fail<ValueError>("the {} needs one value, or {}, but got {}", what, spatial, list);
  }
  for (const int64_t value : list) {
    if (value < least || value > kLargest) {
      fail<ValueError>("the {} must be from {} to {}, but got {}", what, least, kLargest, list);
    }
  }
  return {spatial == 1 ? least : list[0], list[-1]};
}

/// An option of a volume, as that of its depth and that of its images.
inline std::pair<int64_t, Dims> depth_and_rest(std::string_view what, const Dims& given,
                                               int64_t least) {
  static_cast<void>(per_side(what, given, least, 3));
  const Shape& list = given.list();
  return {list[0], list.size() == 1 ? given : Dims{list[1], list[2]}};
}

/// The height and width of the grid of windows over an image of this shape.
inline Shape window_grid(const Window& window, const Shape& image) {
  Shape grid;
  for (int64_t side = 0; side < 2; ++side) {
    const int64_t reach =
        checked_add(checked_mul(window.dilation[side], window.kernel[side] - 1), 1);
    const int64_t padded = image[side - 2] + 2 * window.padding[side];
    if (padded < reach || image[side - 2] == 0) {
      fail<ValueError>("a window of {} does not fit in a side of {} with padding {}, in shape {}",
                       reach, image[side - 2], window.padding[side], image);
    }
    grid.push_back((padded - reach) / window.stride[side] + 1);
  }
  return grid;
}

/// Applies `op` to a batch, whether or not x has a batch dimension.
template <class Op>
Tensor with_batch(const Tensor& x, int64_t spatial, const Op& op) {
  require_floats(x);
  if (x.dim() == spatial + 2) return op(x);
  if (x.dim() != spatial + 1) {
    fail<ValueError>("needs (batch, channels, {}), with or without the batch, but got shape {}",
                     std::array{"length", "height, width", "depth, height, width"}[spatial - 1],
                     x.shape());
  }
  return squeeze(op(unsqueeze(x, 0)), 0);
}

}  // namespace shardgrad::detail
