// A module's parts and their names.
#include <shardgrad/ops/nn/containers.h>

#include <unordered_map>

#include "framework/graph/graph.h"
#include "framework/graph/leaves.h"
#include "ops/nn/members.h"

namespace shardgrad {
namespace detail {

bool Member::is_frozen() const {
  if (tensor.requires_grad()) return false;
  return vertex_of(tensor)->is_frozen || (registered && registered->is_frozen);
}

void ModuleMembers::register_parameter(Member& member) {
  const std::shared_ptr<Vertex>& vertex = vertex_of(member.tensor);
  if (vertex == member.registered) return;
  if (member.is_frozen()) member.tensor.set_requires_grad(false);
  if (!vertex->is_in_module) mark_as_parameter(member.tensor);
  member.registered = vertex;

  const std::lock_guard lock(TensorImpl::of(member.tensor)->mutex);
  auto& modules = vertex->modules;
  if (modules.size() == modules.capacity()) {
    std::erase_if(modules, [](const auto& module) { return module.expired(); });
  }
  if (modules.empty() || modules.back().lock().get() != this) modules.push_back(weak_from_this());
}

struct ModuleAccess::Listing {
  std::vector<ModuleTensor> tensors;
  std::unordered_map<const TensorImpl*, size_t> places;
};

void ModuleAccess::list(const nn::Module& module, const std::string& prefix, Listing& listing) {
  if (!module.members_) return;
  for (Member& member : module.members_->list) {
    Tensor& tensor = member.tensor;
    if (!tensor.defined()) continue;
    const auto [place, is_new] =
        listing.places.try_emplace(TensorImpl::of(tensor).get(), listing.tensors.size());
    if (is_new) listing.tensors.push_back({tensor});
    ModuleTensor& found = listing.tensors[place->second];
    found.names.push_back(prefix + member.name);
    if (member.role != Role::unsaved_buffer) found.saved_names.push_back(found.names.back());
    found.is_parameter |= member.role == Role::parameter;
    found.is_required |= member.role == Role::parameter || member.role == Role::buffer;

    // The member may have been assigned another tensor since it was added.
    if (member.role == Role::parameter) module.members_->register_parameter(member);
    if (const std::string path = module.path_ + member.name; is_new && tensor.name() != path) {
      tensor.set_name(path);
    }
  }
  for (const auto& [name, child] : module.children_) list(*child, prefix + name + ".", listing);
}

std::vector<ModuleTensor> ModuleAccess::tensors_of(const nn::Module& module) {
  Listing listing;
  list(module, "", listing);
  return std::move(listing.tensors);
}

Tensor& ModuleAccess::add(nn::Module& module, std::string name, Tensor tensor, Role role) {
  Member member{std::move(name), std::move(tensor), role};
  ModuleMembers& members = module.members();
  if (member.tensor.defined() && role == Role::parameter) members.register_parameter(member);
  module.claim_name(member.name);
  if (member.tensor.defined() && !member.tensor.name()) {
    member.tensor.set_name(module.path_ + member.name);
  }
  return members.list.emplace_back(std::move(member)).tensor;
}

void check_module_index(size_t index, size_t size) {
  if (index >= size) fail<IndexError>("ModuleList: index {} is out of range for {}", index, size);
}

}  // namespace detail

using namespace detail;

std::string to_string(const nn::LoadResult& result) {
  return format("missing [{}], unexpected [{}]", escaped(join(result.missing)),
                escaped(join(result.unexpected)));
}

namespace nn {

Module::Module() = default;
Module::Module(Module&&) noexcept = default;
Module::~Module() = default;

ModuleMembers& Module::members() {
  if (!members_) members_ = std::make_shared<ModuleMembers>();
  return *members_;
}

void Module::claim_name(const std::string& name) {
  if (name.empty() || name.find('.') != std::string::npos) {
    fail<ValueError>("a part of a module needs a name without dots, not {}", in_quotes(name));
  }
  if (!members().names.insert(name).second) {
    fail<ValueError>("the module already has a part named {}", in_quotes(name));
  }
}

void Module::set_path(std::string path) {
  for (Member& member : members().list) {
    // A tied tensor that goes by its other name keeps it.
    if (member.tensor.defined() && member.tensor.name() == path_ + member.name) {
      member.tensor.set_name(path + member.name);
    }
  }
  for (const auto& [name, child] : children_) child->set_path(path + name + ".");
  path_ = std::move(path);
}

Module& Module::adopt(std::string name, std::unique_ptr<Module> module) {
  claim_name(name);
  module->set_path(path_ + name + ".");
  children_.push_back({std::move(name), std::move(module)});
  return *children_.back().module;
}

Tensor& Module::add_parameter(std::string name, Tensor tensor) {
  const OpScope scope("add_parameter");
  return ModuleAccess::add(*this, std::move(name), std::move(tensor), Role::parameter);
}

Tensor& Module::add_buffer(std::string name, Tensor tensor, bool persistent) {
  const OpScope scope("add_buffer");
  return ModuleAccess::add(*this, std::move(name), std::move(tensor),
                           persistent ? Role::buffer : Role::unsaved_buffer);
}

Tensors Module::parameters() const {
  Tensors found;
  for (ModuleTensor& member : ModuleAccess::tensors_of(*this)) {
    if (member.is_parameter) found.push_back(std::move(member.tensor));
  }
  return found;
}

void Module::train(bool training) {
  training_ = training;
  for (const Child& child : children_) child.module->train(training);
}

void Sequential::push_back(std::function<Tensor(const Tensor&)> function) {
  if (!function) fail<ValueError>("Sequential: stage {} is an empty function", size());
  stages_.push_back(std::move(function));
}

Tensor Sequential::operator()(const Tensor& x) const {
  Tensor result = x;
  for (const auto& stage : stages_) result = stage(result);
  return result;
}

}  // namespace nn
}  // namespace shardgrad
