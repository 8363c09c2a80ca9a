// Ops that depend on the order of the elements along a dimension.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad {

[[nodiscard]] Tensor cumsum(const Tensor& x, int64_t dim);

struct Sorted {
  Tensor values, indices;
};
SHARDGRAD_PRINTABLE(Sorted);

/// Stable, with NaN as the largest value.
[[nodiscard]] Sorted sort(const Tensor& x, int64_t dim = -1, bool descending = false);
[[nodiscard]] Sorted topk(const Tensor& x, int64_t k, int64_t dim = -1, bool largest = true);

}  // namespace shardgrad
