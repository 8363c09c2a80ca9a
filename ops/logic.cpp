// Comparisons, truth values, and choosing by them.
#include <cfloat>

#include "framework/primitives/creation.h"
#include "framework/primitives/elementwise.h"
#include "ops/common.h"

namespace shardgrad {

using namespace detail;

namespace {

template <Formula formula, class... Operands>
Tensor test(std::string_view name, const Operands&... operands) {
  const Elementwise op{name, formula, Typing::predicate};  // No graph will point to it.
  return map(op, operands...);
}

void require_booleans(const Operand& a, const Operand& b) {
  if (const DType dtype = result_type(std::array{&a, &b}); dtype != DType::boolean) {
    fail<ValueError>("needs booleans, but got {}; for numbers, use logical_and or logical_or",
                     dtype);
  }
}

double largest_of(DType dtype) {
  if (is_half(dtype)) return dtype == DType::float16 ? 65504 : 0x1.fep127;
  return dtype == DType::float32 ? FLT_MAX : DBL_MAX;
}

}  // namespace

Tensor eq(const Operand& a, const Operand& b) { return test<Formula::eq>("eq", a, b); }
Tensor ne(const Operand& a, const Operand& b) { return test<Formula::ne>("ne", a, b); }
Tensor lt(const Operand& a, const Operand& b) { return test<Formula::lt>("lt", a, b); }
Tensor le(const Operand& a, const Operand& b) { return test<Formula::le>("le", a, b); }
Tensor gt(const Operand& a, const Operand& b) { return test<Formula::gt>("gt", a, b); }
Tensor ge(const Operand& a, const Operand& b) { return test<Formula::ge>("ge", a, b); }
Tensor logical_and(const Operand& a, const Operand& b) {
  return test<Formula::logical_and>("logical_and", a, b);
}
Tensor logical_or(const Operand& a, const Operand& b) {
  return test<Formula::logical_or>("logical_or", a, b);
}
Tensor operator&(const Operand& a, const Operand& b) {
  const OpScope scope("operator&");
  require_booleans(a, b);
  return logical_and(a, b);
}

Tensor operator|(const Operand& a, const Operand& b) {
  const OpScope scope("operator|");
  require_booleans(a, b);
  return logical_or(a, b);
}

Tensor logical_not(const Tensor& x) { return test<Formula::logical_not>("logical_not", x); }
Tensor isnan(const Tensor& x) { return test<Formula::isnan>("isnan", x); }

Tensor isinf(const Tensor& x) {
  const OpScope scope("isinf");
  if (!is_floating_point(x.dtype())) return zeros(x.shape(), laid_out_as(x, DType::boolean));
  return test<Formula::isinf>("isinf", x);
}

Tensor isfinite(const Tensor& x) {
  const OpScope scope("isfinite");
  if (!is_floating_point(x.dtype())) return ones(x.shape(), laid_out_as(x, DType::boolean));
  return abs(x.detach()) < kInfinity;
}

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  static constexpr Elementwise op{"where",
                                  Formula::where,
                                  Typing::choice,
                                  {},
                                  {kReadsA, [](const Terms& t) { return where(t.x, t.g, 0); }},
                                  {kReadsA, [](const Terms& t) { return where(t.x, 0, t.g); }}};
  const OpScope scope(op.name);
  if (condition.dtype() != DType::boolean) {
    fail<ValueError>("the condition must be boolean, not {}", condition.spec());
  }
  return map(op, condition, a, b);
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value) {
  const OpScope scope("masked_fill");
  check_fits(value, x.dtype());
  // As x holds it, so that the value cannot promote x.
  const Scalar stored = rounded_to(x.dtype(), value);
  return where(mask, x.dtype() == DType::boolean ? Scalar(stored.as<bool>()) : stored, x);
}

Tensor nan_to_num(const Tensor& x, double nan) {
  const OpScope scope("nan_to_num");
  if (!is_floating_point(x.dtype())) return x.clone();
  const double largest = largest_of(x.dtype());
  return where(isfinite(x), x, where(isnan(x), nan, clamp(x.detach(), -largest, largest)));
}

}  // namespace shardgrad
