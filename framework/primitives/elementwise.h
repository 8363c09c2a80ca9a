// Element-wise ops: one rule and one kernel serve them all, so each is a few lines of data.
#pragma once

#include "framework/sharding/rule.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {

/// How the result's dtype follows from the operands' promoted dtype.
enum class Typing : uint8_t {
  same,
  numeric,      // The same, but booleans are refused.
  to_float,     // Integers and booleans become float32.
  floats_only,  // Integers and booleans are refused.
  predicate,    // Boolean.
  choice,       // The same, leaving out the first operand, which is a condition.
};

/// What a derivative is written in. It must say which of a, b, c and y it reads.
struct Terms {
  const Tensor& g;  // The result's gradient.
  Operand a, b, c;
  Tensor y;         // The result.
  const Tensor& x;  // The tensor in a.
};

inline constexpr uint32_t kReadsA = 1, kReadsB = 2, kReadsC = 4, kReadsY = 16, kReadsX = kReadsA;

/// The gradient of one operand.
struct Derivative {
  uint32_t reads = 0;
  Tensor (*of)(const Terms& t) = nullptr;
};

inline constexpr Derivative kNoDerivative;

struct Elementwise {
  std::string_view name;
  Formula formula;
  Typing typing;
  Derivative da = {}, db = {}, dc = {};  // With none, the result has no gradient.

  [[nodiscard]] const Derivative& derivative(size_t operand) const {
    if (operand < 2) return operand == 0 ? da : db;
    return operand == 2 ? dc : kNoDerivative;
  }
};

using OperandList = std::span<const Operand* const>;

/// PyTorch's result_type: a 0-d tensor or a number counts only if it is of a higher kind.
DType result_type(OperandList operands);

/// The description must be static: the graph keeps a pointer to it.
Tensor map(const Elementwise& op, OperandList operands);

template <class... T>
  requires(std::convertible_to<const T&, Operand> && ...)
Tensor map(const Elementwise& op, const T&... operands) {
  return [&](const std::conditional_t<true, Operand, T>&... list) {
    return map(op, OperandList(std::array{&list...}));
  }(operands...);
}

/// target = op(target, operand). The name is a string literal.
void map_in_place(std::string_view name, const Elementwise& op, const Tensor& target,
                  const Operand& operand);

}  // namespace shardgrad::detail
