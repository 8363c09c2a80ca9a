// A view and its base see each other's writes, on any layout.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad {

/// One size may be -1. A copy if the strides allow no view.
[[nodiscard]] Tensor reshape(const Tensor& x, const Shape& shape);
[[nodiscard]] Tensor flatten(const Tensor& x, int64_t start_dim = 0, int64_t end_dim = -1);
/// Drops those of the dimensions that have size 1.
[[nodiscard]] Tensor squeeze(const Tensor& x, const Dims& dims = {});
[[nodiscard]] Tensor unsqueeze(const Tensor& x, int64_t dim);
[[nodiscard]] Tensor permute(const Tensor& x, const Dims& order);
[[nodiscard]] Tensor transpose(const Tensor& x, int64_t dim0, int64_t dim1);
/// A size of -1 keeps the dimension as it is.
[[nodiscard]] Tensor expand(const Tensor& x, const Shape& shape);
[[nodiscard]] Tensor narrow(const Tensor& x, int64_t dim, int64_t start, int64_t length);
[[nodiscard]] Tensor select(const Tensor& x, int64_t dim, int64_t index);

/// The elements (i, i + offset) of two dimensions, which give way to a last one.
[[nodiscard]] Tensor diagonal(const Tensor& x, int64_t offset = 0, int64_t dim0 = 0,
                              int64_t dim1 = 1);
/// A copy of x in which `source` replaces that slice.
[[nodiscard]] Tensor slice_scatter(const Tensor& x, const Tensor& source, int64_t dim, Slice slice);

}  // namespace shardgrad
