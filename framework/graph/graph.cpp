#include "framework/graph/graph.h"

#include <shardgrad/framework/autograd.h>

#include <algorithm>

#include "backends/base/scoped.h"
#include "framework/primitives/basic_ops.h"

namespace shardgrad::detail {
namespace {

std::atomic<uint64_t> next_id = 1;
std::atomic<uint64_t> next_sequence = 1;

bool has_bit(uint32_t mask, size_t index) {
  return mask == Saves::kAll || (index < 32 && (mask & bit(index)) != 0);
}

const std::shared_ptr<Vertex>& attach(const Tensor& output, const std::shared_ptr<Node>& node) {
  TensorImpl& impl = *TensorImpl::of(output);
  impl.requires_grad = true;
  impl.set_vertex(make_recycled<Vertex>(impl));
  impl.vertex->producer = node;
  return impl.vertex;
}

}  // namespace

SmallVector<const Tensor*, 4> pointers_to(std::span<const Tensor> tensors) {
  SmallVector<const Tensor*, 4> pointers;
  for (const Tensor& tensor : tensors) pointers.push_back(&tensor);
  return pointers;
}

Vertex::Vertex(const TensorImpl& tensor)
    : id(next_id.fetch_add(1, std::memory_order_relaxed)),
      layout(tensor.value->layout),
      requires_grad(tensor.requires_grad),
      made_in_call(tensor.made_in_call) {}

// A chain of destructors would overflow the stack, so the outermost one frees the rest in a loop.
Vertex::~Vertex() {
  using Queue = SmallVector<std::shared_ptr<Node>, 16>;
  static constinit thread_local Queue* waiting = nullptr;
  if (!producer) return;
  if (waiting != nullptr) {
    waiting->push_back(std::move(producer));
    return;
  }
  Queue queue;
  const Scoped draining(waiting, &queue);
  producer.reset();
  while (!queue.empty()) {
    const std::shared_ptr<Node> node = std::move(queue.back());
    queue.pop_back();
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
  Tensor tensor = TensorImpl::make(std::move(value));
  TensorImpl::of(tensor)->set_vertex(std::move(vertex));
  TensorImpl::of(tensor)->requires_grad = requires_grad;
  return tensor;
}

VersionStamp::VersionStamp(const Value& value)
    : storage_(value.origin ? value.origin : value.storage),
      version_(value.origin ? value.origin_version : value.storage->version.load()) {}

bool VersionStamp::has_changed() const {
  const std::shared_ptr<const Storage> storage = storage_.lock();
  return storage && storage->version != version_;
}

void Node::check_saved() const {
  for (const Saved& entry : saved) {
    if (!entry.value && !entry.deferred) {
      fail<AutogradError>(
          "the values that {} saved were freed by an earlier backward; to run it twice, pass "
          "{{.retain_graph = true}} the first time",
          escaped(name));
    }
    if (entry.stamp.has_changed()) {
      const std::string what =
          entry.is_output ? "its result" : describe(inputs[entry.index].vertex->layout);
      fail<AutogradError>("{} saved {} for backward, but it has been written to since",
                          escaped(name), what);
    }
  }
}

void Node::free_saved() {
  for (Saved& entry : saved) {
    entry.value.reset();
    entry.deferred.reset();
  }
}

void record(const std::shared_ptr<Node>& node, Saves saves, Inputs inputs,
            std::span<const ValuePtr> operands, std::span<const Tensor> outputs,
            std::span<const bool> differentiable) {
  node->name = current_op;
  node->call = thread_state.call;
  node->sequence = next_sequence.fetch_add(1, std::memory_order_relaxed);
  if (!thread_state.collectives->empty()) node->collectives.swap(*thread_state.collectives);

  for (size_t i = 0; i < inputs.size(); ++i) {
    Node::Input& edge = node->inputs.emplace_back();
    if (!inputs[i]->defined()) continue;
    const TensorImpl& input = *TensorImpl::of(*inputs[i]);
    edge.vertex = vertex_of(*inputs[i]);
    edge.needs_grad = input.requires_grad;
    if (!has_bit(saves.inputs, i)) continue;
    // The moved copy spares backward the same move, but a fully sharded parameter stays small.
    const bool as_given = operands.empty() || input.value->storage->storage_axes != 0;
    node->saved.push_back(
        {false, i, VersionStamp(*input.value), as_given ? input.value : operands[i], nullptr});
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    std::weak_ptr<Vertex>& link = node->outputs.emplace_back();
    if (differentiable[i]) link = attach(outputs[i], node);
    if (!has_bit(saves.outputs, i)) continue;
    const ValuePtr& value = TensorImpl::of(outputs[i])->value;
    node->saved.push_back({true, i, VersionStamp(*value), value, nullptr});
  }
  if (thread_state.record_hook != nullptr) thread_state.record_hook->on_record(*node, inputs);
}

ValuePtr Backward::saved(bool is_output, size_t index) const {
  for (const Saved& entry : node_->saved) {
    if (entry.is_output == is_output && entry.index == index) {
      return entry.deferred ? entry.deferred->get() : entry.value;
    }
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
  link = attach(output, node_);
  return output;
}

void Backward::through(FunctionRef<Tensor(const Tensors&)> composite) {
  const bool create_graph = is_recorded();
  const EnableGradGuard recording;
  // Aliases keep apart the inputs that are one tensor, or that depend on each other.
  Tensors arguments;
  Tensors wanted;
  for (size_t i = 0; i < input_count(); ++i) {
    arguments.push_back(input(i));
    if (needs(i)) wanted.push_back(arguments[i] = alias(arguments[i]));
  }
  const Tensor result = composite(arguments);
  if (!result.requires_grad()) return;
  const Tensors grads = shardgrad::grad({result}, wanted, {grad()}, {.create_graph = create_graph});
  for (size_t i = 0, next = 0; i < input_count(); ++i) {
    if (needs(i)) set(i, grads[next++]);
  }
}

}  // namespace shardgrad::detail
