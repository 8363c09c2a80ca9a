// What all optimizers share: groups, their rates, and what a user's own optimizer may call.
#include <shardgrad/framework/autograd.h>
#include <shardgrad/ops/elementwise.h>

#include <algorithm>

#include "backends/queue/scheduler.h"
#include "framework/graph/graph.h"
#include "ops/optim/state.h"

namespace shardgrad {
namespace detail {
namespace {

// The group's ratio to the first. `known` is its last, unless the program has set a rate since.
double ratio_of(double rate, double known, double first_rate, double last_rate) {
  if (rate == first_rate * known) return known;
  const double base = first_rate > 0 ? first_rate : last_rate;
  return base > 0 ? std::min(rate / base, std::numeric_limits<double>::max()) : known;
}

}  // namespace
}  // namespace detail

using namespace detail;

std::string to_string(const optim::ParamGroup& group) {
  const auto text = [](double rate) {
    return rate == optim::ParamGroup::kNotSet ? std::string("not set") : format("{}", rate);
  };
  return format("{} parameters at lr {}, weight_decay {}", group.parameters.size(), text(group.lr),
                text(group.weight_decay));
}

namespace optim {

Optimizer::Optimizer(ParamGroup group) : state_(std::make_unique<OptimizerState>()) {
  const OpScope scope("Optimizer");
  if (group.parameters.empty()) fail<ValueError>("got no parameters");
  add_group(std::move(group));
}

Optimizer::Optimizer(const Optimizer& other) { *this = other; }

Optimizer& Optimizer::operator=(const Optimizer& other) {
  if (this == &other) return *this;
  const NoGradGuard no_grad;
  auto copy = std::make_unique<OptimizerState>(*other.state_);
  const auto duplicate = [](Tensor& tensor) {
    if (tensor.defined()) tensor = tensor.clone();
  };
  for (auto& [parameter, state] : copy->parameters) {
    for (Tensor& tensor : state.built_in) duplicate(tensor);
    for (auto& [name, tensor] : state.named) duplicate(tensor);
    duplicate(state.master.tensor);
  }
  run_queue();  // The old state must stay if the new cannot be made.
  groups_ = other.groups_;
  state_ = std::move(copy);
  return *this;
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

void Optimizer::add_group(ParamGroup group) {
  const OpScope scope("add_group");
  const bool is_first = groups_.empty();
  const bool inherits_lr = group.lr == ParamGroup::kNotSet;
  if (inherits_lr) group.lr = is_first ? 0 : lr();
  if (group.weight_decay == ParamGroup::kNotSet) {
    group.weight_decay = is_first ? 0 : groups_[0].weight_decay;
  }
  check_rate("lr", group.lr);
  check_rate("weight_decay", group.weight_decay);
  std::unordered_set<uint64_t> seen;
  std::erase_if(group.parameters, [&](const Tensor& parameter) {
    const std::shared_ptr<Vertex>& vertex = vertex_of(parameter);
    if (vertex->producer) {
      fail<AutogradError>("can step only leaves, but {} is a result of {}",
                          describe(vertex->layout), escaped(vertex->producer->name));
    }
    // The program may have taken it out of that group since.
    const auto earlier = state_->group_of.find(vertex->id);
    if (earlier != state_->group_of.end() &&
        std::ranges::count(groups_[earlier->second].parameters, vertex->id, &Tensor::id) > 0) {
      fail<ValueError>("{} is already in another group", describe_parameter(parameter));
    }
    return !seen.insert(vertex->id).second;
  });

  state_->assignments.add(group.parameters);
  for (const uint64_t id : seen) state_->group_of[id] = groups_.size();
  auto& [ratios, last_rate] = state_->ratios;
  if (is_first) last_rate = group.lr;
  const double unknown = group.lr == 0 && last_rate > 0 ? 0 : 1;
  ratios.push_back(is_first || inherits_lr ? 1 : ratio_of(group.lr, unknown, lr(), last_rate));
  groups_.push_back(std::move(group));
}

void Optimizer::zero_grad() {
  // A user's own step() runs no code of ours that could check.
  if (!state_->built_in) {
    const OpScope scope("zero_grad");
    state_->assignments.check(groups_);
    state_->assignments.check_trainable(groups_);
  }
  for (const ParamGroup& group : groups_) {
    for (const Tensor& parameter : group.parameters) parameter.set_grad({});
  }
}

void Optimizer::set_lr(double lr) {
  const OpScope scope("set_lr");
  check_rate("lr", lr);
  const double first = groups_[0].lr;
  RateRatios next = state_->ratios;
  for (size_t i = 1; i < groups_.size(); ++i) {
    const double rate = groups_[i].lr;
    if (first == 0 && next.last_rate == 0 && rate != 0) {
      fail<ValueError>(
          "group {} has the rate {}, and the first group has only had 0, so there is no ratio to "
          "keep; make the optimizer with its full rate, or set groups()[i].lr",
          i, rate);
    }
    next.of_groups[i] = ratio_of(rate, next.of_groups[i], first, next.last_rate);
    check_rate("a group's lr", lr * next.of_groups[i]);
  }
  if (lr > 0 || first > 0) next.last_rate = lr > 0 ? lr : first;
  for (size_t i = 0; i < groups_.size(); ++i) groups_[i].lr = i == 0 ? lr : lr * next.of_groups[i];
  state_->ratios = std::move(next);
}

Tensor& Optimizer::state(const Tensor& parameter, std::string_view name) {
  if (thread_state.modes.dry_run) return state_->traced.emplace_back(zero_state(parameter));
  state_->traced.clear();
  ParameterState& state = state_->of(parameter);
  state.follow_parameter();
  if (const auto& names = state_->built_in) {
    if (const auto found = std::ranges::find(*names, name); found != names->end()) {
      state_->make_built_in(state);
      return state.built_in[found - names->begin()];
    }
  }
  const auto found = state.named.find(name);
  if (found != state.named.end()) return found->second;
  return state.named.emplace(name, zero_state(parameter)).first->second;
}

void Optimizer::update(const Tensor& parameter, const Tensor& change) {
  const OpScope scope("update");
  const NoGradGuard no_grad;
  if (thread_state.modes.dry_run || !is_half(parameter.dtype())) {
    parameter += change;
    return;
  }
  ParameterState& state = state_->of(parameter);
  state.follow_parameter();
  MasterCopy& master = state.master;
  if (master.tensor.defined()) {
    master.refresh(parameter);
  } else {
    master.tensor = MasterCopy::make(parameter);
  }
  master.tensor += change;
  master.round_into(parameter);
}

void Optimizer::set_kind(std::string kind, std::map<std::string, double> options) {
  state_->kind = std::move(kind);
  state_->has_set_kind = true;
  state_->options = std::move(options);
}

}  // namespace optim
}  // namespace shardgrad
