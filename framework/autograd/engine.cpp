// Backward: a loop over the nodes in the reverse of the order in which they were made, which is
// the same order in every process.
#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/creation.h>

#include <algorithm>
#include <unordered_map>

#include "backends/api/scoped.h"
#include "framework/autograd/gradient_buckets.h"
#include "framework/sharding/processes.h"
#include "framework/tensor/basic_ops.h"

namespace shardgrad {
namespace detail {
namespace {

// The gradient of one vertex, as it builds up.
struct Slot {
  SmallVector<Tensor, 1> sums;  // One for each layout in which a part has arrived.
  int64_t awaited = 0;          // The parts that are still to come.
  bool wanted = false;          // The caller gets this gradient.
  bool useful = false;          // It is wanted, or leads to one that is.
  Tensor result;
};

// A gradient that its receiver may write to without surprising anyone.
Tensor owned(Tensor gradient) {
  if (is_exclusive(gradient) && value_of(gradient)->is_contiguous() &&
      !pieces_differ_by_process(layout_of(gradient))) {
    return gradient;
  }
  return row_major_copy(gradient);
}

void add_to_grad(Vertex& leaf, Tensor gradient) {
  const std::shared_ptr<TensorImpl> tensor = leaf.leaf.lock();
  if (!tensor || !tensor->requires_grad || thread_state.tracer != nullptr) return;
  const std::lock_guard lock(tensor->mutex);
  if (tensor->grad.defined()) {
    // In place, as in PyTorch, so that a handle to the gradient keeps following it.
    if (add_in_place(tensor->grad, gradient)) return;
    accumulate(gradient, tensor->grad.to(gradient.mapping()));
  }
  tensor->grad = std::move(gradient);
}

// Each gradient goes to its value's layout. But a Partial one may stay so where the output was
// Replicated, if the node's one input is no larger: a tied weight is then reduced only once.
Mapping destination(const Vertex& vertex, const Mapping& arrived, bool may_stay_partial) {
  const Mapping& forward = vertex.layout.mapping;
  Mapping target = forward.reduced();
  for (size_t axis = 0; may_stay_partial && arrived.mesh == forward.mesh && axis < kMaxMeshAxes;
       ++axis) {
    if (arrived.axes[axis].is_partial() && forward.axes[axis].is_replicated()) {
      target.set(axis, Use::partial);
    }
  }
  return target;
}

bool passes_partials(const Node& node, const Vertex& output) {
  const auto* input = std::ranges::find(node.inputs, true, &Node::Input::needs_grad);
  return std::ranges::count(node.inputs, true, &Node::Input::needs_grad) == 1 &&
         numel(input->vertex->layout.shape) <= numel(output.layout.shape);
}

// Moves each of the sums once, and adds them up.
Tensor settle(const Vertex& vertex, Slot& slot, bool may_stay_partial) {
  Tensor total;
  for (Tensor& sum : slot.sums) {
    const Mapping target = destination(vertex, layout_of(sum).mapping, may_stay_partial);
    Tensor moved = sum.take().to(Plain::wrap(target));
    if (total.defined()) accumulate(moved, total);
    total = std::move(moved);
  }
  slot.sums.clear();
  return total;
}

class Pass {
 public:
  /// With no `inputs`, every leaf's gradient is added to its grad().
  Pass(const Tensors& outputs, const Tensors* inputs, BackwardOptions options)
      : options_(options), to_leaves_(inputs == nullptr) {
    uint64_t earliest = to_leaves_ ? 0 : UINT64_MAX;
    for (size_t i = 0; inputs != nullptr && i < inputs->size(); ++i) {
      const std::shared_ptr<Vertex>& vertex = inputs_.emplace_back(vertex_of((*inputs)[i]));
      slots_[vertex.get()].wanted = true;
      earliest = std::min(earliest, vertex->producer ? vertex->producer->sequence : 0);
    }
    for (const Tensor& output : outputs) roots_.push_back(vertex_of(output));
    find_nodes(earliest);
    keep_useful_nodes();
  }

  void run(const Tensors& output_grads) {
    for (const std::shared_ptr<Node>* node : nodes_) (*node)->check_saved();
    const Scoped grad_mode(thread_state.grad_enabled, options_.create_graph);
    const Scoped autocast(thread_state.autocast, std::nullopt);
    const Scoped reshard_mode(thread_state.reshard_mode, ReshardMode::silent);
    for (size_t i = 0; i < roots_.size(); ++i) receive(*roots_[i], output_grads[i]);
    for (size_t i = nodes_.size(); i-- > 0;) run_node(*nodes_[i]);
    const OpScope scope("backward");
    buckets_.finish([&](Vertex& leaf, Tensor gradient) { deliver(leaf, std::move(gradient)); });
  }

  [[nodiscard]] const Tensor& result(size_t input) { return slots_[inputs_[input].get()].result; }

 private:
  // Nodes made before `earliest` cannot depend on a wanted tensor.
  void find_nodes(uint64_t earliest) {
    std::vector<Vertex*> stack;
    const auto reach = [&](Vertex* vertex) {
      Slot& slot = slots_[vertex];
      if (slot.awaited++ == 0) stack.push_back(vertex);
      slot.wanted = slot.wanted || (to_leaves_ && !vertex->producer);
      slot.useful = slot.wanted;
    };
    for (const std::shared_ptr<Vertex>& root : roots_) reach(root.get());
    while (!stack.empty()) {
      const std::shared_ptr<Node>& node = stack.back()->producer;
      stack.pop_back();
      if (!node || node->sequence <= earliest) continue;
      nodes_.push_back(&node);
      for (const Node::Input& input : node->inputs) {
        if (input.needs_grad) reach(input.vertex.get());
      }
    }
    const auto sequence = [](const std::shared_ptr<Node>* node) { return (*node)->sequence; };
    std::ranges::sort(nodes_, {}, sequence);
    nodes_.erase(std::ranges::unique(nodes_, {}, sequence).begin(), nodes_.end());
  }

  void keep_useful_nodes() {
    for (auto& [vertex, slot] : slots_) slot.awaited = 0;
    for (const std::shared_ptr<Vertex>& root : roots_) ++slots_[root.get()].awaited;
    std::erase_if(nodes_, [&](const std::shared_ptr<Node>* node) {
      bool useful = false;
      for (const Node::Input& input : (*node)->inputs) {
        if (!is_needed(input)) continue;
        useful = true;
        ++slots_[input.vertex.get()].awaited;
      }
      for (const std::weak_ptr<Vertex>& output : (*node)->outputs) {
        if (Slot* slot = find_slot(output.lock().get())) slot->useful = slot->useful || useful;
      }
      return !useful;
    });
  }

  Slot* find_slot(const Vertex* vertex) {
    const auto found = slots_.find(vertex);
    return found == slots_.end() ? nullptr : &found->second;
  }

  bool is_needed(const Node::Input& input) {
    return input.needs_grad && slots_[input.vertex.get()].useful;
  }

  void run_node(const std::shared_ptr<Node>& node) {
    SmallVector<Tensor, 3> input_grads = gradients_of(node);
    const bool keeps_graph = options_.retain_graph || options_.create_graph;
    if (!keeps_graph && thread_state.tracer == nullptr) node->free_saved();
    for (size_t i = 0; i < input_grads.size(); ++i) {
      if (is_needed(node->inputs[i])) receive(*node->inputs[i].vertex, input_grads[i].take());
    }
  }

  SmallVector<Tensor, 3> gradients_of(const std::shared_ptr<Node>& node) {
    const std::string name = node->name + " backward";
    const OpScope scope(name);
    SmallVector<Tensor, 3> output_grads;
    for (const std::weak_ptr<Vertex>& link : node->outputs) {
      const std::shared_ptr<Vertex> output = link.lock();
      Slot* slot = find_slot(output.get());
      output_grads.push_back(
          slot != nullptr ? settle(*output, *slot, passes_partials(*node, *output)) : Tensor());
    }
    if (std::ranges::none_of(output_grads, &Tensor::defined)) {
      return SmallVector<Tensor, 3>(node->inputs.size());
    }
    Needs needs;
    for (const Node::Input& input : node->inputs) needs.push_back(is_needed(input));
    node->check_saved();  // Again, since a custom gradient may have written to something.
    Backward backward(node, needs, std::move(output_grads));
    node->gradient(backward);
    SmallVector<Tensor, 3> grads = std::move(backward).take_input_grads();
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!needs[i] || !grads[i].defined()) continue;
      const Layout& input = node->inputs[i].vertex->layout;
      grads[i] = sum_to(grads[i], input.shape, input.dtype);
    }
    return grads;
  }

  void receive(Vertex& vertex, Tensor part) {
    const OpScope scope("backward");
    Slot& slot = slots_[&vertex];
    if (part.defined()) {
      Tensor* sum = std::ranges::find(slot.sums, layout_of(part).mapping,
                                      [](const Tensor& t) { return layout_of(t).mapping; });
      if (sum == slot.sums.end()) {
        slot.sums.push_back(std::move(part));
      } else if (is_exclusive(part)) {
        accumulate(part, *sum);
        *sum = std::move(part);
      } else {
        accumulate(*sum, part);
      }
    }
    if (--slot.awaited == 0 && slot.wanted && !slot.sums.empty()) complete(vertex, slot);
  }

  void complete(Vertex& vertex, Slot& slot) {
    if (!vertex.producer && !options_.create_graph && slot.sums.size() == 1 &&
        GradientBuckets::suits(layout_of(slot.sums[0]).mapping, vertex.layout.mapping.reduced())) {
      buckets_.add(vertex, owned(slot.sums[0].take()));
      slot.sums.clear();
      return;
    }
    Tensor total = settle(vertex, slot, false);
    if (vertex.producer) slot.sums.push_back(total);
    deliver(vertex, owned(std::move(total)));
  }

  void deliver(Vertex& vertex, Tensor gradient) {
    if (to_leaves_) {
      add_to_grad(vertex, std::move(gradient));
    } else {
      slots_[&vertex].result = std::move(gradient);
    }
  }

  BackwardOptions options_;
  bool to_leaves_;
  std::vector<std::shared_ptr<Vertex>> roots_, inputs_;  // These keep the graph alive.
  std::vector<const std::shared_ptr<Node>*> nodes_;      // In the order in which they were made.
  std::unordered_map<const Vertex*, Slot> slots_;
  GradientBuckets buckets_;
};

Tensors seeds_for(std::string_view op, const Tensors& outputs, const Tensors& given) {
  const OpScope scope(op);
  if (!given.empty() && given.size() != outputs.size()) {
    fail<ValueError>("got {} gradients for {} outputs", given.size(), outputs.size());
  }
  Tensors seeds;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Layout& layout = layout_of(outputs[i]);
    if (!outputs[i].requires_grad()) {
      fail<AutogradError>("{} depends on no tensor that requires a gradient", describe(layout));
    }
    if (given.empty() || !given[i].defined()) {
      if (numel(layout.shape) != 1) {
        fail<AutogradError>("{} is not a single number, so its gradient must be given",
                            describe(layout));
      }
      seeds.push_back(ones_like(outputs[i]));
    } else if (shape_of(given[i]) != layout.shape) {
      fail<ValueError>("the gradient has shape {}, but the output has shape {}", shape_of(given[i]),
                       layout.shape);
    } else {
      seeds.push_back(given[i].to(layout.dtype));
    }
  }
  return seeds;
}

}  // namespace
}  // namespace detail

void Tensor::backward(const Tensor& gradient, BackwardOptions options) const {
  const Tensors outputs{*this};
  const Tensors seeds = detail::seeds_for("backward", outputs, {gradient});
  detail::Pass(outputs, nullptr, options).run(seeds);
}

Tensors grad(const Tensors& outputs, const Tensors& inputs, const Tensors& output_grads,
             BackwardOptions options) {
  const Tensors seeds = detail::seeds_for("grad", outputs, output_grads);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const detail::OpScope scope("grad");
    if (!inputs[i].requires_grad()) {
      detail::fail<AutogradError>("input {}, {}, does not require a gradient", i,
                                  detail::describe(detail::layout_of(inputs[i])));
    }
  }
  detail::Pass pass(outputs, &inputs, options);
  pass.run(seeds);
  Tensors results;
  for (size_t i = 0; i < inputs.size(); ++i) {
    results.push_back(pass.result(i).defined() ? pass.result(i) : zeros_like(inputs[i]));
  }
  return results;
}

}  // namespace shardgrad
