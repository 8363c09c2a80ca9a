// The few ops that Tensor and autograd cannot do without.
#pragma once

#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {

/// A view of all of x, in its layout whatever that is.
Tensor alias(const Tensor& x);
Tensor row_major_copy(const Tensor& x);

/// For a gradient on its way to a sum: unlike `to`, it keeps a Partial if no part is rounded.
Tensor cast_gradient(const Tensor& gradient, DType dtype);

/// total += part, unless that would have to be recorded, move data, or write where it may not.
bool add_in_place(const Tensor& total, const Tensor& part);

/// total = total + part, for two gradients of one shape and dtype; in place if nothing could tell.
void accumulate(Tensor& total, const Tensor& part);

/// Sums a gradient over the dimensions along which a tensor of this shape was broadcast.
Tensor sum_to(const Tensor& gradient, const Shape& shape, DType dtype);

/// Expands a gradient to its forward input's shape and, where that is free, to its layout.
Tensor expand_to(const Tensor& gradient, const Layout& input);

/// Resolves a Slice as Python does.
Span resolve(const Slice& slice, int64_t dim, const Shape& shape);
Tensor take_span(const Tensor& x, const Span& span);

/// The same as take_span of each in turn, but the caller must record them.
Tensors take_spans(const Tensor& x, std::span<const Span> spans);

/// A tensor with `size` elements along the span's dimension: x within the span, `rest` elsewhere.
Tensor embed_span(const Tensor& x, const Span& span, int64_t size, Scalar rest = 0);

}  // namespace shardgrad::detail
