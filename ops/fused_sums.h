// Reductions of a formula, which store nothing between the formula and the sum. Other families
// are built on them. They take floats, and give 16-bit floats' results in float32.
#pragma once

#include "ops/common.h"

namespace shardgrad::detail {

/// The sum of (a - b)^2. The dimensions are those of a, to whose shape b must broadcast.
Tensor sum_of_squared_differences(const Tensor& a, const Operand& b, DimSet dims, bool keepdim);

/// These three are finite whenever `result` holds the answer, though the sum alone may not fit it.
/// `b` may be float64 for a narrower `a`, and then all is calculated in float64.
Tensor mean_over(const Tensor& x, DimSet dims, bool keepdim, DType result);
Tensor squared_differences_over(const Tensor& a, const Operand& b, double divisor, DimSet dims,
                                bool keepdim, DType result);
/// The sum of all of x / divisor, which is a 0-d tensor.
Tensor sum_of_quotients(const Tensor& x, const Tensor& divisor);

/// A power of two in which the squares of float64 values up to `size`, and long sums of them, are
/// in range. It is 1 for an ordinary size, and for 0, inf and NaN.
Tensor unit_for_squares(const Tensor& size);

/// `size` where it is positive and finite, and else 1: a unit that is safe to divide by.
Tensor positive_or_one(const Tensor& size);

/// The sum of exp(x - shift), keeping the dimensions. `shift` gets no gradient.
Tensor sum_of_exps(const Tensor& x, const Tensor& shift, DimSet dims);

/// The maximum, keeping the dimensions, with no gradient, and -inf for no values.
Tensor peak(const Tensor& x, DimSet dims);

}  // namespace shardgrad::detail
