// The gradient of a fused op by way of its composite form, which has gradients of every order.
#include <shardgrad/framework/autograd.h>

#include "framework/graph/graph.h"
#include "framework/primitives/copies.h"

namespace shardgrad::detail {

void Backward::through(FunctionRef<Tensor(const Tensors&)> composite) {
  const bool create_graph = is_recorded();
  const EnableGradGuard recording;
  // Aliases keep apart the inputs that are one tensor, or that depend on each other.
  Tensors arguments;
  Tensors wanted;
  for (size_t i = 0; i < input_count(); ++i) {
    arguments.push_back(input(i));
    if (needs(i)) wanted.push_back(arguments[i] = alias(arguments[i]));
  }
  const Tensor result = composite(arguments);
  if (!result.requires_grad()) return;
  const Tensors grads = shardgrad::grad({result}, wanted, {grad()}, {.create_graph = create_graph});
  for (size_t i = 0, next = 0; i < input_count(); ++i) {
    if (needs(i)) set(i, grads[next++]);
  }
}

}  // namespace shardgrad::detail
