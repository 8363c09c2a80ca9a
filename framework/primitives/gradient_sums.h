// How backward adds up the parts of a gradient. Unlike public arithmetic, these keep a Partial.
#pragma once

#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {

/// total += part, unless that would have to be recorded, move data, or write where it may not.
bool add_in_place(const Tensor& total, const Tensor& part);

/// total = total + part, for two gradients of one shape and dtype; in place if nothing could tell.
void accumulate(Tensor& total, const Tensor& part);

/// Whether a Partial gradient has so many terms that it is to be kept in float64. A larger tensor
/// takes more, so that float64 never costs over a few kilobytes of work or traffic for each.
inline bool is_long_sum(int64_t terms, const Shape& shape) {
  return terms > 32 && terms > numel(shape) / 1024;
}

/// Sums a gradient over the dimensions along which a tensor of this shape was broadcast.
Tensor sum_to(const Tensor& gradient, const Shape& shape, DType dtype);

}  // namespace shardgrad::detail
