#include "framework/graph/graph.h"

#include <algorithm>

#include "backends/base/scoped.h"
#include "framework/graph/fusion_notes.h"

namespace shardgrad::detail {
namespace {

std::atomic<uint64_t> next_id = 1;

bool has_bit(uint32_t mask, size_t index) {
  return mask != 0 && (mask == Saves::kAll || (index < 32 && (mask & bit(index)) != 0));
}

const std::shared_ptr<Vertex>& attach(const Tensor& output, std::shared_ptr<Node>&& node) {
  TensorImpl& impl = *TensorImpl::of(output);
  impl.requires_grad = true;
  std::shared_ptr<Vertex> vertex = make_recycled<Vertex>(impl);
  // One counter numbers both nodes and vertices, so this spares an atomic step.
  if (node->sequence == 0) node->sequence = vertex->id;
  if (impl.vertex) std::swap(vertex->id, impl.vertex->id);  // An observer may have seen it.
  impl.set_vertex(std::move(vertex));
  impl.vertex->producer = std::move(node);
  return impl.vertex;
}

}  // namespace

SmallVector<const Tensor*, 4> pointers_to(std::span<const Tensor> tensors) {
  SmallVector<const Tensor*, 4> pointers;
  for (const Tensor& tensor : tensors) pointers.push_back(&tensor);
  return pointers;
}

uint64_t next_sequence() { return next_id.fetch_add(1, std::memory_order_relaxed); }

Vertex::Vertex(Layout of_value, ShardingHints of_tensor)
    : id(next_id.fetch_add(1, std::memory_order_relaxed)),
      layout(std::move(of_value)),
      hints(of_tensor) {}

Vertex::Vertex(const TensorImpl& tensor)
    : id(next_id.fetch_add(1, std::memory_order_relaxed)),
      layout(tensor.value->layout),
      hints(tensor.hints),
      requires_grad(tensor.requires_grad),
      made_in_call(tensor.made_in_call) {}

// A chain of destructors would overflow the stack, so the outermost one frees the rest in a loop.
// Its list runs through the nodes, since memory may have run out.
Vertex::~Vertex() {
  static constinit thread_local std::shared_ptr<Node>* waiting = nullptr;
  if (producer.use_count() != 1) return;
  if (waiting != nullptr) {
    producer->next_to_free = std::move(*waiting);
    *waiting = std::move(producer);
    return;
  }
  std::shared_ptr<Node> rest;
  const Scoped draining(waiting, &rest);
  producer.reset();
  while (rest) {
    const std::shared_ptr<Node> node = std::move(rest);
    rest = std::move(node->next_to_free);
  }
}

void make_leaf_vertex(const std::shared_ptr<TensorImpl>& tensor) {
  const std::lock_guard lock(tensor->mutex);
  if (tensor->vertex) return;
  std::shared_ptr<Vertex> vertex = make_recycled<Vertex>(*tensor);
  vertex->leaf = tensor;
  tensor->set_vertex(std::move(vertex));
}

Tensor at_vertex(ValuePtr value, std::shared_ptr<Vertex> vertex, bool requires_grad) {
  Tensor tensor = TensorImpl::make(std::move(value), vertex->hints);
  TensorImpl::of(tensor)->set_vertex(std::move(vertex));
  TensorImpl::of(tensor)->requires_grad = requires_grad;
  return tensor;
}

void Node::check_saved() const {
  for (const Saved& entry : saved) {
    if (!entry.value && !entry.deferred) {
      fail<AutogradError>(
          "the values that {} saved were freed by an earlier backward; to run it twice, pass "
          "{{.retain_graph = true}} the first time",
          escaped(name));
    }
    if (const char* writer = entry.watch.writer()) {
      const std::string what =
          entry.is_output ? "its result" : describe(inputs[entry.index].vertex->layout);
      fail<AutogradError>(
          "{} saved {} for backward, but it has been written to since, by {}; "
          "write to a clone() instead",
          escaped(name), what, writer);
    }
  }
}

void Node::free_saved() {
  for (Saved& entry : saved) {
    entry.watch = {};
    entry.value = {};
    entry.deferred.reset();
  }
}

void record(std::shared_ptr<Node>&& owner, Saves saves, Inputs inputs,
            FunctionRef<const ValuePtr&(size_t)> operand, std::span<const Tensor> outputs,
            std::span<const bool> differentiable) {
  Node* const node = owner.get();
  node->name.append(current_op);  // It is empty, and this is cheaper than assigning.
  node->call = thread_state.call;
  if (current_fusion_notes != nullptr) node->fusion_notes = *current_fusion_notes;
  if (!thread_state.collectives->empty()) node->collectives.swap(*thread_state.collectives);

  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i]->defined()) {
      node->inputs.emplace_back();
      continue;
    }
    const std::shared_ptr<Vertex>& vertex = vertex_of(*inputs[i]);
    const TensorImpl& input = *TensorImpl::of(*inputs[i]);
    node->inputs.emplace_back(vertex, input.requires_grad);
    if (!has_bit(saves.inputs, i)) continue;
    // The moved copy spares backward the same move, but a fully sharded parameter stays small.
    const ValuePtr& value = input.hints.fully_sharded_axes != 0 ? input.value : operand(i);
    node->saved.push_back({false, has_bit(saves.spare_inputs, i), i, WriteWatch(*input.value),
                           SavedValue(value), nullptr});
  }
  node->sequence = 0;  // It is set only now, since a view's vertex may just have been renewed.
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!differentiable[i]) {
      node->outputs.emplace_back();
    } else if (i + 1 < outputs.size()) {
      node->outputs.emplace_back(attach(outputs[i], std::shared_ptr(owner)));
    } else {
      node->outputs.emplace_back(attach(outputs[i], std::move(owner)));
    }
    if (!has_bit(saves.outputs, i)) continue;
    const ValuePtr& value = TensorImpl::of(outputs[i])->value;
    node->saved.push_back({true, false, i, WriteWatch(*value), SavedValue(value), nullptr});
  }
  if (node->sequence == 0) node->sequence = next_sequence();
  for_each_observer([&](Observer& each) { each.on_record(*node, inputs, outputs); });
}

void record(std::shared_ptr<Node> node, Saves saves, Inputs inputs, const Tensors& outputs) {
  SmallVector<bool, 4> differentiable;
  for (const Tensor& output : outputs) {
    differentiable.push_back(is_floating_point(output.dtype()));
    TensorImpl::of(output)->untracked_base.reset();  // The unrecorded steps may end in a view.
  }
  const auto as_given = [&](size_t i) -> const ValuePtr& { return value_of(*inputs[i]); };
  record(std::move(node), saves, inputs, as_given, outputs, differentiable);
}

ValuePtr Backward::saved(bool is_output, size_t index) const {
  for (const Saved& entry : node_->saved) {
    if (entry.is_output != is_output || entry.index != index) continue;
    ValuePtr value = entry.deferred ? entry.deferred->get() : entry.value.get();
    // It may be a moved copy, and the gradient's own graph must watch the original.
    if (is_recorded()) entry.watch.extend_to(*value->root());
    return value;
  }
  return nullptr;
}

Tensor Backward::input(size_t index) const {
  ValuePtr value = saved(false, index);
  if (!value) return {};
  const Node::Input& edge = node_->inputs[index];
  return at_vertex(std::move(value), edge.vertex, edge.needs_grad);
}

Tensor Backward::output(size_t index) const {
  ValuePtr value = saved(true, index);
  if (!value) return {};
  std::weak_ptr<Vertex>& link = node_->outputs[index];
  const std::weak_ptr<Vertex> never_set;
  const bool differentiable = link.owner_before(never_set) || never_set.owner_before(link);
  if (!is_recorded() || !differentiable) return TensorImpl::make(std::move(value));
  if (std::shared_ptr<Vertex> vertex = link.lock()) {
    return at_vertex(std::move(value), std::move(vertex), true);
  }
  // Nothing else uses this output any more, so it needs a new place in the graph.
  Tensor output = TensorImpl::make(std::move(value));
  link = attach(output, std::shared_ptr(node_));
  return output;
}

}  // namespace shardgrad::detail
