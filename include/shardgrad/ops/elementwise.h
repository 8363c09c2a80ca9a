// Element-wise ops. Operands broadcast, and their dtypes promote, as in PyTorch.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad {

[[nodiscard]] Tensor abs(const Tensor& x);
[[nodiscard]] Tensor neg(const Tensor& x);
[[nodiscard]] Tensor sign(const Tensor& x);
[[nodiscard]] Tensor square(const Tensor& x);
[[nodiscard]] Tensor floor(const Tensor& x);
[[nodiscard]] Tensor ceil(const Tensor& x);
/// Halves go to the even neighbour.
[[nodiscard]] Tensor round(const Tensor& x);

/// These turn integers into float32.
[[nodiscard]] Tensor exp(const Tensor& x);
[[nodiscard]] Tensor expm1(const Tensor& x);
[[nodiscard]] Tensor log(const Tensor& x);
[[nodiscard]] Tensor log1p(const Tensor& x);
[[nodiscard]] Tensor log2(const Tensor& x);
[[nodiscard]] Tensor log10(const Tensor& x);
[[nodiscard]] Tensor sqrt(const Tensor& x);
[[nodiscard]] Tensor rsqrt(const Tensor& x);
[[nodiscard]] Tensor reciprocal(const Tensor& x);
[[nodiscard]] Tensor sin(const Tensor& x);
[[nodiscard]] Tensor cos(const Tensor& x);
[[nodiscard]] Tensor tan(const Tensor& x);
[[nodiscard]] Tensor asin(const Tensor& x);
[[nodiscard]] Tensor acos(const Tensor& x);
[[nodiscard]] Tensor atan(const Tensor& x);
[[nodiscard]] Tensor sinh(const Tensor& x);
[[nodiscard]] Tensor cosh(const Tensor& x);
[[nodiscard]] Tensor tanh(const Tensor& x);
[[nodiscard]] Tensor atanh(const Tensor& x);
[[nodiscard]] Tensor erf(const Tensor& x);

[[nodiscard]] Tensor add(const Operand& a, const Operand& b);
[[nodiscard]] Tensor sub(const Operand& a, const Operand& b);
[[nodiscard]] Tensor mul(const Operand& a, const Operand& b);
/// True division, even of integers.
[[nodiscard]] Tensor div(const Operand& a, const Operand& b);
[[nodiscard]] Tensor pow(const Operand& a, const Operand& b);
/// With the sign of b, as in Python.
[[nodiscard]] Tensor remainder(const Operand& a, const Operand& b);
/// Python's a // b.
[[nodiscard]] Tensor floor_divide(const Operand& a, const Operand& b);
/// log(exp(a) + exp(b))
[[nodiscard]] Tensor logaddexp(const Operand& a, const Operand& b);
/// start + weight * (end - start)
[[nodiscard]] Tensor lerp(const Tensor& start, const Tensor& end, const Operand& weight);
[[nodiscard]] Tensor atan2(const Operand& a, const Operand& b);
/// NaN wins.
[[nodiscard]] Tensor maximum(const Operand& a, const Operand& b);
[[nodiscard]] Tensor minimum(const Operand& a, const Operand& b);
[[nodiscard]] Tensor clamp(const Tensor& x, std::optional<Scalar> min,
                           std::optional<Scalar> max = {});

/// These give booleans.
[[nodiscard]] Tensor eq(const Operand& a, const Operand& b);
[[nodiscard]] Tensor ne(const Operand& a, const Operand& b);
[[nodiscard]] Tensor lt(const Operand& a, const Operand& b);
[[nodiscard]] Tensor le(const Operand& a, const Operand& b);
[[nodiscard]] Tensor gt(const Operand& a, const Operand& b);
[[nodiscard]] Tensor ge(const Operand& a, const Operand& b);
[[nodiscard]] Tensor logical_and(const Operand& a, const Operand& b);
[[nodiscard]] Tensor logical_or(const Operand& a, const Operand& b);
[[nodiscard]] Tensor logical_not(const Tensor& x);
[[nodiscard]] Tensor isnan(const Tensor& x);
[[nodiscard]] Tensor isinf(const Tensor& x);
[[nodiscard]] Tensor isfinite(const Tensor& x);

[[nodiscard]] Tensor where(const Tensor& condition, const Operand& a, const Operand& b);
[[nodiscard]] Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value);
/// Infinities become the dtype's largest and lowest values.
[[nodiscard]] Tensor nan_to_num(const Tensor& x, double nan = 0);

[[nodiscard]] inline Tensor operator-(const Tensor& x) { return neg(x); }
[[nodiscard]] inline Tensor operator+(const Operand& a, const Operand& b) { return add(a, b); }
[[nodiscard]] inline Tensor operator-(const Operand& a, const Operand& b) { return sub(a, b); }
[[nodiscard]] inline Tensor operator*(const Operand& a, const Operand& b) { return mul(a, b); }
[[nodiscard]] inline Tensor operator/(const Operand& a, const Operand& b) { return div(a, b); }
[[nodiscard]] inline Tensor operator<(const Operand& a, const Operand& b) { return lt(a, b); }
[[nodiscard]] inline Tensor operator<=(const Operand& a, const Operand& b) { return le(a, b); }
[[nodiscard]] inline Tensor operator>(const Operand& a, const Operand& b) { return gt(a, b); }
[[nodiscard]] inline Tensor operator>=(const Operand& a, const Operand& b) { return ge(a, b); }
[[nodiscard]] inline Tensor operator!(const Tensor& x) { return logical_not(x); }
/// Of booleans only: these are not bitwise.
[[nodiscard]] Tensor operator&(const Operand& a, const Operand& b);
[[nodiscard]] Tensor operator|(const Operand& a, const Operand& b);

/// In place, under the rules of Tensor::copy_.
const Tensor& operator+=(const Tensor& target, const Operand& operand);
const Tensor& operator-=(const Tensor& target, const Operand& operand);
const Tensor& operator*=(const Tensor& target, const Operand& operand);
const Tensor& operator/=(const Tensor& target, const Operand& operand);

}  // namespace shardgrad
