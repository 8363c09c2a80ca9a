// Evaluates a formula that is chosen at run time, a pack at a time.
#pragma once

#include "backends/api/kernel_args.h"
#include "backends/cuda/formulas.h"
#include "backends/cuda/threads.h"

namespace shardgrad::detail::cuda {

/// Whether it divides integers by its second operand.
constexpr bool divides(Formula formula) {
  return formula == Formula::remainder || formula == Formula::floor_divide;
}

/// An expression that can be passed to a kernel.
template <class T>
class Evaluator {
 public:
  Evaluator(const Expression& expression, Context& context) : formula_(expression.formula) {
    for (size_t i = 0; i < arity(formula_); ++i) {
      const Term& term = expression.terms[i];
      if (term.array != nullptr) arrays_[i] = *term.array;
      numbers.values[i] = rounded_to(dtype_of<T>(), term.number).template as<T>();
    }
    if (std::is_integral_v<T> && divides(formula_)) fault_ = context.fault();
  }

  /// The `count` values from `offsets` on, along the innermost dimension of `along`.
  __device__ Pack<T> operator()(const Loop::Offsets& offsets, const Walk& along, int count) const {
    const auto operand = [&](size_t i) {
      if (!arrays_[i].exists()) return pack_of(numbers.get()[i]);
      return arrays_[i].template load<T>(Run{offsets[i + 1], along.step(i + 1), count});
    };
    const Pack<T> a = operand(0);
    Pack<T> b = operand(1);
    if constexpr (std::is_integral_v<T>) {
      for_each_lane<T>([&](int i) {
        if (!divides(formula_) || b[i] != 0) return;
        report(fault_, Fault::division_by_zero);
        b[i] = 1;
      });
    }
    return apply(a, b, operand(2), operand(3));
  }

  Numbers<std::array<T, kMaxArity>> numbers{};

 private:
  using F = Formulas<Lane<T>>;

  [[nodiscard]] __device__ Pack<T> apply(const Pack<T>& a, const Pack<T>& b, const Pack<T>& c,
                                         const Pack<T>& d) const {
    Pack<T> result{};
    switch (formula_) {
#define FORMULA(name, arity, domain, ...)                                                  \
  case Formula::name:                                                                      \
    if constexpr (F::domain) {                                                             \
      for_each_lane<T>([&](int i) { result[i] = F::name(a[i], b[i], c[i], d[i]).value; }); \
    }                                                                                      \
    break;
#include "backends/api/formulas.inc"
#undef FORMULA
    }
    return result;
  }

  Formula formula_;
  [[maybe_unused]] Padding<7> padding_{};
  std::array<Array, kMaxArity> arrays_{};
  Fault* fault_ = nullptr;
};

}  // namespace shardgrad::detail::cuda
