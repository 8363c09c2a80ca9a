// The circular and hyperbolic functions.
#include "ops/unary.h"

namespace shardgrad {

using namespace detail;

namespace {

Tensor tanh_backward(const Tensor& g, const Tensor& y) {
  static constexpr Elementwise op{
      "tanh_backward",
      Formula::tanh_backward,
      Typing::floats_only,
      {kReadsB, [](const Terms& t) { return tanh_backward(t.g, t.b.tensor()); }},
      {kReadsA | kReadsB, [](const Terms& t) { return t.g * t.a * t.b * -2; }}};
  return map(op, g, y);
}

// 1 - x^2, with its digits where x is near 1.
Tensor one_minus_square(const Tensor& x) {
  const Tensor wide = widened(x);
  return (1 - wide) * (1 + wide);
}

}  // namespace

Tensor sin(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g * cos(t.x); };
  static constexpr Elementwise op{"sin", Formula::sin, Typing::to_float, {kReadsX, dx}};
  return map(op, x);
}

Tensor cos(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g * -sin(t.x); };
  static constexpr Elementwise op{"cos", Formula::cos, Typing::to_float, {kReadsX, dx}};
  return map(op, x);
}

Tensor tanh(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return tanh_backward(t.g, t.y); };
  static constexpr Elementwise op{"tanh", Formula::tanh, Typing::to_float, {kReadsY, dx}};
  return map(op, x);
}

Tensor tan(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g * (1 + square(widened(t.y))); };
  static constexpr Elementwise op{"tan", Formula::tan, Typing::to_float, {kReadsY, dx}};
  return map_in_float32(op, x);
}

Tensor asin(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g * rsqrt(one_minus_square(t.x)); };
  static constexpr Elementwise op{"asin", Formula::asin, Typing::to_float, {kReadsX, dx}};
  return map_in_float32(op, x);
}

Tensor acos(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return -t.g * rsqrt(one_minus_square(t.x)); };
  static constexpr Elementwise op{"acos", Formula::acos, Typing::to_float, {kReadsX, dx}};
  return map_in_float32(op, x);
}

Tensor atan(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g / (1 + square(widened(t.x))); };
  static constexpr Elementwise op{"atan", Formula::atan, Typing::to_float, {kReadsX, dx}};
  return map(op, x);
}

Tensor sinh(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g * cosh(t.x); };
  static constexpr Elementwise op{"sinh", Formula::sinh, Typing::to_float, {kReadsX, dx}};
  return map_in_float32(op, x);
}

Tensor cosh(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g * sinh(t.x); };
  static constexpr Elementwise op{"cosh", Formula::cosh, Typing::to_float, {kReadsX, dx}};
  return map_in_float32(op, x);
}

Tensor atanh(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g / one_minus_square(t.x); };
  static constexpr Elementwise op{"atanh", Formula::atanh, Typing::to_float, {kReadsX, dx}};
  return map(op, x);
}

}  // namespace shardgrad
