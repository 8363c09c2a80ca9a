#include "ops/fused_sums.h"

#include <bit>
#include <numbers>

#include "framework/primitives/elementwise.h"
#include "framework/primitives/reduce.h"
#include "framework/primitives/reshaping.h"

namespace shardgrad::detail {
namespace {

// (a - b) * c
Tensor scaled_difference(const Operand& a, const Operand& b, const Tensor& c) {
  static constexpr Elementwise op{
      "scaled_difference",
      Formula::scaled_difference,
      Typing::floats_only,
      {kReadsC, [](const Terms& t) { return t.g * t.c; }},
      {kReadsC, [](const Terms& t) { return -t.g * t.c; }},
      {kReadsA | kReadsB, [](const Terms& t) { return scaled_difference(t.a, t.b, t.g); }}};
  return map(op, a, b, c);
}

// A sum that is divided while it is still in float64.
struct DividedSum : Reduce {
  std::optional<double> divisor;  // With none, this is a plain Reduce.

  [[nodiscard]] auto attributes() const { return std::tuple(Reduce::attributes(), divisor); }
  void kernel(const KernelCall& call) const {
    if (!divisor) return Reduce::kernel(call);
    const Strided& x = call.in(0);
    Expression terms{formula, compute_type(x.dtype), {x}};
    if (last_operand) {
      terms.terms[1] = *last_operand;
    } else if (arity(formula) == 2) {
      terms.terms[1] = call.in(1);
      terms.compute = promote(terms.compute, call.in(1).dtype);
    }
    const Strided out = call.out().viewed(dims.reduce(x.shape, true));
    const Scratch total(call.device(), DType::float64, out.shape);
    Backend& backend = call.backend();
    backend.reduce(*total, Combine::sum, terms, x.shape);
    backend.map(out, {Formula::div, DType::float64, {*total, Scalar(*divisor)}});
    if (x.dtype != DType::float64 || formula != Formula::identity || x.numel() == 0) return;

    // Nothing is wider than float64, so where its sum overflowed, the terms are divided first.
    const Scratch spare(call.device(), DType::float64, out.shape);
    backend.reduce(*spare, Combine::sum, {Formula::div, x.dtype, {x, Scalar(*divisor)}}, x.shape);
    backend.map(*total, {Formula::sub, x.dtype, {out, out}});  // 0 only if it is finite.
    backend.map(out, {Formula::where, x.dtype, {*total, *spare, out}});
  }
};

struct Mean : DividedSum {
  void gradient(Backward& backward) const {
    const Layout& input = backward.layout(0);
    const Tensor share = with_kept_dims(backward.grad(), input.shape) / divisor.value_or(1);
    backward.set(0, expand_to(share.to(input.dtype), input));
  }
};

struct SumOfSquaredDifferences : DividedSum {
  static Saves saves(const Needs& /*needs*/) { return {Saves::kAll}; }
  void gradient(Backward& backward) const {
    const Tensor a = backward.input(0).to(result);
    const Operand b = last_operand ? Operand(*last_operand) : Operand(backward.input(1));
    const Tensor slope = scaled_difference(
        a, b, with_kept_dims(backward.grad(), a.shape()) * (2 / divisor.value_or(1)));
    backward.set(0, slope);
    if (!last_operand && backward.needs(1)) backward.set(1, -slope);
  }
};

struct SumOfQuotients : Reduce {
  static Saves saves(const Needs& needs) { return {bit(1), bit(0, needs[1])}; }
  static void gradient(Backward& backward) {
    const Tensor share = backward.grad() / backward.input(1);
    if (backward.needs(0)) backward.set(0, expand_to(share, backward.layout(0)));
    if (backward.needs(1)) backward.set(1, -share * backward.output());
  }
};

Tensor squared_differences(const Tensor& a, const Operand& b, std::optional<double> divisor,
                           DimSet dims, bool keepdim, DType result) {
  const SumOfSquaredDifferences op{{{"sum_of_squared_differences", Combine::sum, dims, keepdim,
                                     result, Formula::squared_difference, b.number()},
                                    divisor}};
  return b.number() ? compute(op, a) : compute(op, a, b.tensor());
}

struct SumOfExps : Reduce {
  static Saves saves(const Needs& /*needs*/) { return {Saves::kAll}; }
  static void gradient(Backward& backward) {
    backward.set(0, exp(widened(backward.input(0)) - backward.input(1)) * backward.grad());
  }
};

}  // namespace

Tensor sum_of_squared_differences(const Tensor& a, const Operand& b, DimSet dims, bool keepdim) {
  return squared_differences(a, b, std::nullopt, dims, keepdim, wide_type(a.dtype()));
}

Tensor mean_over(const Tensor& x, DimSet dims, bool keepdim, DType result) {
  const int64_t count = dims.count_in(shape_of(x));
  // Seven sevenths, each rounded, are not 1. So parts are divided by a power of two, which is exact
  // and keeps their sum in range, and the sum by the rest.
  const auto divisor =
      static_cast<double>(count > 0 && is_split(x, dims) ? std::bit_ceil<uint64_t>(count)
                                                         : static_cast<uint64_t>(count));
  const Tensor mean = compute(Mean{{{"mean", Combine::sum, dims, keepdim, result}, divisor}}, x);
  return divisor == static_cast<double>(count) ? mean
                                               : mean / (static_cast<double>(count) / divisor);
}

Tensor squared_differences_over(const Tensor& a, const Operand& b, double divisor, DimSet dims,
                                bool keepdim, DType result) {
  // An empty shard's part would be 0 / 0, where the whole may be infinite.
  if (divisor == 0) return squared_differences(a, b, 1, dims, keepdim, result) / 0;
  return squared_differences(a, b, divisor, dims, keepdim, result);
}

Tensor sum_of_quotients(const Tensor& x, const Tensor& divisor) {
  return compute(SumOfQuotients{{"sum", Combine::sum, DimSet({}, shape_of(x)), false,
                                 wide_type(x.dtype()), Formula::div}},
                 x, divisor);
}

Tensor unit_for_squares(const Tensor& size) {
  constexpr double kSafeExponent = 440;
  const Tensor exponent = floor(log(positive_or_one(size)) / std::numbers::ln2);
  return pow(2, exponent - clamp(exponent, -kSafeExponent, kSafeExponent));
}

Tensor positive_or_one(const Tensor& size) {
  return where(logical_and(size > 0, size < kInfinity), size, 1);
}

Tensor sum_of_exps(const Tensor& x, const Tensor& shift, DimSet dims) {
  return compute(SumOfExps{{"sum_of_exps", Combine::sum, dims, true, wide_type(x.dtype()),
                            Formula::scaled_exp, 1}},
                 x, shift);
}

Tensor peak(const Tensor& x, DimSet dims) {
  return compute(Reduce{"amax", Combine::max, dims, true, wide_type(x.dtype())}, x);
}

}  // namespace shardgrad::detail
