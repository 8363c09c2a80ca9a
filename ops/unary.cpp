#include "ops/unary.h"

#include <shardgrad/framework/creation.h>
#include <shardgrad/ops/elementwise.h>

#include <numbers>

namespace shardgrad {

using namespace detail;

namespace {

constexpr Derivative kFlat{0, [](const Terms& t) { return zeros_like(t.g); }};

// An integer is already rounded.
Tensor round_with(const Elementwise& op, const Tensor& x) {
  const OpScope scope(op.name);
  return is_floating_point(x.dtype()) ? map(op, x) : x.clone();
}

}  // namespace

Tensor abs(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g * sign(t.x); };
  static constexpr Elementwise op{"abs", Formula::abs, Typing::numeric, {kReadsX, dx}};
  return map(op, x);
}

Tensor neg(const Tensor& x) {
  static constexpr Elementwise op{
      "neg", Formula::neg, Typing::numeric, {0, [](const Terms& t) { return -t.g; }}};
  return map(op, x);
}

Tensor sign(const Tensor& x) {
  static constexpr Elementwise op{"sign", Formula::sign, Typing::same, kFlat};
  return map(op, x);
}

Tensor square(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g * t.x * 2; };
  static constexpr Elementwise op{"square", Formula::square, Typing::same, {kReadsX, dx}};
  const OpScope scope(op.name);
  return map(op, x.dtype() == DType::boolean ? x.to(DType::int64) : autocast_wide(x));
}

Tensor floor(const Tensor& x) {
  static constexpr Elementwise op{"floor", Formula::floor, Typing::same, kFlat};
  return round_with(op, x);
}

Tensor ceil(const Tensor& x) {
  static constexpr Elementwise op{"ceil", Formula::ceil, Typing::same, kFlat};
  return round_with(op, x);
}

Tensor round(const Tensor& x) {
  static constexpr Elementwise op{"round", Formula::round, Typing::same, kFlat};
  return round_with(op, x);
}

Tensor exp(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g * t.y; };
  static constexpr Elementwise op{"exp", Formula::exp, Typing::to_float, {kReadsY, dx}};
  return map_in_float32(op, x);
}

Tensor expm1(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g * exp(t.x); };
  static constexpr Elementwise op{"expm1", Formula::expm1, Typing::to_float, {kReadsX, dx}};
  return map_in_float32(op, x);
}

Tensor log(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g / t.x; };
  static constexpr Elementwise op{"log", Formula::log, Typing::to_float, {kReadsX, dx}};
  return map_in_float32(op, x);
}

Tensor log1p(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g / (t.x + 1); };
  static constexpr Elementwise op{"log1p", Formula::log1p, Typing::to_float, {kReadsX, dx}};
  return map_in_float32(op, x);
}

Tensor log2(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g / t.x * std::numbers::log2e; };
  static constexpr Elementwise op{"log2", Formula::log2, Typing::to_float, {kReadsX, dx}};
  return map_in_float32(op, x);
}

Tensor log10(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g / t.x * std::numbers::log10e; };
  static constexpr Elementwise op{"log10", Formula::log10, Typing::to_float, {kReadsX, dx}};
  return map_in_float32(op, x);
}

Tensor sqrt(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g / (t.y * 2); };
  static constexpr Elementwise op{"sqrt", Formula::sqrt, Typing::to_float, {kReadsY, dx}};
  return map(op, x);
}

Tensor rsqrt(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g * -0.5 * t.y * t.y * t.y; };
  static constexpr Elementwise op{"rsqrt", Formula::rsqrt, Typing::to_float, {kReadsY, dx}};
  return map_in_float32(op, x);
}

Tensor reciprocal(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return -t.g * t.y * t.y; };
  static constexpr Elementwise op{
      "reciprocal", Formula::reciprocal, Typing::to_float, {kReadsY, dx}};
  return map_in_float32(op, x);
}

Tensor erf(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) {
    return t.g * (exp(-square(t.x)) * (2 * std::numbers::inv_sqrtpi));
  };
  static constexpr Elementwise op{"erf", Formula::erf, Typing::to_float, {kReadsX, dx}};
  return map(op, x);
}

}  // namespace shardgrad
