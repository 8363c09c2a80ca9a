#include "framework/graph/views.h"

namespace shardgrad::detail {
namespace {

std::vector<const ViewStep*> in_order(const ViewStep* last) {
  std::vector<const ViewStep*> steps;
  for (; last != nullptr; last = last->previous.get()) steps.push_back(last);
  std::ranges::reverse(steps);
  return steps;
}

// The tensor keeps its id and name. The caller holds its mutex.
void replace_vertex(TensorImpl& tensor, std::shared_ptr<Vertex> vertex) {
  if (tensor.vertex) {
    std::swap(tensor.vertex->id, vertex->id);
    vertex->name = tensor.vertex->name;
  }
  vertex->hints = tensor.hints;
  tensor.requires_grad = true;
  tensor.set_vertex(std::move(vertex));
}

}  // namespace

// In a loop, since `x = x(Slice{1})` may have run a million times.
ViewStep::~ViewStep() {
  while (previous.use_count() == 1) previous = std::exchange(previous->previous, nullptr);
}

Tensor apply_steps(const ViewStep* last, const Tensor& base) {
  Tensor view = base;
  for (const ViewStep* step : in_order(last)) view = step->apply(view);
  return view;
}

void link_view(const Tensor& view, const Tensor& source, std::shared_ptr<ViewStep> step) {
  TensorImpl& impl = *TensorImpl::of(view);
  step->previous = TensorImpl::of(source)->last_step;
  impl.last_step = std::move(step);
  impl.base = base_of(source);
  impl.recorded_writes.store(impl.base->recorded_writes, std::memory_order_relaxed);
}

void link_untracked_view(const Tensor& view, const Tensor& source) {
  const std::shared_ptr<TensorImpl>& base = base_of(source);
  TensorImpl::of(view)->untracked_base =
      base->untracked_base.expired() ? base : base->untracked_base;
}

void unlink_view(TensorImpl& view) {
  view.base.reset();
  view.last_step.reset();
  view.untracked_base.reset();
}

void renew_vertex(TensorImpl& view) {
  const std::lock_guard lock(view.mutex);
  if (view.recorded_writes == view.base->recorded_writes) return;
  std::shared_ptr<Vertex> vertex = view.base->vertex;
  for (const ViewStep* step : in_order(view.last_step.get())) {
    const std::shared_ptr<Node> node = step->make_node();
    node->name = step->name;
    node->call = node->sequence = next_sequence();
    node->inputs.push_back({vertex, true});
    vertex = make_recycled<Vertex>(step->layout, view.hints);
    vertex->producer = node;
    node->outputs.push_back(vertex);
  }
  replace_vertex(view, std::move(vertex));
  view.recorded_writes = view.base->recorded_writes.load();
}

bool must_record_write(const Tensor& target, const Tensor& source) {
  const Layout& layout = layout_of(target);
  if (!thread_state.modes.grad_enabled || !is_floating_point(layout.dtype)) return false;
  // A module that changes its dtype leaves earlier views behind, with the old elements.
  const std::shared_ptr<Storage>& root = TensorImpl::of(target)->value->root();
  if (root != base_of(target)->value->root() && !root->links) unlink_view(*TensorImpl::of(target));
  const TensorImpl& base = *base_of(target);
  const bool matters = base.requires_grad || needs_grad(source);
  if (const std::shared_ptr<TensorImpl> hidden = base.untracked_base.lock();
      hidden && (matters || hidden->requires_grad)) {
    fail<AutogradError>(
        "cannot record a write to {}: it is a view that was taken under a NoGradGuard or by a "
        "custom_op; take it outside, or write under a NoGradGuard or to its detach()",
        describe(layout));
  }
  const Vertex* vertex = base.has_vertex ? base.vertex.get() : nullptr;
  if (matters && vertex != nullptr && !vertex->producer &&
      (base.requires_grad || vertex->is_in_module)) {
    fail<AutogradError>(
        "cannot record a write to {}: it is {}{}; use a NoGradGuard, or write to a clone()",
        describe(layout), TensorImpl::of(target)->base ? "a view of " : "",
        base.requires_grad ? "a leaf that requires a gradient" : "a frozen parameter");
  }
  return matters;
}

void replace_history(TensorImpl& base, const Tensor& written) {
  const std::lock_guard lock(base.mutex);
  replace_vertex(base, vertex_of(written));
  ++base.recorded_writes;
}

}  // namespace shardgrad::detail
