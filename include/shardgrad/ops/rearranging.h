// Joining, cutting and rearranging. The plain views are in framework/views.h.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad {

/// Both give views.
[[nodiscard]] Tensors split(const Tensor& x, const Shape& sizes, int64_t dim = 0);
[[nodiscard]] Tensors chunk(const Tensor& x, int64_t chunks, int64_t dim = 0);
[[nodiscard]] Tensor cat(const Tensors& parts, int64_t dim = 0);
[[nodiscard]] Tensor stack(const Tensors& parts, int64_t dim = 0);
[[nodiscard]] Tensor repeat(const Tensor& x, const Shape& counts);
[[nodiscard]] Tensor flip(const Tensor& x, const Dims& dims);
[[nodiscard]] Tensor roll(const Tensor& x, int64_t shift, int64_t dim);
/// The widths before and after each dimension, from the last. A negative width crops.
[[nodiscard]] Tensor pad(const Tensor& x, const Shape& widths, Scalar value = 0);
[[nodiscard]] Tensor tril(const Tensor& x, int64_t diagonal = 0);
[[nodiscard]] Tensor triu(const Tensor& x, int64_t diagonal = 0);

}  // namespace shardgrad
