#include "ops/optim/state.h"

#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/creation.h>
#include <shardgrad/ops/elementwise.h>

#include <algorithm>
#include <cmath>

#include "backends/queue/scheduler.h"
#include "framework/context/thread_state.h"
#include "framework/graph/leaves.h"
#include "framework/io/shared_file.h"
#include "framework/primitives/across_meshes.h"
#include "framework/tensor/aliasing.h"

namespace shardgrad::detail {
namespace {

// What a parameter's first step adds to its state.
struct NewState {
  ParameterState* state;
  Tensors built_in;
  Tensor master;
};

Tensors zero_states(const Tensor& parameter, size_t count) {
  Tensors made(count);
  for (Tensor& tensor : made) tensor = zero_state(parameter);
  return made;
}

// Each would write its own master copy over the other's update.
void check_halves_apart(std::span<const Update> updates) {
  Tensors halves;
  for (const Update& update : updates) {
    if (is_half(update.state->layout.dtype)) halves.push_back(update.state->parameter);
  }
  processes_of(halves).together([&] {
    for (const auto& [a, b] : find_shared_memory(halves)) {
      fail<ValueError>(
          "the 16-bit parameters {} and {} share memory, so they cannot each have a master copy; "
          "keep one, and take the view in the forward pass",
          describe_parameter(halves[a]), describe_parameter(halves[b]));
    }
  });
}

}  // namespace

void check_rate(std::string_view name, double value) {
  if (!std::isfinite(value) || value < 0) {
    fail<ValueError>("{} must be finite and at least 0, not {}", name, value);
  }
}

std::string describe_parameter(const Tensor& parameter) {
  const std::optional<std::string> name = parameter.name();
  return name ? in_quotes(*name) : describe(layout_of(parameter));
}

Tensor zero_state(const Tensor& parameter) {
  const Immediately now;  // Later steps need it, even if this compiled call fails.
  if (!is_half(parameter.dtype())) return zeros_like(parameter);
  return zeros_like(parameter).to(DType::float32);
}

Mapping state_mapping(const Shape& state, const Layout& parameter) {
  return state.empty() ? Mapping{parameter.mapping.mesh} : parameter.mapping.reduced();
}

void ParameterState::follow_parameter() {
  const Layout& now = layout_of(parameter);
  if (now == layout) return;
  const Immediately at_once;
  const NoGradGuard no_grad;
  std::vector<std::pair<ValuePtr, ValuePtr>> moves;
  const auto follow = [&](Tensor& state) {
    if (!state.defined()) return;
    const bool is_cast = state.dtype() == state_type(layout.dtype);
    const ValuePtr old = value_of(state);
    state = moved_in_every_process(state, state_mapping(state.shape(), now))
                .to(is_cast ? state_type(now.dtype) : state.dtype());
    moves.emplace_back(old, value_of(state));
  };
  // Into copies, so that a failure leaves the state where `layout` says it is.
  ParameterState moved = *this;
  if (!is_half(now.dtype)) moved.master = {};
  follow(moved.master.tensor);
  for (Tensor& state : moved.built_in) follow(state);
  for (auto& [name, state] : moved.named) follow(state);
  std::ranges::copy(moved.built_in, built_in.begin());
  for (auto& [name, state] : named) state = moved.named.find(name)->second;
  master = moved.master;
  for (const auto& [from, to] : moves) redirect(from, to);  // For an earlier state_dict().
  layout = now;
}

ParameterState& OptimizerState::of(const Tensor& parameter) {
  const auto [entry, is_new] = parameters.try_emplace(TensorImpl::of(parameter).get());
  if (is_new) entry->second = {parameter, layout_of(parameter)};
  return entry->second;
}

void OptimizerState::make_built_in(ParameterState& state) const {
  if (!built_in || state.built_in.size() == built_in->size()) return;
  state.built_in = zero_states(state.parameter, built_in->size());
}

void ParameterState::finish_step(const Tensor& next_weights, const Tensors& next_state) {
  weights().copy_(next_weights);
  for (size_t i = 0; i < next_state.size(); ++i) built_in[i].copy_(next_state[i]);
  if (master.tensor.defined()) master.round_into(parameter);
  run_queue();  // It is about to count as done.
  ++steps;
}

SmallVector<Update, 16> OptimizerState::prepare_step(std::span<const optim::ParamGroup> groups) {
  SmallVector<Update, 16> updates;
  if (thread_state.modes.dry_run) return updates;
  assignments.check(groups);
  assignments.check_trainable(groups);
  // Under `compile`, an error in forward or backward must come before anything changes.
  run_queue();
  const Immediately now;
  ++listings;
  std::vector<NewState> made;  // Kept only if all of it can be made.
  bool makes_masters = false;
  for (const optim::ParamGroup& group : groups) {
    check_rate("lr", group.lr);
    check_rate("weight_decay", group.weight_decay);
    for (const Tensor& parameter : group.parameters) {
      Tensor grad = parameter.grad();
      if (!grad.defined()) continue;
      sum_if_partial(parameter);
      const Value& value = *value_of(parameter);
      if (!value.is_writable() || value_of(grad)->layout != value.layout) {
        fail<ValueError>("cannot write to the parameter {}", describe(value.layout));
      }
      ParameterState& state = of(parameter);
      if (std::exchange(state.last_listing, listings) == listings) {
        fail<ValueError>("{} is in the groups twice", describe_parameter(parameter));
      }
      state.follow_parameter();
      if (built_in && state.built_in.size() != built_in->size()) {
        made.push_back({&state, zero_states(parameter, built_in->size())});
      }
      if (is_half(value.layout.dtype) && !state.master.tensor.defined()) {
        made.push_back({&state, {}, MasterCopy::make(parameter)});
        makes_masters = true;
      }
      if (grad.dtype() == DType::float16 && float16_scale != 1) {
        grad = grad.to(DType::float32);
        grad /= float16_scale;
      }
      updates.push_back({&group, &state, std::move(grad)});
    }
  }
  if (makes_masters) check_halves_apart(updates);
  for (const Update& update : updates) {
    MasterCopy& master = update.state->master;
    if (master.tensor.defined()) master.refresh(update.state->parameter);
  }
  for (auto& [state, tensors, master] : made) {
    if (master.defined()) {
      state->master.tensor = std::move(master);
    } else {
      state->built_in = std::move(tensors);
    }
  }
  return updates;
}

}  // namespace shardgrad::detail
