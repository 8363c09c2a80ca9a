#include "ops/optim/assignments.h"

#include "framework/graph/graph.h"
#include "ops/optim/state.h"

namespace shardgrad::detail {
namespace {

constexpr uint64_t kAbsent = UINT64_MAX;

uint64_t id_of(const Member& member) {
  return member.tensor.defined() ? vertex_of(member.tensor)->id : kAbsent;
}

bool is_left_untrained(const Member& member) {
  const Tensor& tensor = member.tensor;
  if (!tensor.defined() || !is_floating_point(tensor.dtype()) || member.is_frozen()) return false;
  return !tensor.requires_grad() || !Trained::find(tensor);
}

}  // namespace

void AssignmentWatch::add(const Tensors& parameters) {
  bool may_be_assigned = false;
  for (const Tensor& parameter : parameters) {
    const Vertex& vertex = *vertex_of(parameter);
    if (!parameters_.emplace(vertex.id, Trained::of(parameter)).second) continue;
    may_be_assigned |= !vertex.requires_grad && !vertex.is_frozen && !vertex.is_in_module;
    watch_modules_of(parameter);
  }
  if (may_be_assigned) register_assigned();
}

void AssignmentWatch::watch_modules_of(const Tensor& parameter) {
  const Vertex& vertex = *vertex_of(parameter);
  std::unique_lock lock(TensorImpl::of(parameter)->mutex);
  const std::vector<std::weak_ptr<ModuleMembers>> holders = vertex.modules;
  lock.unlock();
  bool is_held = false;
  for (const std::weak_ptr<ModuleMembers>& holder : holders) {
    const std::shared_ptr<ModuleMembers> module = holder.lock();
    if (!module) continue;
    const auto [place, is_new] = places_.try_emplace(holder, watched_.size());
    if (is_new) {
      Watched& watched = watched_.emplace_back(Watched{holder});
      for (const Member& member : module->list) watched.held.push_back(id_of(member));
      watched.at_first = {watched.held.begin(), watched.held.end()};
    }
    is_held = is_held || watched_[place->second].at_first.contains(vertex.id);
  }
  if (is_held) return;

  // It may have been listed, then replaced, and only then given to the optimizer.
  const std::string name = "." + parameter.name().value_or("");
  for (const std::weak_ptr<ModuleMembers>& holder : holders) {
    const std::shared_ptr<ModuleMembers> module = holder.lock();
    if (!module) continue;
    std::vector<uint64_t>& held = watched_[places_.at(holder)].held;
    for (size_t i = 0; i < held.size(); ++i) {
      if (name.ends_with("." + module->list[i].name)) held[i] = vertex.id;
    }
  }
}

// A tensor that goes straight from an assignment to the optimizer does not yet require a gradient.
void AssignmentWatch::register_assigned() {
  for (const Watched& watched : watched_) {
    const std::shared_ptr<ModuleMembers> module = watched.module.lock();
    if (!module) continue;
    for (Member& member : module->list) {
      if (member.role == Role::parameter && parameters_.contains(id_of(member))) {
        module->register_parameter(member);
      }
    }
  }
}

std::optional<std::string> AssignmentWatch::find_untrained() {
  for (Watched& watched : watched_) {
    const std::shared_ptr<ModuleMembers> module = watched.module.lock();
    std::vector<uint64_t>& held = watched.held;
    for (size_t i = 0; module && i < held.size(); ++i) {
      const Member& member = module->list[i];
      if (member.role != Role::parameter || id_of(member) == held[i]) continue;
      const bool is_ours = held[i] == kAbsent || parameters_.contains(held[i]);
      if (is_ours && is_left_untrained(member)) {
        return member.registered ? member.registered->name.value_or(member.name) : member.name;
      }
      if (parameters_.contains(id_of(member))) held[i] = id_of(member);
    }
  }
  return {};
}

void AssignmentWatch::check(std::span<const optim::ParamGroup> groups) {
  if (!find_untrained()) return;
  // The program may have put it in a group by hand.
  for (const optim::ParamGroup& group : groups) add(group.parameters);
  if (const std::optional<std::string> name = find_untrained()) {
    fail<ValueError>(
        "{} was assigned another tensor than the optimizer has, and nothing trains it; "
        "assign before listing the parameters, copy the values in with detach().copy_(), give the "
        "tensor to add_group, or freeze it",
        in_quotes(*name));
  }
}

void AssignmentWatch::check_trainable(std::span<const optim::ParamGroup> groups) {
  for (const optim::ParamGroup& group : groups) {
    for (const Tensor& parameter : group.parameters) {
      if (parameter.requires_grad() || !is_floating_point(parameter.dtype())) continue;
      const Vertex& vertex = *vertex_of(parameter);
      if (parameter.grad().defined()) given_gradients_.insert(vertex.id);
      if (vertex.is_frozen || given_gradients_.contains(vertex.id)) continue;
      fail<ValueError>(
          "the parameter {} requires no gradient, so it would never be trained; call "
          "set_requires_grad() on it, or take it from the module's parameters(), or freeze it with "
          "set_requires_grad(false)",
          describe_parameter(parameter));
    }
  }
}

}  // namespace shardgrad::detail
