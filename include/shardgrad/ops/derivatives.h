// Derivatives of whole functions. The results have a graph unless a NoGradGuard is on.
#pragma once

#include <shardgrad/framework/tensor.h>

#include <functional>

namespace shardgrad {

using TensorFunction = std::function<Tensors(const Tensors&)>;

struct Jvp {
  Tensors outputs, tangents;
};

/// The outputs, and how fast they change as the inputs move along `tangents`. It differentiates
/// backward, so a custom_op's gradient must itself be differentiable.
[[nodiscard]] Jvp jvp(const TensorFunction& function, const Tensors& inputs,
                      const Tensors& tangents);

/// Its shape is the output's and then x's. It takes one backward pass for each element of the
/// output.
[[nodiscard]] Tensor jacobian(const std::function<Tensor(const Tensor&)>& function,
                              const Tensor& x);

}  // namespace shardgrad
