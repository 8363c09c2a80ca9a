// What all optimizers share: groups, state, and saving and loading them.
#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/creation.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "framework/autograd/graph.h"
#include "ops/optim/state.h"

namespace shardgrad {
namespace detail {
namespace {

// Lets a load notice that state is missing when only the user's step() knows its names.
const char* const kStateCount = "state_count";

std::string state_prefix(size_t parameter) { return format("state.{}.", parameter); }

// Hands out a state dict's entries, and notices those that nobody asked for.
class Entries {
 public:
  explicit Entries(const StateDict& saved) : saved_(saved) {}

  const Tensor& take(const std::string& key, const Shape& shape) {
    const auto entry = saved_.find(key);
    if (entry == saved_.end() || !entry->second.defined()) {
      fail<ValueError>("the optimizer's {} is missing", in_quotes(key));
    }
    if (entry->second.shape() != shape) {
      fail<ValueError>("{} has shape {}, but the optimizer needs {}", in_quotes(key),
                       entry->second.shape(), shape);
    }
    taken_.insert(entry->first);
    return entry->second;
  }

  double take_number(const std::string& key) {
    const auto number = take(key, {}).item<double>();
    check_rate(key, number);
    return number;
  }

  int64_t take_count(const std::string& key) {
    const double number = take_number(key);
    if (number != std::floor(number) || number > 0x1p53) {
      fail<ValueError>("{} must be a count, not {}", key, number);
    }
    return static_cast<int64_t>(number);
  }

  [[nodiscard]] bool has(const std::string& key) const { return saved_.contains(key); }

  /// The ends of the keys that start so, and their shapes' ranks.
  [[nodiscard]] std::vector<std::pair<std::string, int64_t>> under(
      const std::string& prefix) const {
    std::vector<std::pair<std::string, int64_t>> found;
    for (auto entry = saved_.lower_bound(prefix);
         entry != saved_.end() && entry->first.starts_with(prefix); ++entry) {
      if (taken_.contains(entry->first) || !entry->second.defined()) continue;
      found.emplace_back(entry->first.substr(prefix.size()), entry->second.dim());
    }
    return found;
  }

  void check_all_taken() const {
    for (const auto& [key, value] : saved_) {
      if (taken_.contains(key)) continue;
      fail<ValueError>("{} is unexpected: the state is of another optimizer or other parameters",
                       in_quotes(key));
    }
  }

 private:
  const StateDict& saved_;
  std::set<std::string_view> taken_;
};

// A 0-d state beside a parameter that has dimensions is replicated.
DeviceMapping mapping_beside(const Tensor& state, const Layout& parameter) {
  return Plain::wrap(state.dim() == 0 ? Mapping{parameter.mapping.mesh} : parameter.mapping);
}

Layout layout_beside(const Tensor& saved, const Layout& parameter, DType dtype) {
  return {dtype, saved.shape(), Plain::of(mapping_beside(saved, parameter))};
}

Tensors zeros_beside(const Tensor& parameter, size_t count) {
  Tensors made(count);
  for (Tensor& tensor : made) tensor = zeros_like(parameter);
  return made;
}

ParameterState read_state(Entries& entries, size_t index, const ParameterState& old,
                          const std::optional<std::vector<std::string>>& built_in, MakeState make) {
  const Tensor none;
  const Layout& layout = layout_of(old.parameter);
  const std::string prefix = state_prefix(index);
  ParameterState state{old.parameter, layout};
  if (built_in) {
    state.steps = entries.take_count(format("steps.{}", index));
    for (const std::string& name : *built_in) {
      if (state.steps == 0 && !entries.has(prefix + built_in->front())) break;
      const Tensor& saved = entries.take(prefix + name, layout.shape);
      const Tensor& replaced = old.built_in.empty() ? none : old.built_in[state.built_in.size()];
      state.built_in.push_back(
          make(prefix + name, layout_beside(saved, layout, layout.dtype), replaced));
    }
  }
  for (const auto& [name, rank] : entries.under(prefix)) {
    if (built_in && !old.named.contains(name)) continue;
    const Tensor& saved = entries.take(prefix + name, rank == 0 ? Shape() : layout.shape);
    const Tensor& replaced = old.named.contains(name) ? old.named.at(name) : none;
    state.named[name] = make(prefix + name, layout_beside(saved, layout, saved.dtype()), replaced);
  }
  return state;
}

}  // namespace

void check_rate(std::string_view name, double value) {
  if (!std::isfinite(value) || value < 0) {
    fail<ValueError>("{} must be finite and at least 0, not {}", name, value);
  }
}

void ParameterState::follow_parameter() {
  const Layout& now = layout_of(parameter);
  if (now == layout) return;
  const NoGradGuard no_grad;
  const auto follow = [&](Tensor& state) {
    if (!state.defined()) return;
    const DType dtype = state.dtype() == layout.dtype ? now.dtype : state.dtype();
    state = state.to(mapping_beside(state, now)).to(dtype);
  };
  // Into copies, so that a failure leaves the state where `layout` says it is.
  ParameterState moved = *this;
  for (Tensor& state : moved.built_in) follow(state);
  for (auto& [name, state] : moved.named) follow(state);
  std::ranges::copy(moved.built_in, built_in.begin());
  for (auto& [name, state] : named) state = moved.named.find(name)->second;
  layout = now;
}

LoadedState OptimizerState::read(const optim::Optimizer& optimizer, const StateDict& saved,
                                 MakeState make) {
  Entries entries(saved);
  OptimizerState& own = of(optimizer);
  LoadedState loaded{optimizer.groups_};
  auto& [groups, states] = loaded;
  size_t index = 0;
  size_t count = 0;
  for (size_t i = 0; i < groups.size(); ++i) {
    groups[i].lr = entries.take_number(format("group.{}.lr", i));
    groups[i].weight_decay = entries.take_number(format("group.{}.weight_decay", i));
    const int64_t size = entries.take_count(format("group.{}.size", i));
    if (size != std::ssize(groups[i].parameters)) {
      fail<ValueError>("group {} has {} parameters, but the state is of {}", i,
                       groups[i].parameters.size(), size);
    }
    for (const Tensor& parameter : groups[i].parameters) {
      ParameterState state = read_state(entries, index++, own.of(parameter), own.built_in, make);
      count += state.built_in.size() + state.named.size();
      states[TensorImpl::of(parameter).get()] = std::move(state);
    }
  }
  const int64_t expected = entries.take_count(kStateCount);
  entries.check_all_taken();
  if (static_cast<size_t>(expected) != count) {
    fail<ValueError>("state is missing: {} tensors were saved, but {} are here", expected, count);
  }
  return loaded;
}

void OptimizerState::adopt(optim::Optimizer& optimizer, LoadedState loaded) {
  of(optimizer).parameters = std::move(loaded.parameters);
  for (size_t i = 0; i < loaded.groups.size(); ++i) {
    optimizer.groups_[i].lr = loaded.groups[i].lr;
    optimizer.groups_[i].weight_decay = loaded.groups[i].weight_decay;
  }
}

ParameterState& OptimizerState::of(const Tensor& parameter) {
  const auto [entry, is_new] = parameters.try_emplace(TensorImpl::of(parameter).get());
  if (is_new) entry->second = {parameter, layout_of(parameter)};
  return entry->second;
}

void OptimizerState::make_built_in(ParameterState& state) const {
  if (!built_in || state.built_in.size() == built_in->size()) return;
  state.built_in = zeros_beside(state.parameter, built_in->size());
}

SmallVector<Update, 16> OptimizerState::prepare_step(std::span<const optim::ParamGroup> groups) {
  SmallVector<Update, 16> updates;
  if (thread_state.tracer != nullptr) return updates;
  std::vector<std::pair<ParameterState*, Tensors>> made;  // Kept only if all of it can be made.
  for (const optim::ParamGroup& group : groups) {
    check_rate("lr", group.lr);
    check_rate("weight_decay", group.weight_decay);
    for (const Tensor& parameter : group.parameters) {
      Tensor grad = parameter.grad();
      if (!grad.defined()) continue;
      const Value& value = *value_of(parameter);
      if (!value.is_writable() || value_of(grad)->layout != value.layout) {
        fail<ValueError>("cannot write to the parameter {}", describe(value.layout));
      }
      ParameterState& state = of(parameter);
      state.follow_parameter();
      if (built_in && state.built_in.size() != built_in->size()) {
        made.emplace_back(&state, zeros_beside(parameter, built_in->size()));
      }
      updates.push_back({&group, &state, std::move(grad)});
    }
  }
  for (auto& [state, tensors] : made) state->built_in = std::move(tensors);
  return updates;
}

}  // namespace detail

using namespace detail;

std::string to_string(const optim::ParamGroup& group) {
  return format("{} parameters at lr {}, weight_decay {}", group.parameters.size(), group.lr,
                group.weight_decay);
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
  for (auto& [parameter, state] : copy->parameters) {
    for (Tensor& tensor : state.built_in) tensor = tensor.clone();
    for (auto& [name, tensor] : state.named) {
      if (tensor.defined()) tensor = tensor.clone();
    }
  }
  groups_ = other.groups_;
  state_ = std::move(copy);
  return *this;
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

void Optimizer::add_group(ParamGroup group) {
  const OpScope scope("add_group");
  check_rate("lr", group.lr);
  check_rate("weight_decay", group.weight_decay);
  std::set<uint64_t> taken;
  for (const ParamGroup& other : groups_) {
    for (const Tensor& parameter : other.parameters) taken.insert(parameter.id());
  }
  std::set<uint64_t> seen;
  std::erase_if(group.parameters, [&](const Tensor& parameter) {
    const std::shared_ptr<Vertex>& vertex = vertex_of(parameter);
    if (vertex->producer) {
      fail<AutogradError>("can step only leaves, but {} is a result of {}",
                          describe(vertex->layout), escaped(vertex->producer->name));
    }
    if (taken.contains(vertex->id)) {
      fail<ValueError>("{} is already in another group",
                       vertex->name ? in_quotes(*vertex->name) : describe(vertex->layout));
    }
    return !seen.insert(vertex->id).second;
  });
  groups_.push_back(std::move(group));
}

void Optimizer::zero_grad() {
  for (const ParamGroup& group : groups_) {
    for (const Tensor& parameter : group.parameters) parameter.set_grad({});
  }
}

void Optimizer::set_lr(double lr) {
  check_rate("set_lr: lr", lr);
  for (ParamGroup& group : groups_) group.lr = lr;
}

Tensor& Optimizer::state(const Tensor& parameter, std::string_view name) {
  if (thread_state.tracer != nullptr) return state_->traced.emplace_back(zeros_like(parameter));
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
  return state.named.emplace(name, zeros_like(parameter)).first->second;
}

StateDict Optimizer::state_dict() const {
  const OpScope scope("state_dict");
  StateDict saved;
  size_t index = 0;
  int64_t count = 0;
  const auto save = [&](const std::string& name, const Tensor& state) {
    if (!state.defined()) return;
    saved[state_prefix(index) + name] = state.detach();
    ++count;
  };
  for (size_t i = 0; i < groups_.size(); ++i) {
    saved[format("group.{}.lr", i)] = tensor({groups_[i].lr}, {});
    saved[format("group.{}.weight_decay", i)] = tensor({groups_[i].weight_decay}, {});
    saved[format("group.{}.size", i)] = full({}, groups_[i].parameters.size());
    for (const Tensor& parameter : groups_[i].parameters) {
      const auto found = state_->parameters.find(TensorImpl::of(parameter).get());
      const ParameterState none;
      const ParameterState& state = found == state_->parameters.end() ? none : found->second;
      if (const auto& names = state_->built_in) {
        saved[format("steps.{}", index)] = full({}, state.steps);
        for (size_t j = 0; j < state.built_in.size(); ++j) save((*names)[j], state.built_in[j]);
      }
      for (const auto& [name, value] : state.named) save(name, value);
      ++index;
    }
  }
  saved[kStateCount] = full({}, count);
  return saved;
}

void Optimizer::load_state_dict(const StateDict& saved) {
  const OpScope scope("load_state_dict");
  const NoGradGuard no_grad;
  const auto copy_in = [&](const std::string& key, const Layout& layout, const Tensor& /*old*/) {
    const Tensor& source = saved.at(key);
    const Tensor placed = source.to(Plain::wrap(layout.mapping)).to(layout.dtype);
    return value_of(placed) == value_of(source) ? placed.clone() : placed;
  };
  OptimizerState::adopt(*this, OptimizerState::read(*this, saved, copy_in));
}

}  // namespace optim
}  // namespace shardgrad
