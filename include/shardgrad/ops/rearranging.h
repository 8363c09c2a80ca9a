// Joining, cutting and rearranging. The plain views are in framework/views.h.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad {

/// These four give views.
[[nodiscard]] Tensors split(const Tensor& x, const Shape& sizes, int64_t dim = 0);
[[nodiscard]] Tensors chunk(const Tensor& x, int64_t chunks, int64_t dim = 0);
[[nodiscard]] Tensors unbind(const Tensor& x, int64_t dim = 0);
/// With PyTorch's indexing="ij".
[[nodiscard]] Tensors meshgrid(const Tensors& axes);
[[nodiscard]] Tensor cat(const Tensors& parts, int64_t dim = 0);
[[nodiscard]] Tensor stack(const Tensors& parts, int64_t dim = 0);
[[nodiscard]] Tensor repeat(const Tensor& x, const Shape& counts);
[[nodiscard]] Tensor repeat_interleave(const Tensor& x, int64_t repeats, int64_t dim);
/// Windows along `dim`, whose elements are a new last dimension. A read-only copy, not a view.
[[nodiscard]] Tensor unfold(const Tensor& x, int64_t dim, int64_t size, int64_t step);
[[nodiscard]] Tensor flip(const Tensor& x, const Dims& dims);
[[nodiscard]] Tensor roll(const Tensor& x, int64_t shift, int64_t dim);
/// The widths before and after each dimension, from the last. A negative width crops.
[[nodiscard]] Tensor pad(const Tensor& x, const Shape& widths, Scalar value = 0);
enum class Padding { reflect, replicate, circular };
SHARDGRAD_PRINTABLE(Padding);
[[nodiscard]] Tensor pad(const Tensor& x, const Shape& widths, Padding mode);
/// Matrices with the last dimension of x on their diagonals.
[[nodiscard]] Tensor diag_embed(const Tensor& x);
[[nodiscard]] Tensor tril(const Tensor& x, int64_t diagonal = 0);
[[nodiscard]] Tensor triu(const Tensor& x, int64_t diagonal = 0);

}  // namespace shardgrad
