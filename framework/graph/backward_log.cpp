#include "framework/graph/backward_log.h"

#include <mutex>

#include "framework/sharding/reshard_plan.h"

namespace shardgrad::detail {

BackwardLog::BackwardLog(const Tensors& roots) : roots_(roots) {
  if (thread_state.backward_collectives == nullptr && !thread_state.modes.dry_run) {
    thread_state.backward_collectives = &latest_;
  }
}

BackwardLog::~BackwardLog() {
  if (is_outermost()) thread_state.backward_collectives = nullptr;
}

void BackwardLog::claim(const Node* node, const Vertex* tensor) {
  for (NodeCollective& collective : latest_) {
    if (tensor != nullptr) collective.operand = tensor->id;
    notes_.entries.push_back({std::move(collective), node != nullptr ? node->call : 0});
  }
  latest_.clear();
}

void BackwardLog::note_planned(const Vertex& leaf, const Layout& gradient) {
  const Mapping target = leaf.layout.mapping.reduced();
  for (const ReshardStep& step : plan_reshard(gradient, target).steps) {
    if (!step.communicates()) continue;
    const std::string& axis = target.mesh->names[step.axis];
    if (notes_.entries.empty()) notes_.entries.reserve(8);
    notes_.entries.push_back({{step.collective(), axis, step.bytes, leaf.id}, 0});
  }
}

void BackwardLog::finish() {
  if (!is_outermost()) return;
  const auto notes = std::make_shared<const BackwardNotes>(std::move(notes_));
  for (const Tensor& root : roots_) {
    TensorImpl& impl = *TensorImpl::of(root);
    const std::lock_guard lock(impl.mutex);
    impl.backward_notes = notes;
  }
}

std::shared_ptr<const BackwardNotes> backward_notes_of(const Tensor& root) {
  TensorImpl& impl = *TensorImpl::of(root);
  const std::lock_guard lock(impl.mutex);
  return impl.backward_notes;
}

}  // namespace shardgrad::detail
