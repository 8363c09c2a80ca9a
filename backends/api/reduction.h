// What the reductions of all back ends share.
#pragma once

#include "backends/api/backend.h"
#include "backends/api/loop.h"

namespace shardgrad::detail {

/// A walk split in two: over the outputs, and over what is combined into each.
struct SplitWalk {
  Loop kept, folded;
};

inline SplitWalk split_walk(const Shape& shape, const Loop::Arrays& arrays, size_t leader) {
  DimSet kept;
  DimSet folded;
  for (int64_t dim = 0; dim < rank(shape); ++dim) {
    (arrays[0]->shape[dim] == 1 ? folded : kept).add(dim);
  }
  return {Loop(shape, arrays, leader, folded), Loop(shape, arrays, leader, kept)};
}

/// The largest operand, whose order in memory the walk should follow.
inline size_t leader_of(const Loop::Arrays& arrays) {
  size_t leader = 1;
  for (size_t i = 2; i < arrays.size(); ++i) {
    if (arrays[i] == nullptr) continue;
    if (arrays[leader] == nullptr || arrays[i]->numel() > arrays[leader]->numel()) leader = i;
  }
  return leader;
}

/// A float32 expression that is summed into float64 must have float64's range, though it needs only
/// float32's precision.
inline bool needs_float64_range(const Strided& out, Combine combine, const Expression& expression) {
  return combine == Combine::sum && expression.compute == DType::float32 &&
         out.dtype == DType::float64;
}

/// `Backend::softmax_statistics` in two passes.
inline void softmax_statistics_by_reductions(const Strided& peak, const Strided& sum,
                                             const Strided& in) {
  in.backend().reduce(peak, Combine::max, {Formula::identity, peak.dtype, {in}}, in.shape);
  in.backend().reduce(sum, Combine::sum, {Formula::scaled_exp, sum.dtype, {in, peak, Scalar(1)}},
                      in.shape);
}

/// An empty shard's result is combined with others later, so it must fit the output's own dtype.
inline Scalar empty_result(Combine combine, DType dtype) {
  switch (dtype) {
    case DType::boolean: return identity_of<bool>(combine);
    case DType::uint8: return identity_of<uint8_t>(combine);
    case DType::int32: return identity_of<int32_t>(combine);
    case DType::int64: return identity_of<int64_t>(combine);
    default: return identity_of<double>(combine);
  }
}

}  // namespace shardgrad::detail
