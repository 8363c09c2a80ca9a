// Muon, from Jordan et al., "Muon: an optimizer for hidden layers in neural networks" (2024).
#include <shardgrad/framework/autograd.h>
#include <shardgrad/ops/optim/optimizer.h>
#include <shardgrad/ops/products.h>
#include <shardgrad/ops/reduction.h>

#include <cmath>

#include "ops/common.h"
#include "ops/optim/state.h"

namespace shardgrad::optim {

using namespace detail;

namespace {

void check_matrices(std::span<const ParamGroup> groups) {
  for (const ParamGroup& group : groups) {
    for (const Tensor& parameter : group.parameters) {
      if (parameter.dim() == 2) continue;
      fail<ValueError>("steps only matrices, but {} has shape {}; give it to AdamW",
                       describe_parameter(parameter), parameter.shape());
    }
  }
}

// Five Newton-Schulz steps, which take every singular value to about 1.
Tensor orthogonalized(const Tensor& matrix) {
  if (matrix.size(0) > matrix.size(1))
    return transpose(orthogonalized(transpose(matrix, 0, 1)), 0, 1);
  Tensor x = matrix / clamp(vector_norm(matrix), 1e-7);
  for (int step = 0; step < 5; ++step) {
    const Tensor gram = matmul(x, transpose(x, 0, 1));
    x = multiply_add(x, 3.4445,
                     matmul(multiply_add(gram, -4.7750, 2.0315 * matmul(gram, gram)), x));
  }
  return x;
}

}  // namespace

Muon::Muon(Tensors parameters, MuonOptions options)
    : Optimizer({std::move(parameters), options.lr, options.weight_decay}), options_(options) {
  const OpScope scope("Muon");
  check_rate("momentum", options.momentum);
  check_matrices(groups());
  OptimizerState& state = OptimizerState::of(*this);
  state.built_in.emplace() = {"momentum_buffer"};
  state.kind = "Muon";
  state.options = {{"momentum", options.momentum}};
}

void Muon::step() {
  const OpScope scope("Muon");
  const NoGradGuard no_grad;
  const AutocastGuard in_full_precision(std::nullopt);
  check_matrices(groups());
  for (const auto& [group, state, grad] : OptimizerState::of(*this).prepare_step(groups())) {
    const Tensor& weights = state->weights();
    const Tensor velocity = lerp(grad, state->built_in[0], options_.momentum);
    const Tensor direction =
        orthogonalized(lerp(grad, velocity, options_.momentum)).to(weights.mapping());
    const double tallness = static_cast<double>(grad.size(0)) / std::max<int64_t>(grad.size(1), 1);
    const double rate = group->lr * std::sqrt(std::max(tallness, 1.0));
    state->finish_step(
        multiply_add(direction, -rate, weights * (1 - group->lr * group->weight_decay)),
        {velocity});
  }
}

}  // namespace shardgrad::optim
