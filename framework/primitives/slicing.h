// Views of a span of one dimension, and the op that puts such a part back.
#pragma once

#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {

/// Resolves a Slice as Python does.
Span resolve(const Slice& slice, int64_t dim, const Shape& shape);
Tensor take_span(const Tensor& x, const Span& span);

/// The same as take_span of each in turn, but the caller must record them.
Tensors take_spans(const Tensor& x, std::span<const Span> spans);

/// A tensor with `size` elements along the span's dimension: x within the span, `rest` elsewhere.
Tensor embed_span(const Tensor& x, const Span& span, int64_t size, Scalar rest = 0);

}  // namespace shardgrad::detail
