// Ops that depend on the order of the elements along a dimension.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad {

[[nodiscard]] Tensor cumsum(const Tensor& x, int64_t dim);
[[nodiscard]] Tensor cumprod(const Tensor& x, int64_t dim);

struct Sorted {
  Tensor values, indices;
};
SHARDGRAD_PRINTABLE(Sorted);

/// Stable, with NaN as the largest value.
[[nodiscard]] Sorted sort(const Tensor& x, int64_t dim = -1, bool descending = false);
[[nodiscard]] Sorted topk(const Tensor& x, int64_t k, int64_t dim = -1, bool largest = true);
/// PyTorch's x.max(dim) and x.min(dim): the first of equal values, which alone gets a gradient.
[[nodiscard]] Sorted max_along(const Tensor& x, int64_t dim, bool keepdim = false);
[[nodiscard]] Sorted min_along(const Tensor& x, int64_t dim, bool keepdim = false);

/// For each value, how many of `sorted` are below it, or with `right` not above it. `sorted`
/// ascends along its last dimension, and is 1-D or has the values' other dimensions.
[[nodiscard]] Tensor searchsorted(const Tensor& sorted, const Tensor& values, bool right = false);

}  // namespace shardgrad
