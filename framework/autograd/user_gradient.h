#pragma once

#include <functional>

#include "framework/graph/graph.h"

namespace shardgrad::detail {

using BackwardFunction = std::function<Tensors(const Tensors&, const Tensors&, const Tensors&)>;

/// Sets the gradients by the user's function. The node must have saved all inputs and outputs.
void run_user_gradient(const BackwardFunction& function, Backward& backward);

}  // namespace shardgrad::detail
