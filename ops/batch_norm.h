// Batch norm's arithmetic. It reads its input as it is, and saves no other array of that size.
#pragma once

#include "ops/common.h"

namespace shardgrad::detail {

/// (x - center) / sqrt(variance + eps) * scale + shift. The last two may be undefined.
Tensor standardize(const Tensor& x, const Tensor& center, const Tensor& variance, double eps,
                   const Tensor& scale, const Tensor& shift);

struct NormalizedBatch {
  Tensor y;
  Tensor mean, variance;  // These keep the dimensions, and have no gradient.
};

/// `standardize` with x's own statistics over `dims`, in the dtype of a norm.
NormalizedBatch normalize_batch(const Tensor& x, DimSet dims, double eps, const Tensor& scale,
                                const Tensor& shift);

}  // namespace shardgrad::detail
