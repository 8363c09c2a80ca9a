// The path of every op: rule, choose layouts, reshard inputs, run the kernel on each shard, record.
//
// An op is a struct of attributes, with:
//
//   name                                    For errors, logs and charts.
//   void rule(Rule&) const;                 How its dimensions relate.
//   void kernel(const KernelCall&) const;   Its work on one position's shards.
//   auto attributes() const;                Ties the members that its result depends on, if any.
//                                           They must be the same in every process.
//
// and optionally:
//
//   static constexpr Effect effect;         If it does not simply compute new tensors.
//   static constexpr bool keeps_values;     If only the layout or the memory is new.
//   void gradient(Backward&) const;         Written in ops, on global tensors.
//   Saves saves(const Needs&) const;        What the gradient reads.
#pragma once

#include <span>

#include "backends/api/backend.h"
#include "framework/context/digest.h"
#include "framework/context/thread_state.h"
#include "framework/graph/accumulator.h"
#include "framework/graph/graph.h"
#include "framework/sharding/rule.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {

enum class Effect : uint8_t {
  compute,  // The kernel fills new outputs, or writes to the inputs that the rule marks.
  convert,  // The same, but an output made of a parameter still counts as that parameter.
  view,     // The kernel points each output into the first input's memory.
  move,     // There is no kernel: the output is the input, in the rule's preferred layout.
};

/// What a kernel sees of one mesh position.
class KernelCall {
 public:
  KernelCall(std::span<const Value* const> inputs, std::span<const std::shared_ptr<Value>> outputs,
             const Mesh& mesh, size_t shard, bool accumulates = false)
      : inputs_(inputs), outputs_(outputs), mesh_(mesh), shard_(shard), accumulates_(accumulates) {}

  [[nodiscard]] Backend& backend() const { return device().backend(); }
  [[nodiscard]] LocalDevice& device() const { return mesh_.device_of(shard_); }

  [[nodiscard]] const Strided& in(size_t i) const { return inputs_[i]->shards[shard_]; }
  /// Null if that input was left out.
  [[nodiscard]] const Strided* optional_in(size_t i) const {
    return inputs_[i] != nullptr ? &in(i) : nullptr;
  }
  /// A view's kernel finds the shape here, and assigns the rest.
  [[nodiscard]] Strided& out(size_t i = 0) const { return outputs_[i]->shards[shard_]; }

  /// Whether the output holds a sum that the kernel must add to: see `add_gradient`.
  [[nodiscard]] bool accumulates() const { return accumulates_; }

  [[nodiscard]] const Layout& in_layout(size_t i) const { return inputs_[i]->layout; }
  [[nodiscard]] const Layout& out_layout(size_t i = 0) const { return outputs_[i]->layout; }
  /// Where this position's shard lies in the whole tensor.
  [[nodiscard]] Range range(const Layout& layout, int64_t dim) const {
    return layout.range(dim, mesh_.local_positions[shard_]);
  }
  /// Numbers the shard's elements by these strides over the whole tensor.
  [[nodiscard]] GlobalIndex global_index(const Layout& layout, const Shape& strides) const;

 private:
  std::span<const Value* const> inputs_;
  std::span<const std::shared_ptr<Value>> outputs_;
  const Mesh& mesh_;
  size_t shard_;
  bool accumulates_;
};

/// An op with its type erased: a static description, and a pointer to its attributes.
struct OpType {
  Effect effect;
  void (*rule)(const void* op, Rule& rule);
  void (*kernel)(const void* op, const KernelCall& call);
  /// Nothing if the output is the input's values.
  std::optional<Digest> (*digest)(const void* op);
  /// Null if the op has no gradient.
  std::shared_ptr<Node> (*make_node)(const void* op, const Needs& needs, Saves& saves);
};

using Outputs = SmallVector<Tensor, 3>;

Outputs dispatch(std::string_view name, const OpType& type, const void* op, Inputs inputs,
                 Accumulator* accumulator = nullptr);

/// Told of each op while `plan_sharding` runs.
class Tracer {
 public:
  virtual ~Tracer() = default;
  virtual void on_op(const Rule& rule, Effect effect, Inputs inputs,
                     std::span<const Tensor> outputs) = 0;
  /// `result` is `given` in the layout that the program asked for.
  virtual void on_annotation(const Tensor& given, const Tensor& result) = 0;
};

template <class Op>
std::optional<Digest> digest_of(const Op& op) {
  if constexpr (requires { Op::keeps_values; }) {
    return std::nullopt;
  } else if constexpr (std::is_empty_v<Op>) {
    return Digest(op.name);
  } else {
    return Digest(op.name, op.attributes());
  }
}

template <class Op>
constexpr OpType describe_op() {
  OpType type{Effect::compute,
              [](const void* op, Rule& rule) { static_cast<const Op*>(op)->rule(rule); }, nullptr,
              [](const void* op) { return digest_of(*static_cast<const Op*>(op)); }, nullptr};
  if constexpr (requires { Op::effect; }) type.effect = Op::effect;
  if constexpr (requires { &Op::kernel; }) {
    type.kernel = [](const void* op, const KernelCall& call) {
      static_cast<const Op*>(op)->kernel(call);
    };
  }
  if constexpr (requires { &Op::gradient; }) {
    type.make_node = [](const void* op, const Needs& needs, Saves& saves) {
      return make_node(*static_cast<const Op*>(op), needs, saves);
    };
  }
  return type;
}

template <class Op>
inline constexpr OpType kOpType = describe_op<Op>();

template <class Op>
Outputs run_many(const Op& op, Inputs inputs) {
  return dispatch(op.name, kOpType<Op>, &op, inputs);
}

template <class Op, std::same_as<Tensor>... T>
Outputs run_many(const Op& op, const T&... inputs) {
  const std::array<const Tensor*, sizeof...(T)> pointers{&inputs...};
  return run_many(op, Inputs(pointers));
}

/// Runs an op and gives its first output.
template <class Op, class... Args>
Tensor run(const Op& op, const Args&... inputs) {
  return std::move(run_many(op, inputs...)[0]);
}

/// As `backward.set(input, run(op, operands...))`, for an op whose kernel can add to its output. If
/// part of that gradient is there already, this spares a tensor and a pass.
template <class Op, std::same_as<Tensor>... T>
void add_gradient(Backward& backward, size_t input, const Op& op, const T&... operands) {
  const std::array<const Tensor*, sizeof...(T)> pointers{&operands...};
  Accumulator accumulator(backward.slot(input));
  Outputs outputs = dispatch(op.name, kOpType<Op>, &op, pointers, &accumulator);
  if (!accumulator.has_lent()) backward.set(input, outputs[0].take());
}

}  // namespace shardgrad::detail
