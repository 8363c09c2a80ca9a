// What an optimizer remembers of each parameter.
#pragma once

#include <shardgrad/ops/optim/optimizer.h>

#include <list>
#include <unordered_map>

#include "backends/api/function_ref.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {

struct ParameterState {
  Tensor parameter;
  Layout layout;      // The parameter's, when the tensors below were last placed.
  int64_t steps = 0;  // Counted by the built-in optimizers only.
  Tensors built_in;   // One for each of `OptimizerState::built_in`, or none before the first step.
  std::map<std::string, Tensor, std::less<>> named;  // From `Optimizer::state`.

  /// Moves the state to where the parameter now is.
  void follow_parameter();
};

/// One parameter's part of a step.
struct Update {
  const optim::ParamGroup* group;
  ParameterState* state;
  Tensor grad;
};

/// What a load has read and checked, before the optimizer takes it.
struct LoadedState {
  std::vector<optim::ParamGroup> groups;
  std::unordered_map<const TensorImpl*, ParameterState> parameters;
};

/// Gives the tensor, in this layout, for the saved state of that key. `old` may be undefined.
using MakeState = FunctionRef<Tensor(const std::string& key, const Layout&, const Tensor& old)>;

class OptimizerState {
 public:
  static OptimizerState& of(const optim::Optimizer& optimizer) { return *optimizer.state_; }

  /// The two halves of a load. The first can fail, and changes nothing.
  static LoadedState read(const optim::Optimizer& optimizer, const StateDict& saved,
                          MakeState make);
  static void adopt(optim::Optimizer& optimizer, LoadedState loaded);

  ParameterState& of(const Tensor& parameter);
  void make_built_in(ParameterState& state) const;
  /// The parameters that have a gradient. All that can fail in a step happens here.
  SmallVector<Update, 16> prepare_step(std::span<const optim::ParamGroup> groups);

  /// The names of a built-in optimizer's state; nothing for a user's own.
  std::optional<std::vector<std::string>> built_in;
  std::unordered_map<const TensorImpl*, ParameterState> parameters;
  std::list<Tensor> traced;  // What stands for state while plan_sharding runs.
};

/// ValueError unless it is finite and at least 0.
void check_rate(std::string_view name, double value);

}  // namespace shardgrad::detail
