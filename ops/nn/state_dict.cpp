// A module's values by name: saving and loading.
#include <shardgrad/framework/autograd.h>
#include <shardgrad/ops/elementwise.h>
#include <shardgrad/ops/reduction.h>

#include <set>

#include "framework/context/thread_state.h"
#include "framework/graph/leaves.h"
#include "framework/primitives/across_meshes.h"
#include "framework/primitives/prepared_copy.h"
#include "framework/tensor/tensor_impl.h"
#include "ops/nn/members.h"

namespace shardgrad::detail {

void ModuleTensor::check_loadable() const {
  const Value& value = *value_of(tensor);
  if (!value.is_writable() || value.layout.mapping.has(Use::unknown)) {
    fail<ValueError>("the module's {} cannot be written to", in_quotes(names[0]));
  }
}

std::string abridged(std::span<const std::string> items) {
  constexpr size_t kShown = 8;
  const std::string text = join(items.first(std::min(items.size(), kShown)));
  return items.size() > kShown ? format("{} and {} more", text, items.size() - kShown) : text;
}

nn::LoadResult compare_names(std::span<const ModuleTensor> members,
                             const std::set<std::string_view>& names) {
  nn::LoadResult result;
  std::set<std::string_view> known;
  for (const ModuleTensor& member : members) {
    bool found = false;
    for (const std::string& name : member.saved_names) {
      known.insert(name);
      found = found || names.contains(name);
    }
    if (found || !member.is_required) continue;
    result.missing.insert(result.missing.end(), member.saved_names.begin(),
                          member.saved_names.end());
  }
  for (const std::string_view name : names) {
    if (!known.contains(name)) result.unexpected.emplace_back(name);
  }
  return result;
}

}  // namespace shardgrad::detail

namespace shardgrad::nn {
namespace {

using namespace detail;

std::string listed(std::span<const std::string> names) { return escaped(abridged(names)); }

// As values of the target.
bool differ(const Tensor& first, const Tensor& second, const Tensor& target) {
  if (value_of(first) == value_of(second)) return false;
  const auto is_meta = [](const Tensor& x) { return layout_of(x).mapping.mesh->is_meta(); };
  if (is_meta(first) || is_meta(second)) return false;
  const DeviceMapping where = is_meta(target) ? first.mapping() : target.mapping();
  const Tensor a = first.to(where).to(target.dtype());
  const Tensor b = second.to(where).to(target.dtype());
  const Tensor unlike = logical_and(ne(a, b), logical_not(logical_and(isnan(a), isnan(b))));
  return sum_across_meshes({any(unlike)}).item<bool>();
}

// The member's new value; undefined if the state has none.
Tensor saved_value(const ModuleTensor& member, const StateDict& state) {
  const Tensor& target = member.tensor;
  Tensor saved;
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
    if (saved.defined() && differ(saved, source, target)) {
      fail<ValueError>("{} are tied, but their saved values differ", listed(member.saved_names));
    }
    saved = source;
  }
  return saved;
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
  std::set<std::string_view> names;
  for (const auto& [name, value] : state) names.insert(name);
  LoadResult result = compare_names(members, names);
  if (strict && !(result.missing.empty() && result.unexpected.empty())) {
    fail<ValueError>("missing [{}], unexpected [{}]; pass strict = false to load what matches",
                     listed(result.missing), listed(result.unexpected));
  }

  std::set<const Storage*> own;
  for (const ModuleTensor& member : members) own.insert(value_of(member.tensor)->root().get());
  std::vector<std::pair<Tensor, Tensor>> loads;
  for (const ModuleTensor& member : members) {
    Tensor value = saved_value(member, state);
    if (!value.defined()) continue;
    // The module's own memory may be overwritten before it is read.
    if (own.contains(value_of(value)->root().get())) value = value.clone();
    loads.emplace_back(member.tensor, std::move(value));
  }
  std::vector<PreparedCopy> copies;
  copies.reserve(loads.size());
  for (auto& [target, value] : loads) {
    sum_if_partial(target);
    copies.emplace_back(target, std::move(value));
  }
  for (const PreparedCopy& copy : copies) copy.commit();
  return result;
}

}  // namespace shardgrad::nn
