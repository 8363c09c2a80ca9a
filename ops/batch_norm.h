// Batch norm's arithmetic. It reads its input as it is, and saves no other array of that size.
#pragma once

#include "ops/common.h"

namespace shardgrad::detail {

/// (x - center) / sqrt(variance + eps) * scale + shift. The last two may be undefined.
Tensor standardize(const Tensor& x, const Tensor& center, const Tensor& variance, double eps,
                   const Tensor& scale, const Tensor& shift);

/// x * weight + bias. The last two may be undefined.
Tensor affine(const Tensor& x, const Tensor& weight, const Tensor& bias);

struct Standardized {
  Tensor values;
  Tensor rstd;  // It keeps the dimensions, and has no gradient.
};

/// The composite form of every norm, for rows that are split and for second derivatives: x with a
/// mean square of 1 over `dims`, and a mean of 0 if `centered`. 16-bit floats give float32.
Standardized normalize_by_steps(const Tensor& x, DimSet dims, bool centered, double eps);

struct NormalizedBatch {
  Tensor y;
  Tensor mean, variance;  // These keep the dimensions, and have no gradient.
};

/// `standardize` with x's own statistics over `dims`, in the dtype of a norm.
NormalizedBatch normalize_batch(const Tensor& x, DimSet dims, double eps, const Tensor& scale,
                                const Tensor& shift);

}  // namespace shardgrad::detail
