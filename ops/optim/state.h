// What an optimizer remembers of each parameter.
#pragma once

#include <shardgrad/ops/optim/optimizer.h>

#include <list>
#include <unordered_map>

#include "backends/api/dtypes.h"
#include "ops/optim/assignments.h"
#include "ops/optim/master_copy.h"

namespace shardgrad::detail {

constexpr DType state_type(DType parameter) {
  return is_half(parameter) ? DType::float32 : parameter;
}

/// Zeros that are laid out as the parameter is.
Tensor zero_state(const Tensor& parameter);

/// Where state of this shape goes. A 0-d one beside a parameter with dimensions is replicated.
Mapping state_mapping(const Shape& state, const Layout& parameter);

struct ParameterState {
  Tensor parameter;
  Layout layout;      // The parameter's, when the tensors below were last placed.
  int64_t steps = 0;  // Counted by the built-in optimizers only.
  Tensors built_in;   // One for each of `OptimizerState::built_in`, or none before the first step.
  std::map<std::string, Tensor, std::less<>> named;  // From `Optimizer::state`.
  MasterCopy master;
  uint64_t last_listing = 0;  // See `OptimizerState::listings`.

  /// Moves the state to where the parameter now is.
  void follow_parameter();
  /// What a step changes: the master copy if there is one, and else the parameter.
  [[nodiscard]] const Tensor& weights() const {
    return master.tensor.defined() ? master.tensor : parameter;
  }
  /// Writes the next values of `weights()` and of `built_in`.
  void finish_step(const Tensor& next_weights, const Tensors& next_state);
};

using ParameterStates = std::unordered_map<const TensorImpl*, ParameterState>;

/// One parameter's part of a step.
struct Update {
  const optim::ParamGroup* group;
  ParameterState* state;
  Tensor grad;
};

/// What `set_lr` keeps. The groups' own rates cannot tell it while they are 0.
struct RateRatios {
  std::vector<double> of_groups;  // To the first group's rate.
  double last_rate = 0;           // The latest rate of the first group that was not 0.
};

class OptimizerState {
 public:
  static OptimizerState& of(const optim::Optimizer& optimizer) { return *optimizer.state_; }

  ParameterState& of(const Tensor& parameter);
  void make_built_in(ParameterState& state) const;
  /// The parameters that have a gradient. All that can fail in a step happens here.
  SmallVector<Update, 16> prepare_step(std::span<const optim::ParamGroup> groups);

  std::string kind = "custom";
  bool has_set_kind = false;  // If not, a derived class is saved under its own name.
  std::map<std::string, double> options;
  /// The names of a built-in optimizer's state; nothing for a user's own.
  std::optional<std::vector<std::string>> built_in;
  ParameterStates parameters;
  std::list<Tensor> traced;  // What stands for state while plan_sharding runs.

  RateRatios ratios;
  std::unordered_map<uint64_t, size_t> group_of;  // By id: where `add_group` put each parameter.
  AssignmentWatch assignments;
  uint64_t listings = 0;  // Counts the walks over the groups, to find a parameter met twice in one.
  /// A step divides float16 gradients by this, in float32. The loss scaler sets it.
  double float16_scale = 1;
};

/// ValueError unless it is finite and at least 0.
void check_rate(std::string_view name, double value);

/// Its name in quotes, or else its layout.
std::string describe_parameter(const Tensor& parameter);

}  // namespace shardgrad::detail
