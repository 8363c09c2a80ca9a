// Backward: a loop over the nodes in the reverse of the order in which they were made, which is
// the same order in every process.
#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/creation.h>

#include <algorithm>
#include <memory_resource>
#include <unordered_map>

#include "backends/base/scoped.h"
#include "backends/queue/scheduler.h"
#include "framework/autograd/accumulation.h"
#include "framework/autograd/leaf_fence.h"
#include "framework/autograd/leaf_gradients.h"
#include "framework/autograd/slot_sums.h"
#include "framework/communication/lineage.h"
#include "framework/dispatch/prefetch.h"
#include "framework/graph/backward_log.h"
#include "framework/primitives/gradient_sums.h"

namespace shardgrad {
namespace detail {
namespace {

// The vertices that a pass can hold without the heap.
constexpr size_t kSmallGraph = 32;

// A node that must run, and the slots on its two sides. Null stands for a gradient that is not
// needed.
struct Step {
  explicit Step(const std::shared_ptr<Node>* of) : node(of) {}

  const std::shared_ptr<Node>* node;
  SmallVector<Slot*, 3> inputs;
  SmallVector<Slot*, 1> outputs;
};

class Pass {
 public:
  /// With no `inputs`, every leaf's gradient is added to its grad().
  Pass(const Tensors& outputs, const Tensors* inputs, BackwardOptions options)
      : options_(options), to_leaves_(inputs == nullptr), log_(outputs) {
    uint64_t earliest = to_leaves_ ? 0 : UINT64_MAX;
    for (size_t i = 0; inputs != nullptr && i < inputs->size(); ++i) {
      const std::shared_ptr<Vertex>& vertex = inputs_.emplace_back(vertex_of((*inputs)[i]));
      slot_of(*vertex).wanted = true;
      earliest = std::min(earliest, vertex->producer ? vertex->producer->sequence : 0);
    }
    for (const Tensor& output : outputs) roots_.push_back(vertex_of(output));
    plan_steps(find_nodes(earliest));
  }

  void run(const Tensors& output_grads) {
    for (const Step& step : steps_) (*step.node)->check_saved();
    const Scoped restored(thread_state.modes, thread_state.modes);
    thread_state.modes.grad_enabled = options_.create_graph;
    thread_state.modes.autocast.reset();
    thread_state.modes.reshard_mode = ReshardMode::silent;
    const OneMaker pass;  // It adds up and reduces its gradients in place.
    accumulation_.begin();
    BackwardGathers gathers;
    for (size_t i = steps_.size(); i-- > 0;) gathers.add(**steps_[i].node);
    gathers.begin();
    try {
      for (size_t i = 0; i < roots_.size(); ++i) {
        // Else the layout would decide whether the new graph saves the caller's tensor or a copy.
        const Tensor& seed = output_grads[i];
        receive(slot_of(*roots_[i]), options_.create_graph ? seed.clone() : seed);
      }
      for (size_t i = steps_.size(); i-- > 0;) run_step(steps_[i]);
    } catch (...) {
      if (holds_earlier_parts_) return_earlier_parts();
      throw;
    }
    const OpScope scope("backward");
    buckets_.finish();
    deliver_postponed();
    log_.finish();
    accumulation_.finish();
  }

  [[nodiscard]] const Tensor& result(size_t input) { return slot_of(*inputs_[input]).result; }

 private:
  using Nodes = SmallVector<const std::shared_ptr<Node>*, kSmallGraph>;

  Slot& slot_of(Vertex& vertex) { return slots_.try_emplace(&vertex, &vertex).first->second; }

  // In the order in which they were made. Those before `earliest` cannot depend on a wanted tensor.
  Nodes find_nodes(uint64_t earliest) {
    Nodes nodes;
    SmallVector<Vertex*, kSmallGraph> stack;
    const auto* const fence = innermost_observer<LeafFence>();
    const auto reach = [&](Vertex& vertex) {
      Slot& slot = slot_of(vertex);
      if (std::exchange(slot.reached, true)) return;
      stack.push_back(&vertex);
      slot.to_leaf = to_leaves_ && !vertex.producer;
      if (slot.to_leaf && fence != nullptr) fence->check_leaf(vertex.id);
      slot.useful = slot.wanted = slot.wanted || slot.to_leaf;
      if (!slot.wanted || vertex.producer || vertex.layout.mapping.mesh->size() == 1) return;
      if (slot.to_leaf) accumulation_.add_leaf(vertex);
      if (vertex.hints.fully_sharded_axes != 0) buckets_.expect_sharded(vertex.layout);
    };
    for (const std::shared_ptr<Vertex>& root : roots_) reach(*root);
    while (!stack.empty()) {
      const std::shared_ptr<Node>& node = stack.back()->producer;
      stack.pop_back();
      if (!node || node->sequence <= earliest) continue;
      nodes.push_back(&node);
      for (const Node::Input& input : node->inputs) {
        if (input.needs_grad) reach(*input.vertex);
      }
    }
    std::ranges::sort(nodes, {},
                      [](const std::shared_ptr<Node>* node) { return (*node)->sequence; });
    return nodes;
  }

  // Keeps the nodes that lead to a wanted gradient, and counts the parts that each slot will get.
  void plan_steps(const Nodes& nodes) {
    for (const std::shared_ptr<Vertex>& root : roots_) ++slot_of(*root).awaited;
    steps_.reserve(nodes.size());
    const Node* previous = nullptr;  // A node is found once for each of its outputs.
    for (const std::shared_ptr<Node>* node : nodes) {
      if (std::exchange(previous, node->get()) == node->get()) continue;
      Step& step = steps_.emplace_back(node);
      bool useful = false;
      for (const Node::Input& input : (*node)->inputs) {
        Slot* slot = input.needs_grad ? &slot_of(*input.vertex) : nullptr;
        if (step.inputs.emplace_back(slot != nullptr && slot->useful ? slot : nullptr) == nullptr)
          continue;
        useful = true;
        expect_part(*slot);
      }
      if (!useful) {
        steps_.pop_back();
        continue;
      }
      for (const std::weak_ptr<Vertex>& output : (*node)->outputs) {
        const auto found = slots_.find(output.lock().get());
        Slot* slot = step.outputs.emplace_back(found == slots_.end() ? nullptr : &found->second);
        if (slot != nullptr) slot->useful = true;
      }
    }
  }

  void run_step(const Step& step) {
    SmallVector<Tensor, 3> input_grads = gradients_of(step);
    const bool keeps_graph = options_.retain_graph || options_.create_graph;
    if (!keeps_graph && !thread_state.modes.dry_run) (*step.node)->free_saved();
    int64_t terms = 1;
    for (const Slot* slot : step.outputs)
      terms = std::max(terms, slot != nullptr ? slot->terms : 0);
    for (size_t i = 0; i < input_grads.size(); ++i) {
      if (step.inputs[i] != nullptr) receive(*step.inputs[i], input_grads[i].take(), terms);
    }
  }

  SmallVector<Tensor, 3> gradients_of(const Step& step) {
    const std::shared_ptr<Node>& node = *step.node;
    const OpScope scope(name_.assign(node->name).append(" backward"));
    for_each_observer([&](Observer& each) { each.on_backward(*node); });
    SmallVector<Tensor, 3> output_grads;
    for (Slot* slot : step.outputs) {
      output_grads.push_back(slot != nullptr ? total_of(*slot, node.get()) : Tensor());
      log_.note(node.get(), slot != nullptr ? slot->vertex : nullptr);
    }
    if (std::ranges::none_of(output_grads, &Tensor::defined)) {
      return SmallVector<Tensor, 3>(node->inputs.size());
    }
    node->check_saved();  // Again, since a custom gradient may have written to something.
    Backward backward(node, step.inputs, std::move(output_grads));
    node->gradient(backward);
    SmallVector<Tensor, 3> grads = std::move(backward).take_input_grads();
    for (size_t i = 0; i < grads.size(); ++i) {
      if (step.inputs[i] == nullptr || !grads[i].defined()) continue;
      const Layout& input = node->inputs[i].vertex->layout;
      const Layout& given = layout_of(grads[i]);
      if (given.shape == input.shape && given.dtype == input.dtype) continue;
      const bool stays_wide = widen_for_parts(*step.inputs[i], given);
      grads[i] = sum_to(grads[i], input.shape, stays_wide ? DType::float32 : input.dtype);
    }
    log_.note(node.get(), nullptr);
    return grads;
  }

  void receive(Slot& slot, Tensor part, int64_t terms = 1) {
    const OpScope scope("backward");
    add_part(slot, std::move(part), terms);
    if (slot.awaited == 0 && slot.wanted && !slot.sums.empty()) complete(slot);
  }

  void complete(Slot& slot) {
    Vertex& vertex = *slot.vertex;
    GradientBuckets::Receiver refund;
    if (slot.to_leaf) refund = accumulation_.set_aside(slot, buckets_);
    holds_earlier_parts_ = holds_earlier_parts_ || refund;
    log_.note(nullptr, &vertex);
    if (slot.sums.empty()) return;
    if (!vertex.producer && !options_.create_graph && has_one_plain_sum(slot) &&
        GradientBuckets::suits(layout_of(slot.sums[0]), vertex.layout.mapping.reduced())) {
      log_.note_planned(vertex, layout_of(slot.sums[0]));
      buckets_.add(
          slot.sums[0].take(), vertex.layout.mapping.reduced(),
          [this, &slot](Tensor total) { deliver(slot, owned(std::move(total), *slot.vertex)); },
          std::move(refund));
      log_.skip();
      slot.sums.clear();
      return;
    }
    Tensor total = total_of(slot, nullptr);
    log_.note(vertex.producer.get(), &vertex);
    if (vertex.producer) slot.sums.push_back(total);
    deliver(slot, owned(std::move(total), vertex));
  }

  // When a gradient is ready depends on the layout, so no node may see a grad() change.
  void deliver(Slot& slot, Tensor gradient) {
    if (slot.to_leaf && !is_grad_shared(*slot.vertex)) {
      return add_to_grad(*slot.vertex, std::move(gradient));
    }
    slot.result = std::move(gradient);
    if (slot.to_leaf) postponed_.push_back(&slot);
  }

  void deliver_postponed() {
    for (Slot* slot : postponed_) add_to_grad(*slot->vertex, slot->result.take());
  }

  // A pass that fails must not take earlier passes' gradients with it.
  void return_earlier_parts() try {
    const OpScope scope("backward");
    buckets_.give_up();
    deliver_postponed();
  } catch (const Error&) {
    return;  // The first error is the one to report.
  }

  BackwardOptions options_;
  bool to_leaves_;
  bool holds_earlier_parts_ = false;  // From under an AccumulateGuard, in its buckets.
  BackwardLog log_;
  SmallVector<std::shared_ptr<Vertex>, 1> roots_, inputs_;  // These keep the graph alive.
  std::array<std::byte, kSmallGraph * 256> buffer_;
  std::pmr::monotonic_buffer_resource memory_{buffer_.data(), buffer_.size()};
  std::pmr::unordered_map<const Vertex*, Slot> slots_{kSmallGraph, &memory_};
  std::pmr::vector<Step> steps_{&memory_};
  std::pmr::vector<Slot*> postponed_{&memory_};
  std::string name_;  // Of the step that is running.
  GradientBuckets buckets_;
  Accumulation accumulation_;
};

// Zeros would be true of such an input, but its maker nearly always meant the tensor that it views.
void check_older(const Tensors& inputs, const Tensors& outputs) {
  const OpScope scope("grad");
  const auto age_of = [](const Tensor& tensor) {
    const std::shared_ptr<Node>& producer = vertex_of(tensor)->producer;
    return producer ? producer->sequence : 0;
  };
  uint64_t latest = 0;
  for (const Tensor& output : outputs) latest = std::max(latest, age_of(output));
  for (size_t i = 0; !outputs.empty() && i < inputs.size(); ++i) {
    if (age_of(inputs[i]) <= latest) continue;
    fail<AutogradError>(
        "input {} was made by {} after the outputs were, so they cannot depend on it; ask for the "
        "gradient of the tensor that it was made from",
        i, escaped(vertex_of(inputs[i])->producer->name));
  }
}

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
      // Backward only adds up lineages, and from 0 a gradient could change its grad() unseen.
      if (!layout.mapping.mesh->is_all_local()) set_lineage(*value_of(seeds.back()), 1);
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
  detail::check_older(inputs, outputs);
  detail::Pass pass(outputs, &inputs, options);
  pass.run(seeds);
  Tensors results;
  for (size_t i = 0; i < inputs.size(); ++i) {
    results.push_back(pass.result(i).defined() ? pass.result(i) : zeros_like(inputs[i]));
  }
  return results;
}

}  // namespace shardgrad
