#include "ops/optim/saved_state.h"

#include <cxxabi.h>
#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/creation.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <set>
#include <typeinfo>

#include "backends/base/on_host.h"
#include "framework/context/thread_state.h"
#include "ops/optim/saved_names.h"

namespace shardgrad {
namespace detail {
namespace {

const char* const kKind = "kind";
const char* const kOption = "option.";
const char* const kLastRate = "last_lr";
// Lets a load notice that state is missing when only the user's step() knows its names.
const char* const kStateCount = "state_count";

std::string group_key(size_t group, const char* key) { return format("group.{}.{}", group, key); }
std::string steps_key(size_t parameter) { return format("steps.{}", parameter); }
std::string master_key(size_t parameter) { return format("master.{}", parameter); }
std::string state_prefix(size_t parameter) { return format("state.{}.", parameter); }

// Hands out a state dict's entries, and notices those that nobody asked for.
class Entries {
 public:
  explicit Entries(const StateDict& saved) : saved_(saved) {}

  const Tensor& take(const std::string& key) {
    const auto entry = saved_.find(key);
    if (entry == saved_.end() || !entry->second.defined()) {
      fail<ValueError>("the optimizer's {} is missing", in_quotes(key));
    }
    taken_.insert(entry->first);
    return entry->second;
  }

  const Tensor& take(const std::string& key, const Shape& shape) {
    const Tensor& tensor = take(key);
    if (tensor.shape() != shape) {
      fail<ValueError>("{} has shape {}, but the optimizer needs {}", in_quotes(key),
                       tensor.shape(), shape);
    }
    return tensor;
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
      if (!taken_.contains(key)) fail_unexpected(key);
    }
  }

  [[noreturn]] static void fail_unexpected(const std::string& key) {
    fail<ValueError>("{} is unexpected: the state is of another optimizer or other parameters",
                     in_quotes(key));
  }

 private:
  const StateDict& saved_;
  std::set<std::string_view> taken_;
};

std::string class_name(const optim::Optimizer& optimizer) {
  // A class that was compiled without RTTI has a null pointer there.
  const std::type_info* volatile const type = &typeid(optimizer);
  if (type == nullptr) return {};
  const std::unique_ptr<char, void (*)(void*)> text(
      abi::__cxa_demangle(type->name(), nullptr, nullptr, nullptr), std::free);
  std::string name = text ? text.get() : type->name();
  for (const std::string_view scope : {"(anonymous namespace)::", "shardgrad::optim::"}) {
    for (size_t at = 0; (at = name.find(scope)) != std::string::npos;) name.erase(at, scope.size());
  }
  return name;
}

std::string kind_of(const optim::Optimizer& optimizer) {
  const OptimizerState& own = OptimizerState::of(optimizer);
  const std::string name = own.has_set_kind ? "" : class_name(optimizer);
  return name.empty() ? own.kind : name;
}

void write_kind(const optim::Optimizer& optimizer, StateDict& saved) {
  saved[kKind] = text_tensor(kind_of(optimizer));
  for (const auto& [name, value] : OptimizerState::of(optimizer).options) {
    saved[kOption + name] = number_tensor(value);
  }
}

void read_kind(Entries& entries, const optim::Optimizer& optimizer) {
  const OptimizerState& own = OptimizerState::of(optimizer);
  const std::string kind = text_of(kKind, entries.take(kKind));
  if (kind != own.kind && kind != kind_of(optimizer)) {
    const bool goes_by_class = kind_of(optimizer) != own.kind;
    fail<ValueError>("the state is of the kind {}, but the optimizer is {}{}", in_quotes(kind),
                     in_quotes(kind_of(optimizer)),
                     goes_by_class ? "; a renamed class can give set_kind its old name" : "");
  }
  for (const auto& [name, value] : own.options) {
    const auto saved = entries.take(kOption + name, {}).item<double>();
    if (saved != value && !(std::isnan(saved) && std::isnan(value))) {
      fail<ValueError>("the state was saved with {} = {}, but the optimizer has {}", escaped(name),
                       saved, value);
    }
  }
}

void read_sizes(Entries& entries, const optim::Optimizer& optimizer) {
  for (size_t i = 0; i < optimizer.groups().size(); ++i) {
    const int64_t own = std::ssize(optimizer.groups()[i].parameters);
    if (const int64_t size = entries.take_count(group_key(i, "size")); size != own) {
      fail<ValueError>("group {} has {} parameters, but the state is of {}", i, own, size);
    }
  }
}

// Adds the number of tensors that it takes to `count`.
ParameterState read_parameter(Entries& entries, size_t number, const ParameterState& old,
                              const OptimizerState& own, MakeState make, int64_t& count) {
  const Tensor none;
  const Layout& layout = layout_of(old.parameter);
  const auto read = [&](const std::string& key, const Shape& shape, std::optional<DType> dtype,
                        const Tensor& replaced) {
    const DType saved = entries.take(key, shape).dtype();
    ++count;
    return make(key, {dtype.value_or(saved), shape, state_mapping(shape, layout)}, replaced);
  };
  const std::string prefix = state_prefix(number);
  ParameterState state{old.parameter, layout};
  if (own.built_in) {
    state.steps = entries.take_count(steps_key(number));
    for (const std::string& name : *own.built_in) {
      if (state.steps == 0 && !entries.has(prefix + own.built_in->front())) break;
      const Tensor& replaced = old.built_in.empty() ? none : old.built_in[state.built_in.size()];
      state.built_in.push_back(
          read(prefix + name, layout.shape, state_type(layout.dtype), replaced));
    }
  }
  for (const auto& [name, rank] : entries.under(prefix)) {
    const Tensor& replaced = old.named.contains(name) ? old.named.at(name) : none;
    state.named[name] = read(prefix + name, rank == 0 ? Shape() : layout.shape, {}, replaced);
  }
  if (const std::string key = master_key(number); entries.has(key)) {
    if (is_half(layout.dtype)) {
      state.master.tensor = read(key, layout.shape, DType::float32, old.master.tensor);
    } else {
      entries.take(key, layout.shape);
      ++count;
    }
  }
  return state;
}

// With no kind to go by, only the names of its state can show that it is another optimizer's.
void check_old_names(const optim::Optimizer& optimizer, const StateDict& saved) {
  OptimizerState& own = OptimizerState::of(optimizer);
  if (!own.built_in) return;
  const Entries entries(saved);
  for (size_t number = 0; const Tensor& parameter : parameters_of(optimizer)) {
    const std::string prefix = state_prefix(number++);
    for (const auto& [name, rank] : entries.under(prefix)) {
      if (std::ranges::count(*own.built_in, name) == 0 && !own.of(parameter).named.contains(name)) {
        Entries::fail_unexpected(prefix + name);
      }
    }
  }
}

}  // namespace

Tensor unpooled_tensor(DType dtype, const Shape& shape) {
  const int64_t count = numel(shape);
  const auto memory = on_host(count, [&] {
    return std::make_shared<std::vector<std::byte>>(std::max<int64_t>(count, 1) *
                                                    element_size(dtype));
  });
  return TensorImpl::make(value_over(host_array(memory->data(), dtype, shape), memory));
}

Tensor text_tensor(std::string_view text) {
  Tensor tensor = unpooled_tensor(DType::uint8, {std::ssize(text)});
  std::ranges::copy(text, value_of(tensor)->shards[0].as<char>());
  return tensor;
}

std::string text_of(const std::string& key, const Tensor& tensor) {
  if (tensor.dtype() != DType::uint8 || tensor.dim() != 1) {
    fail<ValueError>("{} must be text, as a row of uint8, not {}", in_quotes(key), tensor.spec());
  }
  const auto bytes = tensor.to_vector<uint8_t>();
  return {bytes.begin(), bytes.end()};
}

Tensors parameters_of(const optim::Optimizer& optimizer) {
  Tensors all;
  for (const optim::ParamGroup& group : optimizer.groups()) {
    all.insert(all.end(), group.parameters.begin(), group.parameters.end());
  }
  return all;
}

void check_same_kind(const optim::Optimizer& optimizer, const StateDict& saved) {
  Entries entries(saved);
  read_kind(entries, optimizer);
}

void migrate_state(const optim::Optimizer& optimizer, StateDict& saved) {
  if (saved.contains(kKind) || saved.contains(kLastRate)) return;
  check_old_names(optimizer, saved);
  const OptimizerState& own = OptimizerState::of(optimizer);
  write_kind(optimizer, saved);
  // `set_lr` goes by the saved rates instead, unless they are 0.
  saved[kLastRate] = number_tensor(own.ratios.last_rate);
  for (size_t i = 0; i < own.ratios.of_groups.size(); ++i) {
    saved[group_key(i, "lr_ratio")] = number_tensor(own.ratios.of_groups[i]);
  }
}

LoadedState read_state(const optim::Optimizer& optimizer, const StateDict& saved,
                       std::span<const size_t> numbers, MakeState make) {
  Entries entries(saved);
  OptimizerState& own = OptimizerState::of(optimizer);
  read_kind(entries, optimizer);
  read_sizes(entries, optimizer);
  LoadedState loaded;
  loaded.ratios.last_rate = entries.take_number(kLastRate);
  size_t place = 0;
  int64_t count = 0;
  for (size_t i = 0; i < optimizer.groups().size(); ++i) {
    const Tensors& parameters = optimizer.groups()[i].parameters;
    loaded.rates.push_back({entries.take_number(group_key(i, "lr")),
                            entries.take_number(group_key(i, "weight_decay"))});
    loaded.ratios.of_groups.push_back(entries.take_number(group_key(i, "lr_ratio")));
    const size_t first = place;
    for (const Tensor& parameter : parameters) {
      const size_t number = numbers.empty() ? place : numbers[place];
      ++place;
      if (number < first || number >= first + parameters.size()) {
        fail<ValueError>("{} is in group {}, but was saved in another",
                         describe_parameter(parameter), i);
      }
      ParameterState state = read_parameter(entries, number, own.of(parameter), own, make, count);
      if (!loaded.parameters.emplace(TensorImpl::of(parameter).get(), std::move(state)).second) {
        fail<ValueError>("{} is in the groups twice", describe_parameter(parameter));
      }
    }
  }
  const int64_t expected = entries.take_count(kStateCount);
  entries.check_all_taken();
  if (expected != count) {
    fail<ValueError>("state is missing: {} tensors were saved, but {} are here", expected, count);
  }
  return loaded;
}

void adopt_state(optim::Optimizer& optimizer, LoadedState loaded) {
  OptimizerState& own = OptimizerState::of(optimizer);
  own.parameters = std::move(loaded.parameters);
  own.ratios = std::move(loaded.ratios);
  for (size_t i = 0; i < loaded.rates.size(); ++i) {
    optimizer.groups()[i].lr = loaded.rates[i].lr;
    optimizer.groups()[i].weight_decay = loaded.rates[i].weight_decay;
  }
}

}  // namespace detail

using namespace detail;

namespace optim {

StateDict Optimizer::state_dict() const {
  const OpScope scope("state_dict");
  StateDict saved;
  write_kind(*this, saved);
  add_names(parameters_of(*this), saved);
  saved[kLastRate] = number_tensor(state_->ratios.last_rate);
  size_t number = 0;
  int64_t count = 0;
  const auto save = [&](const std::string& key, const Tensor& state) {
    if (!state.defined()) return;
    saved[key] = state.detach();
    ++count;
  };
  for (size_t i = 0; i < groups_.size(); ++i) {
    saved[group_key(i, "lr")] = number_tensor(groups_[i].lr);
    saved[group_key(i, "lr_ratio")] = number_tensor(state_->ratios.of_groups[i]);
    saved[group_key(i, "weight_decay")] = number_tensor(groups_[i].weight_decay);
    saved[group_key(i, "size")] = number_tensor<int64_t>(std::ssize(groups_[i].parameters));
    for (const Tensor& parameter : groups_[i].parameters) {
      const auto found = state_->parameters.find(TensorImpl::of(parameter).get());
      const ParameterState none;
      const ParameterState& state = found == state_->parameters.end() ? none : found->second;
      const std::string prefix = state_prefix(number);
      if (const auto& names = state_->built_in) {
        saved[steps_key(number)] = number_tensor(state.steps);
        for (size_t j = 0; j < state.built_in.size(); ++j) {
          save(prefix + (*names)[j], state.built_in[j]);
        }
      }
      for (const auto& [name, value] : state.named) save(prefix + name, value);
      if (is_half(parameter.dtype())) save(master_key(number), state.master.latest(parameter));
      ++number;
    }
  }
  saved[kStateCount] = number_tensor(count);
  return saved;
}

void Optimizer::load_state_dict(const StateDict& saved) {
  const OpScope scope("load_state_dict");
  const Immediately now;  // The old state must stay if the new cannot be made.
  const NoGradGuard no_grad;
  StateDict current = saved;
  migrate_state(*this, current);
  // These come first, since they explain why the names do not match.
  Entries entries(current);
  read_kind(entries, *this);
  read_sizes(entries, *this);
  const std::vector<size_t> numbers = match_names(parameters_of(*this), current);
  erase_names(current);
  const auto copy_in = [&](const std::string& key, const Layout& layout, const Tensor& /*old*/) {
    const Tensor& source = current.at(key);
    const Tensor placed = source.to(Plain::wrap(layout.mapping)).to(layout.dtype);
    return value_of(placed) == value_of(source) ? placed.clone() : placed;
  };
  adopt_state(*this, read_state(*this, current, numbers, copy_in));
}

}  // namespace optim
}  // namespace shardgrad
