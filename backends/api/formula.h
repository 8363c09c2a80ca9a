#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

namespace shardgrad::detail {

/// Names an entry of formulas.inc.
enum class Formula : uint8_t {
#define FORMULA(name, ...) name,
#include "backends/api/formulas.inc"
#undef FORMULA
};

inline constexpr std::array kFormulaArity{
#define FORMULA(name, arity, ...) size_t{arity},
#include "backends/api/formulas.inc"
#undef FORMULA
};

inline constexpr size_t kFormulaCount = kFormulaArity.size();
inline constexpr size_t kMaxArity = 4;

constexpr size_t arity(Formula formula) { return kFormulaArity[static_cast<size_t>(formula)]; }

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kSqrtHalf = 0.70710678118654752440;
inline constexpr double kNormalDensity = 0.39894228040143267794;  // 1 / sqrt(2 pi)
// The tanh form of GELU is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
inline constexpr double kGeluLinear = 4 * kNormalDensity;
inline constexpr double kGeluCubic = 0.044715 * kGeluLinear;

/// How a reduction or a collective combines values. NaN wins a max or a min.
enum class Combine : uint8_t { sum, prod, max, min };

constexpr Formula formula_of(Combine combine) {
  constexpr std::array formulas{Formula::add, Formula::mul, Formula::maximum, Formula::minimum};
  return formulas[static_cast<size_t>(combine)];
}

/// The result of combining no values.
template <class T>
constexpr T identity_of(Combine combine) {
  using Limits = std::numeric_limits<T>;
  if (combine == Combine::max) return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  if (combine == Combine::min) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  return combine == Combine::prod ? 1 : 0;
}

}  // namespace shardgrad::detail
