// Indices are int32 or int64. One that is negative or too large is an IndexError.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad {

[[nodiscard]] Tensor index_select(const Tensor& x, int64_t dim, const Tensor& index);
[[nodiscard]] Tensor index_add(const Tensor& x, int64_t dim, const Tensor& index,
                               const Tensor& source);
[[nodiscard]] Tensor gather(const Tensor& x, int64_t dim, const Tensor& index);
[[nodiscard]] Tensor scatter_add(const Tensor& x, int64_t dim, const Tensor& index,
                                 const Tensor& source);
/// With -1 classes, one more than the largest index.
[[nodiscard]] Tensor one_hot(const Tensor& index, int64_t classes);
/// The row at `padding_idx` gets no gradient.
[[nodiscard]] Tensor embedding(const Tensor& index, const Tensor& weight,
                               std::optional<int64_t> padding_idx = {});

}  // namespace shardgrad
