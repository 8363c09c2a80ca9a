// A module's values by name: saving and loading.
#include <shardgrad/framework/autograd.h>
#include <shardgrad/ops/elementwise.h>
#include <shardgrad/ops/reduction.h>

#include <set>

#include "framework/context/thread_state.h"
#include "framework/tensor/tensor_impl.h"
#include "ops/nn/members.h"

namespace shardgrad::detail {

void ModuleTensor::check_loadable() const {
  const Value& value = *value_of(tensor);
  if (!value.is_writable() || !value.layout.mapping.is_whole_or_split()) {
    fail<ValueError>("the module's {} cannot be written to", in_quotes(names[0]));
  }
}

std::string abridged(std::span<const std::string> items) {
  constexpr size_t kShown = 8;
  const std::string text = join(items.first(std::min(items.size(), kShown)));
  return items.size() > kShown ? format("{} and {} more", text, items.size() - kShown) : text;
}

}  // namespace shardgrad::detail

namespace shardgrad::nn {
namespace {

using namespace detail;

std::string listed(std::span<const std::string> names) { return escaped(abridged(names)); }

LoadResult compare_names(const std::vector<ModuleTensor>& members, const StateDict& state) {
  LoadResult result;
  std::set<std::string_view> known;
  for (const ModuleTensor& member : members) {
    bool found = false;
    for (const std::string& name : member.saved_names) {
      known.insert(name);
      found = found || state.contains(name);
    }
    if (found || !member.is_required) continue;
    result.missing.insert(result.missing.end(), member.saved_names.begin(),
                          member.saved_names.end());
  }
  for (const auto& [name, value] : state) {
    if (!known.contains(name)) result.unexpected.push_back(name);
  }
  return result;
}

bool differ(const Tensor& a, const Tensor& b) {
  if (value_of(a) == value_of(b)) return false;
  return any(logical_and(ne(a, b), logical_not(logical_and(isnan(a), isnan(b))))).item<bool>();
}

// The member's new value, in its dtype and layout; undefined if the state has none.
Tensor staged_value(const ModuleTensor& member, const StateDict& state) {
  const Tensor& target = member.tensor;
  Tensor staged;
  for (const std::string& name : member.saved_names) {
    const auto entry = state.find(name);
    if (entry == state.end()) continue;
    const Tensor& source = entry->second;
    if (!source.defined()) fail<ValueError>("{} is undefined", in_quotes(name));
    if (source.shape() != target.shape()) {
      fail<ValueError>("{} has shape {}, but the module needs {}", in_quotes(name), source.shape(),
                       target.shape());
    }
    member.check_loadable();
    Tensor converted = source.to(target.mapping()).to(target.dtype());
    if (staged.defined() && differ(staged, converted)) {
      fail<ValueError>("{} are tied, but their saved values differ", listed(member.saved_names));
    }
    staged = std::move(converted);
  }
  return staged;
}

}  // namespace

StateDict Module::state_dict() const {
  StateDict state;
  for (const ModuleTensor& member : ModuleAccess::tensors_of(*this)) {
    for (const std::string& name : member.saved_names) state[name] = member.tensor.detach();
  }
  return state;
}

LoadResult Module::load_state_dict(const StateDict& state, bool strict) {
  const OpScope scope("load_state_dict");
  const NoGradGuard no_grad;
  const std::vector<ModuleTensor> members = ModuleAccess::tensors_of(*this);
  LoadResult result = compare_names(members, state);
  if (strict && !(result.missing.empty() && result.unexpected.empty())) {
    fail<ValueError>("missing [{}], unexpected [{}]; pass strict = false to load what matches",
                     listed(result.missing), listed(result.unexpected));
  }

  std::set<const Storage*> own;
  for (const ModuleTensor& member : members) own.insert(value_of(member.tensor)->root().get());
  Tensors staged;
  for (const ModuleTensor& member : members) {
    Tensor value = staged_value(member, state);
    // The module's own memory may be overwritten before it is read.
    if (value.defined() && own.contains(value_of(value)->root().get())) value = value.clone();
    staged.push_back(std::move(value));
  }

  for (size_t i = 0; i < members.size(); ++i) {
    if (staged[i].defined()) members[i].tensor.copy_(staged[i]);
  }
  return result;
}

}  // namespace shardgrad::nn
