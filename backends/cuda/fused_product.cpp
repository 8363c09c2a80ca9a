#include "backends/cuda/fused_product.h"

#include "backends/api/backend.h"
#include "backends/cuda/gemm.h"

namespace shardgrad::detail::cuda {
namespace {

using Kind = Instruction::Kind;

// out = gelu_tanh(a x b + bias), where `input` keeps GELU's argument; or else, backward,
// out = gelu_tanh_backward(a x b, input).
struct GeluProduct {
  const Strided *a, *b, *bias;
  const Strided *input = nullptr, *out = nullptr;
  bool backward = false;
};

// Not for float16, which overflows in ordinary use: cuBLASLt's GELU promises nothing of infinities.
std::optional<GeluProduct> match(const Fused& kernel) {
  const auto array = [&](uint8_t place) {
    return place == Instruction::kNone ? nullptr : &kernel.arrays[place];
  };
  const std::vector<Instruction>& program = kernel.program;
  const size_t last = program.size() - 1;
  if (last < 2 || last > 3 || program[0].kind != Kind::product) return std::nullopt;
  const Instruction &product = program[0], &gelu = program[last - 1], &store = program[last];
  if (gelu.kind != Kind::formula || gelu.compute != DType::float32 || gelu.operands[0] != 0 ||
      store.kind != Kind::store || store.operands[0] != last - 1) {
    return std::nullopt;
  }
  const GeluProduct found{
      array(product.arrays[0]), array(product.arrays[1]),
      array(product.arrays[2]), last == 3 ? array(program[1].arrays[0]) : nullptr,
      array(store.arrays[0]),   gelu.formula == Formula::gelu_tanh_backward};
  const bool is_known =
      found.backward
          ? program[1].kind == Kind::load && gelu.operands[1] == 1 && found.bias == nullptr
          : gelu.formula == Formula::gelu_tanh && (last == 2 || program[1].kind == Kind::store);
  if (!is_known || product.dtype != DType::bfloat16) return std::nullopt;
  for (const Strided* matrix : {found.a, found.b, found.input, found.out}) {
    if (matrix != nullptr && matrix->dtype != DType::bfloat16) return std::nullopt;
  }
  if (found.bias != nullptr && found.bias->shape != Shape{1, kernel.shape[1]}) return std::nullopt;
  if (found.input != nullptr && found.input->shape != kernel.shape) return std::nullopt;
  for (const Strided* other : {found.input, found.bias}) {  // Nothing may be updated in place.
    if (other != nullptr && other->data == found.out->data) return std::nullopt;
  }
  if (found.bias != nullptr && found.input != nullptr && found.bias->data == found.input->data)
    return std::nullopt;
  return found;
}

}  // namespace

bool suits_epilogue(const Fused& kernel) { return match(kernel).has_value(); }

void run_fused_product(const Fused& kernel) {
  const auto [a, b, row, input, out, backward] =
      match(kernel).value();  // NOLINT(bugprone-unchecked-optional-access)
  const Strided bias = row == nullptr ? Strided() : row->viewed({kernel.shape[1]});
  const Product product{*out, *a, *b, row == nullptr ? nullptr : &bias, false};
  if (multiply_with_gelu(product, input, backward)) return;

  Backend& backend = out->backend();
  const Strided& result = backward || input == nullptr ? *out : *input;
  backend.gemm(result, *a, *b, product.bias);
  backend.map(*out, backward
                        ? Expression{Formula::gelu_tanh_backward, DType::float32, {result, *input}}
                        : Expression{Formula::gelu_tanh, DType::float32, {result}});
}

}  // namespace shardgrad::detail::cuda
