// SGD, Adam and AdamW. A parameter's update is one op, in place on each shard.
#include <shardgrad/framework/autograd.h>

#include "backends/api/dtypes.h"
#include "framework/dispatch/dispatch.h"
#include "framework/primitives/autocast.h"
#include "ops/optim/state.h"

namespace shardgrad::optim {
namespace {

using namespace detail;

// Of a parameter or its master copy, its velocity if there is momentum, and its gradient.
struct SgdUpdate {
  static constexpr std::string_view name = "SGD";
  const SGDOptions& options;
  double lr, weight_decay;

  [[nodiscard]] auto attributes() const {
    return std::tie(lr, weight_decay, options.momentum, options.nesterov);
  }

  void kernel(const KernelCall& call) const {
    const Strided& parameter = call.in(0);
    const auto set = [&](const Strided& out, double scale, const Strided& x, const Strided& y) {
      call.backend().map(out,
                         {Formula::multiply_add, compute_type(out.dtype), {x, Scalar(scale), y}});
    };
    const auto descend = [&](const Strided& grad) {
      if (weight_decay != 0) set(parameter, -lr * weight_decay, parameter, parameter);
      set(parameter, -lr, grad, parameter);
    };
    if (options.momentum == 0) return descend(call.in(1));

    const Strided& velocity = call.in(1);
    const Strided& grad = call.in(2);
    set(velocity, options.momentum, velocity, grad);
    if (weight_decay != 0) set(velocity, weight_decay, parameter, velocity);
    if (options.nesterov) descend(grad);
    set(parameter, options.nesterov ? -lr * options.momentum : -lr, velocity, parameter);
  }
};

// Of a parameter, its mean and variance, its 16-bit copy if it has one, and its gradient.
struct AdamUpdate {
  static constexpr std::string_view name = "Adam";
  AdamStep step;
  bool has_copy;

  [[nodiscard]] auto attributes() const {
    return std::tie(step.lr, step.beta1, step.beta2, step.eps, step.l2, step.decay, step.step);
  }
  void kernel(const KernelCall& call) const {
    call.backend().adam(call.in(0), call.in(1), call.in(2), call.in(has_copy ? 4 : 3),
                        has_copy ? &call.in(3) : nullptr, step);
  }
};

void set_up_adam(Optimizer& optimizer, std::string kind, const AdamOptions& options) {
  check_rate("eps", options.eps);
  for (const double beta : {options.beta1, options.beta2}) {
    check_rate("a beta", beta);
    if (beta >= 1) fail<ValueError>("a beta must be below 1, not {}", beta);
  }
  OptimizerState& state = OptimizerState::of(optimizer);
  state.built_in.emplace() = {"exp_avg", "exp_avg_sq"};
  state.kind = std::move(kind);
  state.options = {{"beta1", options.beta1}, {"beta2", options.beta2}, {"eps", options.eps}};
}

void step_adam(Optimizer& optimizer, const AdamOptions& options, bool decoupled) {
  const NoGradGuard no_grad;
  for (const auto& [group, state, grad] :
       OptimizerState::of(optimizer).prepare_step(optimizer.groups())) {
    const AdamStep step{.lr = group->lr,
                        .beta1 = options.beta1,
                        .beta2 = options.beta2,
                        .eps = options.eps,
                        .l2 = decoupled ? 0 : group->weight_decay,
                        .decay = decoupled ? group->weight_decay : 0,
                        .step = ++state->steps};
    const Tensor& parameter = state->parameter;
    const Tensors& moments = state->built_in;
    if (MasterCopy& master = state->master; master.tensor.defined()) {
      write(AdamUpdate{step, true}, 4, master.tensor, moments[0], moments[1], parameter, grad);
      master.mark_current(parameter);
    } else if (const Tensor copy = next_autocast_copy(parameter); copy.defined()) {
      // Writing autocast's next copy now spares the next forward pass from reading the parameter.
      write(AdamUpdate{step, true}, 4, parameter, moments[0], moments[1], copy, grad);
      keep_autocast_copy(parameter, copy);
    } else {
      write(AdamUpdate{step, false}, 3, parameter, moments[0], moments[1], grad);
    }
  }
}

}  // namespace

SGD::SGD(Tensors parameters, SGDOptions options)
    : Optimizer({std::move(parameters), options.lr, options.weight_decay}), options_(options) {
  const OpScope scope("SGD");
  check_rate("momentum", options.momentum);
  if (options.nesterov && options.momentum == 0) fail<ValueError>("nesterov needs a momentum");
  OptimizerState& state = OptimizerState::of(*this);
  std::vector<std::string>& names = state.built_in.emplace();
  if (options.momentum != 0) names.emplace_back("momentum_buffer");
  state.kind = "SGD";
  state.options = {{"momentum", options.momentum}, {"nesterov", options.nesterov ? 1 : 0}};
}

void SGD::step() {
  const OpScope scope("SGD");
  const NoGradGuard no_grad;
  for (const auto& [group, state, grad] : OptimizerState::of(*this).prepare_step(groups())) {
    const SgdUpdate op{options_, group->lr, group->weight_decay};
    MasterCopy& master = state->master;
    const Tensor& weights = state->weights();
    if (options_.momentum == 0) {
      write(op, 1, weights, grad);
    } else {
      write(op, 2, weights, state->built_in[0], grad);
    }
    if (master.tensor.defined()) master.round_into(state->parameter);
    ++state->steps;
  }
}

Adam::Adam(Tensors parameters, AdamOptions options)
    : Optimizer({std::move(parameters), options.lr, options.weight_decay.value_or(0)}),
      options_(options) {
  const OpScope scope("Adam");
  set_up_adam(*this, "Adam", options);
}

void Adam::step() {
  const OpScope scope("Adam");
  step_adam(*this, options_, false);
}

AdamW::AdamW(Tensors parameters, AdamOptions options)
    : Optimizer({std::move(parameters), options.lr, options.weight_decay.value_or(0.01)}),
      options_(options) {
  const OpScope scope("AdamW");
  set_up_adam(*this, "AdamW", options);
}

void AdamW::step() {
  const OpScope scope("AdamW");
  step_adam(*this, options_, true);
}

}  // namespace shardgrad::optim
