#include "framework/primitives/elementwise.h"

#include "backends/api/dtypes.h"
#include "framework/dispatch/dispatch.h"
#include "framework/primitives/writes.h"

namespace shardgrad::detail {
namespace {

// For each operand, its value if it is a number.
class Numbers {
 public:
  [[nodiscard]] bool has(size_t operand) const { return (present_ & bit(operand)) != 0; }
  [[nodiscard]] Scalar operator[](size_t operand) const { return values_[operand]; }
  void set(size_t operand, Scalar value) {
    present_ |= bit(operand);
    values_[operand] = value;
  }
  [[nodiscard]] auto attributes() const { return std::tie(present_, values_); }

 private:
  uint32_t present_ = 0;
  std::array<Scalar, kMaxArity> values_{0, 0, 0, 0};
};

Expression expression_of(const KernelCall& call, Formula formula, DType compute,
                         const Numbers& numbers) {
  const auto term = [&](size_t i) {
    return i < arity(formula) && !numbers.has(i) ? Term(call.in(i)) : Term(numbers[i]);
  };
  return {formula, compute, {term(0), term(1), term(2), term(3)}};
}

// Numbers are attributes, and their places among the inputs are left undefined.
struct Map {
  std::string_view name;
  const Elementwise* op;  // Not for the kernel, which may run after one with no gradient has gone.
  Formula formula;
  DType result, compute;
  Numbers numbers = Numbers();

  [[nodiscard]] auto attributes() const { return std::tie(formula, result, compute, numbers); }
  void rule(Rule& rule) const {
    rule.element_by_element(result).differentiable = op->da.of != nullptr || op->db.of != nullptr;
  }

  void kernel(const KernelCall& call) const {
    call.backend().map(call.out(), expression_of(call, formula, compute, numbers));
  }

  [[nodiscard]] Saves saves(const Needs& needs) const {
    uint32_t reads = 0;
    for (size_t i = 0; i < needs.size(); ++i) reads |= needs[i] ? op->derivative(i).reads : 0;
    return {reads & ~kReadsY, bit(0, (reads & kReadsY) != 0)};
  }

  void gradient(Backward& backward) const {
    const auto operand = [&](size_t i) {
      return numbers.has(i) ? Operand(numbers[i]) : Operand(backward.input(i));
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

  [[nodiscard]] auto attributes() const { return std::tie(formula, compute, numbers); }
  static void rule(Rule& rule) {
    const Factors dims = rule.factors_of(rule.shape(0));
    rule.input(0, dims);
    rule.broadcast_input(1, dims);
  }

  void kernel(const KernelCall& call) const {
    call.backend().map(call.in(0), expression_of(call, formula, compute, numbers));
  }
};

// For `x *= y`, whose gradients read the x that the write is about to replace, and a y that may be
// a view of it.
Tensor update_of(const Elementwise& op, const Tensor& target, const Operand& operand) {
  const Tensor& other = operand.tensor();
  const uint32_t reads =
      (needs_grad(target) ? op.da.reads : 0) | (needs_grad(other) ? op.db.reads : 0);
  const bool keeps_other = (reads & kReadsB) != 0 && other.defined() &&
                           value_of(other)->root() == value_of(target)->root();
  return map(op, (reads & kReadsA) != 0 ? target.clone() : target,
             keeps_other ? Operand(other.clone()) : operand);
}

// A number that may itself be the result must not wrap around.
bool may_give_an_operand(Formula formula) {
  return formula == Formula::where || formula == Formula::maximum || formula == Formula::minimum ||
         formula == Formula::remainder;
}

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
  // Boolean is what promotion starts from.
  DType arrays = DType::boolean, zero_d = DType::boolean, numbers = DType::boolean;
  for (const Operand* operand : operands) {
    if (const std::optional<Scalar>& number = operand->number()) {
      numbers = promote(numbers, std::min(number->dtype(), DType::float32));
    } else if (const Layout& layout = layout_of(operand->tensor()); layout.shape.empty()) {
      zero_d = promote(zero_d, layout.dtype);
    } else {
      arrays = promote(arrays, layout.dtype);
    }
  }
  const DType tensors = category(zero_d) > category(arrays) ? zero_d : arrays;
  return category(numbers) > category(tensors) ? numbers : tensors;
}

Tensor map(const Elementwise& op, OperandList operands) {
  const OpScope scope(op.name);
  const DType common = common_type(op, operands);
  const bool is_predicate = op.typing == Typing::predicate;
  // Masks are combined in float32, which holds a byte exactly and has faster kernels than int64.
  const DType working =
      is_predicate && element_size(common) == 1 ? DType::float32 : compute_type(common);
  Map call{op.name, &op, op.formula, is_predicate ? DType::boolean : common, working};
  std::array<const Tensor*, kMaxArity> inputs{};
  SmallVector<Tensor, kMaxArity> rounded;
  // Kernels convert straight to the compute type, which would skip a rounding to 16 bits.
  const bool rounds = is_half(common);
  for (size_t i = 0; i < operands.size(); ++i) {
    inputs[i] = &operands[i]->tensor();
    if (const std::optional<Scalar>& number = operands[i]->number()) {
      if (!is_floating_point(common) && may_give_an_operand(op.formula))
        check_fits(*number, common);
      call.numbers.set(i, rounds && is_predicate ? rounded_to(common, *number) : *number);
    } else if (rounds && !converts_exactly(inputs[i]->dtype(), common)) {
      inputs[i] = &rounded.emplace_back(inputs[i]->to(common));
    }
  }
  return compute(call, Inputs(inputs.data(), operands.size()));
}

void map_in_place(std::string_view name, const Elementwise& op, const Tensor& target,
                  const Operand& operand) {
  const OpScope scope(name);
  const Operand self(target);
  const DType common = common_type(op, std::array{&self, &operand});
  if (category(common) > category(target.dtype())) {
    fail<ValueError>("cannot write a {} result to a {} tensor", common, target.dtype());
  }
  if (must_record_write(target, operand.tensor())) {
    return assign_update(name, target, update_of(op, target, operand));
  }
  Numbers numbers;
  if (const std::optional<Scalar>& number = operand.number()) numbers.set(1, *number);
  write(MapInPlace{name, op.formula, compute_type(common), numbers}, 1, target, operand.tensor());
}

}  // namespace shardgrad::detail
