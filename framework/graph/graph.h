// The recorded graph: tensors are vertices, and ops are nodes. It is what backward walks and what
// charts draw. Backward frees the values that it saved, but leaves its shape.
#pragma once

#include <algorithm>
#include <span>

#include "backends/base/function_ref.h"
#include "framework/context/digest.h"
#include "framework/context/observer.h"
#include "framework/context/thread_state.h"
#include "framework/storage/recycled.h"
#include "framework/storage/saved_value.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {

class Backward;
class FusionNotes;
class Node;
struct ModuleMembers;
struct Slot;

SmallVector<const Tensor*, 4> pointers_to(std::span<const Tensor> tensors);

/// A tensor as the graph knows it, without its data.
struct Vertex {
  explicit Vertex(const TensorImpl& tensor);
  Vertex(Layout of_value, ShardingHints of_tensor);
  Vertex(const Vertex&) = delete;
  Vertex& operator=(const Vertex&) = delete;
  ~Vertex();

  uint64_t id;
  std::optional<std::string> name;
  Layout layout;
  ShardingHints hints;
  bool requires_grad = true;
  bool is_in_module = false;  // As a parameter.
  uint64_t made_in_call = 0;  // If it is a node's `call` too, the op made it for its own use.

  std::shared_ptr<Node> producer;  // Null for a leaf or a constant.
  std::weak_ptr<TensorImpl> leaf;  // Where a leaf's gradient goes.

  bool is_frozen = false;  // By `set_requires_grad(false)`, which no module may undo.
  std::vector<std::weak_ptr<ModuleMembers>> modules;  // That have held it. Under the leaf's mutex.
};

/// Gives a tensor that has none the vertex of a leaf.
void make_leaf_vertex(const std::shared_ptr<TensorImpl>& tensor);

/// Gives a view a vertex that follows from its base's: see views.h.
void renew_vertex(TensorImpl& view);

/// The tensor, with a history that includes any recorded write to its base.
inline const std::shared_ptr<TensorImpl>& with_current_history(const Tensor& tensor) {
  const std::shared_ptr<TensorImpl>& impl = TensorImpl::of(tensor);
  if (impl->base && impl->recorded_writes != impl->base->recorded_writes) [[unlikely]]
    renew_vertex(*impl);
  return impl;
}

inline const std::shared_ptr<Vertex>& vertex_of(const Tensor& tensor) {
  const std::shared_ptr<TensorImpl>& impl = with_current_history(tensor);
  if (!impl->has_vertex.load(std::memory_order_acquire)) make_leaf_vertex(impl);
  return impl->vertex;
}

/// A tensor with this data that stands where the vertex does in the graph.
Tensor at_vertex(ValuePtr value, std::shared_ptr<Vertex> vertex, bool requires_grad);

/// A value that `recompute` dropped, and will make again when it is asked for.
class DeferredValue {
 public:
  virtual ~DeferredValue() = default;
  virtual ValuePtr get() = 0;
};

/// An input or output that a gradient will read.
struct Saved {
  bool is_output;
  bool is_spare;  // See `Saves`.
  size_t index;
  WriteWatch watch;
  SavedValue value;  // One of these two, until backward frees it.
  std::shared_ptr<DeferredValue> deferred;
};

class Node {
 public:
  struct Input {
    std::shared_ptr<Vertex> vertex;  // Null if it was left out.
    bool needs_grad;
  };

  virtual ~Node() = default;
  virtual void gradient(Backward& backward) const = 0;

  /// AutogradError if a saved value has been freed or written to.
  void check_saved() const;
  void free_saved();

  std::string name;       // Of the outermost op that made it.
  uint64_t call = 0;      // The nodes of one composite op share this.
  uint64_t sequence = 0;  // Greater than that of every node that it depends on.
  SmallVector<Input, 3> inputs;
  SmallVector<std::weak_ptr<Vertex>, 1> outputs;  // Empty for one that has no gradient.
  SmallVector<Saved, 2> saved;
  std::vector<NodeCollective> collectives;
  std::shared_ptr<const FusionNotes> fusion_notes;  // Of the compiled call that made it, if any.

  std::shared_ptr<Node> next_to_free;  // See ~Vertex.
};

/// Greater than any that was given out before.
uint64_t next_sequence();

/// Which inputs need a gradient.
using Needs = SmallVector<bool, 8>;

/// Bit masks of the inputs and outputs that a gradient will read.
struct Saves {
  static constexpr uint32_t kAll = ~0U;
  uint32_t inputs = 0, outputs = 0;
  uint32_t spare_inputs = 0;  // Those that it reads only when it is itself being recorded.
};

constexpr uint32_t bit(size_t index, bool wanted = true) { return wanted ? 1U << index : 0; }

inline bool needs_grad(const Tensor& input) {
  return input.defined() && with_current_history(input)->requires_grad;
}

/// Whether an op on these inputs must be recorded.
inline bool needs_graph(Inputs inputs) {
  return thread_state.modes.grad_enabled &&
         std::ranges::any_of(inputs, [](const Tensor* input) { return needs_grad(*input); });
}

/// Makes the node the producer of the differentiable ones among `outputs`, which are new tensors.
/// `operand` gives an input as the op used it, which may be in another layout.
void record(std::shared_ptr<Node>&& owner, Saves saves, Inputs inputs,
            FunctionRef<const ValuePtr&(size_t)> operand, std::span<const Tensor> outputs,
            std::span<const bool> differentiable);

template <class Op>
class OpNode final : public Node {
 public:
  explicit OpNode(Op op) : op_(std::move(op)) {}
  void gradient(Backward& backward) const override { op_.gradient(backward); }

 private:
  Op op_;
};

template <class Op>
std::shared_ptr<Node> make_node(const Op& op, const Needs& needs, Saves& saves) {
  if constexpr (requires { &Op::saves; }) saves = op.saves(needs);
  return make_recycled<OpNode<Op>>(op);
}

/// `record`, for inputs that were used as they are, and outputs that all have gradients if floats.
void record(std::shared_ptr<Node> node, Saves saves, Inputs inputs, const Tensors& outputs);

/// Records a computation that was made of unrecorded steps as one op, if it needs a gradient.
template <class Op>
void record_as_one(Op op, Saves saves, const Tensors& inputs, const Tensors& outputs) {
  const auto pointers = pointers_to(inputs);
  if (needs_graph(pointers))
    record(make_recycled<OpNode<Op>>(std::move(op)), saves, pointers, outputs);
}

/// What an op's gradient is given, and where it leaves its answers.
class Backward {
 public:
  Backward(const std::shared_ptr<Node>& node, std::span<Slot* const> slots,
           SmallVector<Tensor, 3> output_grads)
      : node_(node),
        slots_(slots),
        output_grads_(std::move(output_grads)),
        input_grads_(slots.size()) {}

  /// Undefined if none of the loss came through that output, which needs several outputs.
  [[nodiscard]] const Tensor& grad(size_t output = 0) const { return output_grads_[output]; }
  /// The same, for a gradient that may write to it if it is exclusive.
  Tensor take_grad() { return output_grads_[0].take(); }
  [[nodiscard]] size_t input_count() const { return slots_.size(); }
  [[nodiscard]] size_t output_count() const { return output_grads_.size(); }
  [[nodiscard]] bool needs(size_t input) const { return slots_[input] != nullptr; }
  [[nodiscard]] Slot& slot(size_t input) const { return *slots_[input]; }
  [[nodiscard]] const Layout& layout(size_t input) const {
    return node_->inputs[input].vertex->layout;
  }
  /// These are undefined unless the op saved them.
  [[nodiscard]] Tensor input(size_t index) const;
  [[nodiscard]] Tensor output(size_t index = 0) const;
  /// Whether the gradient is itself being recorded, so that fused kernels will not do.
  [[nodiscard]] static bool is_recorded() { return thread_state.modes.grad_enabled; }

  /// The engine sums it over broadcast dimensions, and gives it the input's dtype and layout.
  void set(size_t input, Tensor gradient) { input_grads_[input] = std::move(gradient); }
  /// Sets every gradient by differentiating another form of the op, a function of its saved inputs.
  void through(FunctionRef<Tensor(const Tensors&)> composite);

  SmallVector<Tensor, 3> take_input_grads() && { return std::move(input_grads_); }

 private:
  [[nodiscard]] ValuePtr saved(bool is_output, size_t index) const;

  const std::shared_ptr<Node>& node_;
  std::span<Slot* const> slots_;  // Null for an input that needs no gradient.
  SmallVector<Tensor, 3> output_grads_, input_grads_;
};

}  // namespace shardgrad::detail
