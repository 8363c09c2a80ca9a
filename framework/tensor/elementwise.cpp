#include "framework/tensor/elementwise.h"

#include "backends/api/dtypes.h"
#include "framework/tensor/dispatch.h"

namespace shardgrad::detail {
namespace {

using Numbers = std::array<std::optional<Scalar>, kMaxArity>;

Expression expression_of(const KernelCall& call, Formula formula, DType compute,
                         const Numbers& numbers) {
  Expression expression{formula, compute, {}};
  for (size_t i = 0; i < arity(formula); ++i) {
    const std::optional<Scalar>& number = numbers[i];
    expression.terms[i] = number ? Term(*number) : Term(call.in(i));
  }
  return expression;
}

// Numbers are attributes, and their places among the inputs are left undefined.
struct Map {
  std::string_view name;
  const Elementwise* op;
  DType result, compute;
  Numbers numbers;

  void rule(Rule& rule) const {
    Shape shape;
    for (size_t i = 0; i < rule.inputs.size(); ++i) {
      if (rule.has(i) && rule.shape(i) != shape) shape = broadcast_shapes(shape, rule.shape(i));
    }
    const Factors dims = rule.factors_of(shape);
    Rule::Output& output = rule.output(result, dims, shape);
    output.differentiable = op->da.of != nullptr || op->db.of != nullptr;
    for (size_t i = 0; i < rule.inputs.size(); ++i) {
      rule.broadcast_input(i, dims, linear(rule, i));
      if (!output.laid_like && shape.size() > 1 && rule.has(i) && rule.shape(i) == shape) {
        output.laid_like = i;
      }
    }
  }

  // Parts that wrap around, or that are booleans, add up only in their own dtype.
  [[nodiscard]] bool is_summand(const Rule& rule, size_t i) const {
    if (const std::optional<Scalar>& number = numbers[i]) return number->as<double>() == 0;
    return rule.dtype(i) == result || is_floating_point(rule.dtype(i));
  }

  [[nodiscard]] Linear linear(const Rule& rule, size_t input) const {
    const Linear group = op->derivative(input).linear;
    for (size_t i = 0; group != Linear::no && i < rule.inputs.size(); ++i) {
      if (op->derivative(i).linear == group && !is_summand(rule, i)) return Linear::no;
    }
    return group;
  }

  void kernel(const KernelCall& call) const {
    call.backend().map(call.out(), expression_of(call, op->formula, compute, numbers));
  }

  [[nodiscard]] Saves saves(const Needs& needs) const {
    uint32_t reads = 0;
    for (size_t i = 0; i < needs.size(); ++i) reads |= needs[i] ? op->derivative(i).reads : 0;
    return {reads & ~kReadsY, bit(0, (reads & kReadsY) != 0)};
  }

  void gradient(Backward& backward) const {
    const auto operand = [&](size_t i) {
      return numbers[i] ? Operand(*numbers[i]) : Operand(backward.input(i));
    };
    const Operand a = operand(0);
    const Terms terms{backward.grad(), a, operand(1), operand(2), backward.output(), a.tensor()};
    for (size_t i = 0; i < backward.input_count(); ++i) {
      if (backward.needs(i) && op->derivative(i).of != nullptr) {
        backward.set(i, op->derivative(i).of(terms));
      }
    }
  }
};

struct MapInPlace {
  std::string_view name;
  Formula formula;
  DType compute;
  Numbers numbers;

  static void rule(Rule& rule) {
    const Factors dims = rule.factors_of(rule.shape(0));
    rule.input(0, dims);
    rule.broadcast_input(1, dims);
    rule.written = 1;
  }

  void kernel(const KernelCall& call) const {
    call.backend().map(call.in(0), expression_of(call, formula, compute, numbers));
  }
};

// The dtype that the operands meet in.
DType common_type(const Elementwise& op, OperandList operands) {
  const DType promoted = result_type(operands.subspan(op.typing == Typing::choice ? 1 : 0));
  if (is_floating_point(promoted)) return promoted;
  if (op.typing == Typing::floats_only) fail<ValueError>("needs floats, but got {}", promoted);
  if (op.typing == Typing::numeric) {
    for (const Operand* operand : operands) {
      if (result_type({&operand, 1}) == DType::boolean) {
        fail<ValueError>("needs numbers, but got boolean");
      }
    }
  }
  return op.typing == Typing::to_float ? DType::float32 : promoted;
}

}  // namespace

DType result_type(OperandList operands) {
  std::array<std::optional<DType>, 3> by_priority;  // Of tensors, 0-d tensors and numbers.
  for (const Operand* operand : operands) {
    size_t priority = 2;
    DType dtype = DType::float32;
    if (const std::optional<Scalar>& number = operand->number()) {
      if (number->dtype() != DType::float64) dtype = number->dtype();
    } else {
      const Layout& layout = layout_of(operand->tensor());
      priority = layout.shape.empty() ? 1 : 0;
      dtype = layout.dtype;
    }
    by_priority[priority] = promote(by_priority[priority].value_or(dtype), dtype);
  }
  std::optional<DType> result;
  for (const std::optional<DType>& dtype : by_priority) {
    if (dtype && (!result || category(*dtype) > category(*result))) result = dtype;
  }
  return result.value_or(DType::float32);
}

Tensor map(const Elementwise& op, OperandList operands) {
  const OpScope scope(op.name);
  const DType common = common_type(op, operands);
  const bool is_predicate = op.typing == Typing::predicate;
  Map call{op.name, &op, is_predicate ? DType::boolean : common, compute_type(common), {}};
  std::array<const Tensor*, kMaxArity> inputs{};
  std::array<Tensor, kMaxArity> rounded;
  for (size_t i = 0; i < operands.size(); ++i) {
    inputs[i] = &operands[i]->tensor();
    call.numbers[i] = operands[i]->number();
    // Kernels convert straight to the compute type, which would skip a rounding to 16 bits.
    if (!is_half(common)) continue;
    if (const std::optional<Scalar>& number = operands[i]->number()) {
      if (is_predicate) call.numbers[i] = rounded_to(common, *number);
    } else if (!converts_exactly(inputs[i]->dtype(), common)) {
      inputs[i] = &(rounded[i] = inputs[i]->to(common));
    }
  }
  return run(call, Inputs(inputs.data(), operands.size()));
}

void map_in_place(const Elementwise& op, const Tensor& target, const Operand& operand) {
  const Operand self(target);
  const DType common = common_type(op, std::array{&self, &operand});
  if (category(common) > category(target.dtype())) {
    fail<ValueError>("cannot write a {} result to a {} tensor", common, target.dtype());
  }
  run_many(MapInPlace{op.name, op.formula, compute_type(common), {std::nullopt, operand.number()}},
           target, operand.tensor());
}

}  // namespace shardgrad::detail
