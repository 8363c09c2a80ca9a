// Euclidean distances and directions.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad {

/// x / max(its norm along `dim`, eps)
[[nodiscard]] Tensor normalize(const Tensor& x, int64_t dim = 1, double eps = 1e-12);
[[nodiscard]] Tensor cosine_similarity(const Tensor& a, const Tensor& b, int64_t dim = 1,
                                       double eps = 1e-8);
/// From (..., m, width) and (..., n, width), the distances (..., m, n) between their rows.
[[nodiscard]] Tensor cdist(const Tensor& a, const Tensor& b);

}  // namespace shardgrad
