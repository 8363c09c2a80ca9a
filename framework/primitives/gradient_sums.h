// How backward adds up the parts of a gradient. Unlike public arithmetic, these keep a Partial.
#pragma once

#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {

/// total += part, unless that would have to be recorded, move data, or write where it may not.
bool add_in_place(const Tensor& total, const Tensor& part);

/// total = total + part, for two gradients of one shape and dtype; in place if nothing could tell.
void accumulate(Tensor& total, const Tensor& part);

/// Sums a gradient over the dimensions along which a tensor of this shape was broadcast.
Tensor sum_to(const Tensor& gradient, const Shape& shape, DType dtype);

}  // namespace shardgrad::detail
