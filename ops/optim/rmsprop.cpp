#include <shardgrad/framework/autograd.h>
#include <shardgrad/ops/optim/optimizer.h>

#include "ops/common.h"
#include "ops/optim/state.h"

namespace shardgrad::optim {

using namespace detail;

RMSprop::RMSprop(Tensors parameters, RMSpropOptions options)
    : Optimizer({std::move(parameters), options.lr, options.weight_decay}), options_(options) {
  const OpScope scope("RMSprop");
  check_rate("eps", options.eps);
  check_rate("momentum", options.momentum);
  if (!(options.alpha >= 0 && options.alpha <= 1))
    fail<ValueError>("alpha must be from 0 to 1, not {}", options.alpha);
  OptimizerState& state = OptimizerState::of(*this);
  state.built_in.emplace() = {"square_avg"};
  if (options.momentum != 0) state.built_in->emplace_back("momentum_buffer");
  state.kind = "RMSprop";
  state.options = {{"alpha", options.alpha}, {"eps", options.eps}, {"momentum", options.momentum}};
}

void RMSprop::step() {
  const OpScope scope("RMSprop");
  const NoGradGuard no_grad;
  for (const auto& [group, state, given] : OptimizerState::of(*this).prepare_step(groups())) {
    const Tensor& weights = state->weights();
    const Tensor grad = group->weight_decay == 0
                            ? widened(given)
                            : multiply_add(weights, group->weight_decay, given);
    Tensors next{
        multiply_add(state->built_in[0], options_.alpha, grad * (1 - options_.alpha) * grad)};
    Tensor change = grad / (sqrt(next[0]) + options_.eps);
    if (options_.momentum != 0)
      change = next.emplace_back(multiply_add(state->built_in[1], options_.momentum, change));
    state->finish_step(multiply_add(change, -group->lr, weights), next);
  }
}

}  // namespace shardgrad::optim
