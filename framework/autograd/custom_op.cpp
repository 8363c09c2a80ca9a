// An op whose forward and backward are the user's own functions.
#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/creation.h>

#include "framework/autograd/user_gradient.h"
#include "framework/graph/views.h"

namespace shardgrad {
namespace detail {

void run_user_gradient(const BackwardFunction& function, Backward& backward) {
  Tensors inputs;
  Tensors outputs;
  Tensors output_grads;
  for (size_t i = 0; i < backward.input_count(); ++i) inputs.push_back(backward.input(i));
  for (size_t i = 0; i < backward.output_count(); ++i) {
    outputs.push_back(backward.output(i));
    output_grads.push_back(backward.grad(i).defined() ? backward.grad(i) : zeros_like(outputs[i]));
  }
  // Other ops may be about to read the same memory, and which ones depends on the layout.
  std::vector<WriteWatch> watches;
  for (const Tensor& grad : output_grads) watches.emplace_back(*value_of(grad));
  const Tensors grads = function(inputs, outputs, output_grads);
  for (size_t i = 0; i < watches.size(); ++i) {
    if (const char* writer = watches[i].writer()) {
      fail<AutogradError>("wrote to the gradient of output {}, by {}; clone() it first", i, writer);
    }
  }
  if (grads.size() != inputs.size()) {
    fail<AutogradError>("gave {} gradients for {} inputs", grads.size(), inputs.size());
  }
  for (size_t i = 0; i < grads.size(); ++i) {
    if (backward.needs(i)) backward.set(i, grads[i]);
  }
}

namespace {

struct CustomOp {
  BackwardFunction function;

  void gradient(Backward& backward) const { run_user_gradient(function, backward); }
};

}  // namespace
}  // namespace detail

// NOLINTBEGIN(performance-unnecessary-value-param): the API fixes this signature.
Tensors custom_op(std::string name, const Tensors& inputs,
                  std::function<Tensors(const Tensors&)> forward,
                  detail::BackwardFunction backward) {
  // NOLINTEND(performance-unnecessary-value-param)
  using namespace detail;
  const OpScope scope(name.empty() ? std::string_view("custom_op") : name);
  if (!forward || !backward) fail<ValueError>("needs both a forward and a backward function");
  Tensors outputs;
  {
    const NoGradGuard unrecorded;
    outputs = forward(inputs);
  }
  // An output may be one of the inputs, whose history must not change.
  for (Tensor& output : outputs) output = output.detach();
  record_as_one(CustomOp{std::move(backward)}, {Saves::kAll, Saves::kAll}, inputs, outputs);
  for (const Tensor& output : outputs) {
    for (const Tensor& input : inputs) {
      if (input.defined() && TensorImpl::of(input)->value->root() == value_of(output)->root()) {
        link_untracked_view(output, input);
      }
    }
  }
  return outputs;
}

}  // namespace shardgrad
