#include "ops/fused_sums.h"

#include "framework/tensor/elementwise.h"
#include "framework/tensor/reduce.h"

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

struct SumOfSquaredDifferences : Reduce {
  static Saves saves(const Needs& /*needs*/) { return {Saves::kAll}; }
  void gradient(Backward& backward) const {
    const Tensor a = widened(backward.input(0));
    const Operand b = last_operand ? Operand(*last_operand) : Operand(backward.input(1));
    const Tensor slope = scaled_difference(a, b, with_kept_dims(backward.grad(), a.shape()) * 2);
    backward.set(0, slope);
    if (!last_operand && backward.needs(1)) backward.set(1, -slope);
  }
};

struct SumOfExps : Reduce {
  static Saves saves(const Needs& /*needs*/) { return {Saves::kAll}; }
  static void gradient(Backward& backward) {
    backward.set(0, exp(widened(backward.input(0)) - backward.input(1)) * backward.grad());
  }
};

}  // namespace

Tensor sum_of_squared_differences(const Tensor& a, const Operand& b, DimSet dims, bool keepdim) {
  const SumOfSquaredDifferences op{{"sum_of_squared_differences", Combine::sum, dims, keepdim,
                                    wide_type(a.dtype()), Formula::squared_difference, b.number()}};
  return b.number() ? run(op, a) : run(op, a, b.tensor());
}

Tensor sum_of_exps(const Tensor& x, const Tensor& shift, DimSet dims) {
  return run(SumOfExps{{"sum_of_exps", Combine::sum, dims, true, wide_type(x.dtype()),
                        Formula::scaled_exp, 1}},
             x, shift);
}

Tensor peak(const Tensor& x, DimSet dims) {
  return run(Reduce{"amax", Combine::max, dims, true, wide_type(x.dtype())}, x);
}

}  // namespace shardgrad::detail
