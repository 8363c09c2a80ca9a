#include <shardgrad/framework/creation.h>
#include <shardgrad/ops/activation.h>

#include <cmath>

#include "framework/primitives/creation.h"
#include "framework/primitives/elementwise.h"
#include "ops/common.h"

namespace shardgrad {

using namespace detail;

namespace {

constexpr Derivative kSummand{0, [](const Terms& t) { return t.g; }};

constexpr Elementwise kAdd{"add", Formula::add, Typing::same, kSummand, kSummand};
constexpr Elementwise kSub{
    "sub", Formula::sub, Typing::numeric, kSummand, {0, [](const Terms& t) { return -t.g; }}};
constexpr Elementwise kMul{"mul",
                           Formula::mul,
                           Typing::same,
                           {kReadsB, [](const Terms& t) { return t.g * t.b; }},
                           {kReadsA, [](const Terms& t) { return t.g * t.a; }}};

// The operand in this dtype, so that it can be computed with apart from the other operand.
Operand as(DType dtype, const Operand& operand) {
  return operand.number() ? operand : Operand(operand.tensor().to(dtype));
}

Operand autocast_operand(const Operand& operand) {
  return operand.number() ? operand : Operand(autocast_wide(operand.tensor()));
}

// -g * a / b^2
Tensor divisor_backward(const Operand& g, const Operand& a, const Operand& b) {
  static constexpr Elementwise op{
      "div_backward",
      Formula::divisor_backward,
      Typing::floats_only,
      {kReadsB | kReadsC, [](const Terms& t) { return divisor_backward(t.g, t.b, t.c); }},
      {kReadsA | kReadsC, [](const Terms& t) { return divisor_backward(t.g, t.a, t.c); }},
      {kReadsC | kReadsY, [](const Terms& t) { return t.g * (t.y / t.c) * -2; }}};
  return map(op, g, a, b);
}

constexpr Elementwise kDiv{
    "div",
    Formula::div,
    Typing::to_float,
    {kReadsB, [](const Terms& t) { return t.g / t.b; }},
    {kReadsA | kReadsB, [](const Terms& t) { return divisor_backward(t.g, t.a, t.b); }}};

// a * b * c in float64, which holds the product of any narrower floats, and rounded once.
struct WideProduct {
  static constexpr std::string_view name = "mul";
  DType result;

  [[nodiscard]] auto attributes() const { return std::tie(result); }
  void rule(Rule& rule) const { rule.element_by_element(result); }
  static void kernel(const KernelCall& call) {
    call.backend().map(
        call.out(),
        {Formula::scaled_product, DType::float64, {call.in(0), call.in(1), call.in(2)}});
  }
  static Saves saves(const Needs& /*needs*/) { return {Saves::kAll}; }
  void gradient(Backward& backward) const {
    for (size_t i = 0; i < 3; ++i) {
      if (!backward.needs(i)) continue;
      backward.set(i,
                   compute(WideProduct{promote(result, backward.layout(i).dtype)}, backward.grad(),
                           backward.input((i + 1) % 3), backward.input((i + 2) % 3)));
    }
  }
};

// g * a * b, where neither partial product need fit the dtype of g.
Tensor chained(const Tensor& g, const Operand& a, const Tensor& b) {
  const std::optional<Scalar>& number = a.number();
  const Tensor factor = number ? full({}, *number, replicated_like(g, DType::float64)) : a.tensor();
  return compute(WideProduct{g.dtype()}, g, factor, b);
}

Tensor pow_base_gradient(const Terms& t) {
  const Tensor base = t.x.to(DType::float64);
  if (const std::optional<Scalar>& number = t.b.number()) {
    const auto exponent = number->as<double>();
    return exponent == 0 ? zeros_like(t.g) : chained(t.g, exponent, pow(base, exponent - 1));
  }
  const Tensor exponent = t.b.tensor().to(DType::float64);
  return where(eq(exponent, 0), 0, chained(t.g, exponent, pow(base, exponent - 1)));
}

Tensor pow_exponent_gradient(const Terms& t) {
  if (const std::optional<Scalar>& number = t.a.number()) {
    const Tensor gradient = chained(t.g, std::log(number->as<double>()), t.y);
    return number->as<double>() == 0 ? where(t.b >= 0, 0, gradient) : gradient;
  }
  return where(logical_and(eq(t.a, 0), t.b >= 0), 0, chained(t.g, log(t.x.to(t.g.dtype())), t.y));
}

Tensor cube(const Tensor& x) {
  static constexpr Elementwise op{"pow",
                                  Formula::scaled_product,
                                  Typing::floats_only,
                                  {kReadsX, [](const Terms& t) { return t.g * t.x * t.x * 3; }}};
  const Tensor factor = x.detach();  // The first operand gets the whole gradient.
  return map(op, x, factor, factor);
}

// g * side / (a^2 + b^2), or 0 at the origin and at infinity. Both operands are measured in the
// larger of them, so that their squares stay in range.
Tensor over_squared_radius(const Terms& t, const Operand& side) {
  const DType wide = wide_type(t.g.dtype());
  const auto size_of = [&](const Operand& x) {
    const std::optional<Scalar>& number = x.number();
    return number ? Operand(std::abs(number->as<double>()))
                  : Operand(abs(x.tensor().detach().to(wide)));
  };
  const Tensor larger = maximum(size_of(t.a), size_of(t.b));
  const Tensor flat = logical_or(eq(larger, 0), isinf(larger));
  const Tensor unit = where(flat, 1, larger);
  const auto measured = [&](const Operand& x) { return where(flat, 1, as(wide, x) / unit); };
  return t.g *
         where(flat, 0, measured(side) / (square(measured(t.a)) + square(measured(t.b))) / unit);
}

// g * exp(own) / (exp(own) + exp(other)), which two equal infinities share evenly.
Tensor share_of_exps(const Tensor& g, const Operand& own, const Operand& other) {
  const DType wide = wide_type(g.dtype());
  const Tensor gap = as(wide, own) - as(wide, other);
  return g * sigmoid(where(logical_and(isnan(gap), eq(own, other)), 0, gap));
}

// Ties share the gradient.
Tensor unless_beaten(const Terms& t, const Tensor& beaten) {
  return where(beaten, 0, where(eq(t.a, t.b), t.g / 2, t.g));
}

}  // namespace

Tensor add(const Operand& a, const Operand& b) { return map(kAdd, a, b); }
Tensor sub(const Operand& a, const Operand& b) { return map(kSub, a, b); }
Tensor mul(const Operand& a, const Operand& b) { return map(kMul, a, b); }
Tensor div(const Operand& a, const Operand& b) {
  if (!a.number()) return map(kDiv, a, b);
  const OpScope scope(kDiv.name);
  return map(kDiv, a, autocast_operand(b));  // A multiple of the reciprocal.
}

const Tensor& operator+=(const Tensor& target, const Operand& operand) {
  map_in_place("operator+=", kAdd, target, operand);
  return target;  // NOLINT(bugprone-return-const-ref-from-parameter): as in the API.
}
const Tensor& operator-=(const Tensor& target, const Operand& operand) {
  map_in_place("operator-=", kSub, target, operand);
  return target;  // NOLINT(bugprone-return-const-ref-from-parameter): as in the API.
}
const Tensor& operator*=(const Tensor& target, const Operand& operand) {
  map_in_place("operator*=", kMul, target, operand);
  return target;  // NOLINT(bugprone-return-const-ref-from-parameter): as in the API.
}
const Tensor& operator/=(const Tensor& target, const Operand& operand) {
  map_in_place("operator/=", kDiv, target, operand);
  return target;  // NOLINT(bugprone-return-const-ref-from-parameter): as in the API.
}

Tensor detail::multiply_add(const Operand& a, const Operand& b, const Operand& c) {
  static constexpr Elementwise op{"multiply_add",        Formula::multiply_add, Typing::same,
                                  {kReadsB, kMul.da.of}, {kReadsA, kMul.db.of}, {0, kSummand.of}};
  return map(op, a, b, c);
}

Tensor pow(const Operand& a, const Operand& b) {
  static constexpr Elementwise op{"pow",
                                  Formula::pow,
                                  Typing::same,
                                  {kReadsA | kReadsB, pow_base_gradient},
                                  {kReadsA | kReadsB | kReadsY, pow_exponent_gradient}};
  const OpScope scope(op.name);
  const std::optional<Scalar>& number = b.number();
  if (!number || a.number()) return map(op, autocast_operand(a), autocast_operand(b));
  const Tensor x = autocast_wide(a.tensor());
  const auto exponent = number->as<double>();
  if (is_floating_point(x.dtype())) {
    // The general formula calls libm for each element.
    if (exponent == 2) return square(x);
    if (exponent == 3) return cube(x);
    if (exponent == 0.5) return sqrt(x);
    if (exponent == -0.5) return rsqrt(x);
    if (exponent == -1) return reciprocal(x);
  } else if (number->dtype() == DType::int64 && exponent < 0) {
    fail<ValueError>("cannot raise {} to the negative integer {}", x.spec(), *number);
  }
  return map(op, x, b);
}

Tensor remainder(const Operand& a, const Operand& b) {
  static constexpr Elementwise op{
      "remainder",
      Formula::remainder,
      Typing::same,
      {0, kSummand.of},
      {kReadsA | kReadsB, [](const Terms& t) {
         // In float64, where a quotient just below an integer does not round up to it.
         return -t.g * floor(as(DType::float64, t.a) / as(DType::float64, t.b));
       }}};
  return map(op, a, b);
}

Tensor floor_divide(const Operand& a, const Operand& b) {
  constexpr auto flat = [](const Terms& t) { return zeros_like(t.g); };
  static constexpr Elementwise op{
      "floor_divide", Formula::floor_divide, Typing::numeric, {0, flat}, {0, flat}};
  return map(op, a, b);
}

Tensor logaddexp(const Operand& a, const Operand& b) {
  static constexpr Elementwise op{
      "logaddexp",
      Formula::logaddexp,
      Typing::to_float,
      {kReadsA | kReadsB, [](const Terms& t) { return share_of_exps(t.g, t.a, t.b); }},
      {kReadsA | kReadsB, [](const Terms& t) { return share_of_exps(t.g, t.b, t.a); }}};
  return map(op, a, b);
}

Tensor lerp(const Tensor& start, const Tensor& end, const Operand& weight) {
  constexpr auto d_start = [](const Terms& t) {
    const std::optional<Scalar>& number = t.c.number();
    return number ? t.g * (1 - number->as<double>()) : t.g * (1 - t.c);
  };
  static constexpr Elementwise op{
      "lerp",
      Formula::lerp,
      Typing::floats_only,
      {kReadsC, d_start},
      {kReadsC, [](const Terms& t) { return t.g * t.c; }},
      {kReadsA | kReadsB, [](const Terms& t) { return t.g * (t.b - t.a); }}};
  return map(op, start, end, weight);
}

Tensor atan2(const Operand& a, const Operand& b) {
  static constexpr Elementwise op{
      "atan2",
      Formula::atan2,
      Typing::to_float,
      {kReadsA | kReadsB, [](const Terms& t) { return over_squared_radius(t, t.b); }},
      {kReadsA | kReadsB, [](const Terms& t) { return -over_squared_radius(t, t.a); }}};
  return map(op, a, b);
}

Tensor maximum(const Operand& a, const Operand& b) {
  static constexpr Elementwise op{
      "maximum",
      Formula::maximum,
      Typing::same,
      {kReadsA | kReadsB, [](const Terms& t) { return unless_beaten(t, t.a < t.b); }},
      {kReadsA | kReadsB, [](const Terms& t) { return unless_beaten(t, t.b < t.a); }}};
  return map(op, a, b);
}

Tensor minimum(const Operand& a, const Operand& b) {
  static constexpr Elementwise op{
      "minimum",
      Formula::minimum,
      Typing::same,
      {kReadsA | kReadsB, [](const Terms& t) { return unless_beaten(t, t.a > t.b); }},
      {kReadsA | kReadsB, [](const Terms& t) { return unless_beaten(t, t.b > t.a); }}};
  return map(op, a, b);
}

Tensor clamp(const Tensor& x, std::optional<Scalar> min, std::optional<Scalar> max) {
  static constexpr Elementwise op{
      "clamp",
      Formula::clamp,
      Typing::same,
      {kReadsX, [](const Terms& t) {  // An infinite bound is no bound, even to an infinite value.
         const auto is_open = [](const Operand& bound) {
           return std::isinf(bound.number().value_or(0).as<double>());
         };
         return where(logical_and(is_open(t.b) ? t.x >= t.b : t.x > t.b,
                                  is_open(t.c) ? t.x <= t.c : t.x < t.c),
                      t.g, 0);
       }}};
  const OpScope scope(op.name);
  if (!min && !max) fail<ValueError>("needs a minimum or a maximum");
  if (std::isnan(min.value_or(0).as<double>()) || std::isnan(max.value_or(0).as<double>())) {
    return map(op, x + NAN, NAN, NAN);  // The formula would pass over such a bound.
  }
  const bool floats = is_floating_point(promote(x.dtype(), (min ? *min : *max).dtype()));
  return map(op, x, min.value_or(floats ? Scalar(-kInfinity) : Scalar(INT64_MIN)),
             max.value_or(floats ? Scalar(kInfinity) : Scalar(INT64_MAX)));
}

}  // namespace shardgrad
