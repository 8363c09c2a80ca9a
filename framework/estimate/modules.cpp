#include "framework/estimate/modules.h"

#include "framework/graph/graph.h"

namespace shardgrad::detail {

const TensorImpl* as_parameter(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  const TensorImpl& impl = *TensorImpl::of(tensor);
  if (!impl.has_vertex.load(std::memory_order_acquire)) return nullptr;
  const Vertex& vertex = *impl.vertex;
  const bool is_trained_leaf = impl.hints.is_parameter && impl.requires_grad && !vertex.producer;
  return vertex.is_in_module || is_trained_leaf ? &impl : nullptr;
}

ModuleId ModuleTracker::on_op(Inputs inputs) {
  if (is_backward(current_op)) {
    note(in_backward_);
    return in_backward_;
  }
  for (const Tensor* input : inputs) {
    const TensorImpl* parameter = as_parameter(*input);
    if (parameter != nullptr && parameter->vertex->name) {
      last_ = of_parameter(*parameter);
      last_call_ = thread_state.call;
    } else if (input->defined() && hints_of(*input).is_parameter) {
      last_call_ = thread_state.call;
    }
  }
  const ModuleId module = last_call_ == thread_state.call ? last_ : modules_[last_].parent;
  note(module);
  return module;
}

void ModuleTracker::on_backward(const Node& node) { in_backward_ = of_call(node.call); }

ModuleId ModuleTracker::of_call(uint64_t call) const {
  return knows(call) ? by_call_[call - first_call_] : 0;
}

ModuleId ModuleTracker::of_parameter(const TensorImpl& parameter) {
  const Vertex& vertex = *parameter.vertex;
  if (!vertex.name) return 0;
  const auto [entry, is_new] = by_vertex_.try_emplace(vertex.id);
  if (is_new) entry->second = owner_of(*vertex.name);
  return entry->second;
}

ModuleId ModuleTracker::owner_of(const std::string& path) {
  const size_t dot = path.rfind('.');
  if (dot == std::string::npos) return 0;
  const std::string owner = path.substr(0, dot);
  if (const auto found = by_path_.find(owner); found != by_path_.end()) return found->second;
  const ModuleId parent = owner_of(owner);
  modules_.push_back({owner, parent});
  return by_path_[owner] = modules_.size() - 1;
}

// A thread numbers its calls one after another.
void ModuleTracker::note(ModuleId module) {
  if (by_call_.empty()) first_call_ = thread_state.call;
  by_call_.resize(thread_state.call - first_call_ + 1, module);
  by_call_.back() = module;
}

}  // namespace shardgrad::detail
