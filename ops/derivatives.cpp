#include <shardgrad/framework/autograd.h>
#include <shardgrad/ops/derivatives.h>
#include <shardgrad/ops/rearranging.h>

#include "framework/primitives/creation.h"
#include "ops/common.h"

namespace shardgrad {

using namespace detail;

namespace {

// A tensor of its own to differentiate by, which keeps x's history if that is being recorded.
Tensor variable(std::string_view caller, const Tensor& x, bool is_recorded) {
  const OpScope scope(caller);
  require_floats(x);
  return is_recorded && x.requires_grad() ? alias(x) : x.detach().set_requires_grad();
}

// The gradients of those outputs that have any.
Tensors grad_where_recorded(const Tensors& outputs, const Tensors& inputs, const Tensors& weights,
                            bool create_graph) {
  Tensors recorded;
  Tensors their_weights;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].requires_grad()) continue;
    recorded.push_back(outputs[i]);
    their_weights.push_back(weights[i]);
  }
  if (!recorded.empty())
    return grad(recorded, inputs, their_weights,
                {.retain_graph = true, .create_graph = create_graph});
  Tensors zeros;
  for (const Tensor& input : inputs) zeros.push_back(zeros_like(input));
  return zeros;
}

}  // namespace

// Backward is linear in the outputs' gradients, so its own backward is the forward derivative.
Jvp jvp(const TensorFunction& function, const Tensors& inputs, const Tensors& tangents) {
  if (!function) fail<ValueError>("jvp: the function is empty");
  if (inputs.size() != tangents.size())
    fail<ValueError>("jvp: got {} inputs and {} tangents", inputs.size(), tangents.size());
  const bool is_recorded = thread_state.modes.grad_enabled;
  const EnableGradGuard recording;
  Tensors variables;
  for (size_t i = 0; i < inputs.size(); ++i) {
    variables.push_back(variable("jvp", inputs[i], is_recorded));
    if (!tangents[i].defined() || tangents[i].spec() != inputs[i].spec()) {
      fail<ValueError>("jvp: tangent {} must be {}, as its input is", i, inputs[i].spec());
    }
  }
  Jvp result{function(variables), {}};
  Tensors weights;
  for (const Tensor& output : result.outputs) {
    const DType dtype = is_floating_point(output.dtype()) ? output.dtype() : DType::float32;
    weights.push_back(zeros(output.shape(), laid_out_as(output, dtype)).set_requires_grad());
  }
  const Tensors gradients = grad_where_recorded(result.outputs, variables, weights, true);
  result.tangents = grad_where_recorded(gradients, weights, tangents, is_recorded);
  for (Tensor& output : result.outputs) output = is_recorded ? output : output.detach();
  return result;
}

Tensor jacobian(const std::function<Tensor(const Tensor&)>& function, const Tensor& x) {
  if (!function) fail<ValueError>("jacobian: the function is empty");
  const bool is_recorded = thread_state.modes.grad_enabled;
  const EnableGradGuard recording;
  const Tensor input = variable("jacobian", x, is_recorded);
  const Tensor output = function(input);
  const Shape shape = concat(output.shape(), x.shape());
  if (output.numel() == 0) return zeros(shape, replicated_like(x, x.dtype()));
  const Tensor numbers =
      reshape(arange(0, output.numel(), 1, replicated_like(output, DType::int64)), output.shape());
  Tensors rows;
  for (int64_t i = 0; i < output.numel(); ++i) {
    rows.push_back(grad_where_recorded({output}, {input}, {eq(numbers, i).to(output.dtype())},
                                       is_recorded)[0]);
  }
  return reshape(stack(rows), shape);
}

}  // namespace shardgrad
