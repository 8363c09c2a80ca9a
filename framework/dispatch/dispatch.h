// How to write an op, and the four ways to run one:
//
//   compute(op, inputs...)         Makes new tensors.
//   view(op, x)                    Makes a tensor that shares x's elements.
//   write(op, count, inputs...)    Changes the first `count` inputs.
//   move(name, x, mapping)         Makes a copy in another layout.
//
// An op is a struct of attributes, which it owns if it has a rule, since it may run later. It has:
//
//   name                                    For errors, logs and charts.
//   void rule(Rule&) const;                 How its dimensions relate. A write may have none, and
//                                           then gets each input's shard as it is.
//   void kernel(const KernelCall&) const;   Its work on one position's shards. A view has instead:
//   optional<Strided> view(const Strided&, const Shape& result) const;
//                                           Nothing if those strides allow none.
//   auto attributes() const;                Ties the members that its result depends on, if any.
//                                           They must be the same in every process.
//
// and optionally:
//
//   static constexpr bool keeps_values;     If only the layout or the memory is new.
//   static constexpr bool overwrites;       If it is a write that does not read its target.
//   Span span;                              If it is a view of just that span.
//   void gradient(Backward&) const;         Written in ops, on global tensors.
//   Saves saves(const Needs&) const;        What the gradient reads.
//   static void merge(totals, tile);        If its rule has a ring whose tiles are not just added
//                                           up. Both are spans of arrays, and totals start at 0.
#pragma once

#include "framework/dispatch/kernel_call.h"
#include "framework/graph/accumulator.h"
#include "framework/graph/views.h"
#include "framework/sharding/rule.h"

namespace shardgrad::detail {

/// The members of an op's type, for a pointer to one. Those that it lacks are null.
struct OpType {
  void (*rule)(const void* op, Rule& rule);
  void (*kernel)(const void* op, const KernelCall& call);
  /// Nothing if the output is the input's values.
  std::optional<Digest> (*digest)(const void* op);
  std::shared_ptr<Node> (*make_node)(const void* op, const Needs& needs, Saves& saves);

  std::optional<Strided> (*view)(const void* op, const Strided& base, const Shape& result);
  const Span& (*span)(const void* op);
  std::shared_ptr<ViewStep> (*make_step)(const void* op, const Layout& result);

  /// For one that has a rule and a kernel, so that a record can keep it: see recorded_op.h.
  std::shared_ptr<const void> (*copy)(const void* op);
  bool overwrites;

  void (*merge)(std::span<const Strided> totals, std::span<const Strided> tile);
};

/// An op with its type erased, so that the paths are compiled once.
struct AnyOp {
  std::string_view name;
  const OpType& type;
  const void* attributes;
};

using Outputs = SmallVector<Tensor, 3>;

Outputs dispatch_compute_all(const AnyOp& op, Inputs inputs);
Tensor dispatch_compute(const AnyOp& op, Inputs inputs, Accumulator* accumulator = nullptr);
/// Unless `is_recorded`, the caller must record it.
Tensor dispatch_view(const AnyOp& op, const Tensor& x, bool is_recorded = true);
/// Autograd does not see it: primitives/writes.h has those that it records.
void dispatch_write(const AnyOp& op, size_t written, Inputs inputs);

/// A row-major copy in a resolved mapping, even if there is nothing to move.
Tensor move(std::string_view name, const Tensor& x, const Mapping& target);

template <class Op>
Tensor view(const Op& op, const Tensor& x);

template <class Op>
class OpStep final : public ViewStep {
 public:
  OpStep(Op op, const Layout& result) : ViewStep(Op::name, result), op_(std::move(op)) {}
  [[nodiscard]] Tensor apply(const Tensor& x) const override { return view(op_, x); }
  [[nodiscard]] std::shared_ptr<Node> make_node() const override {
    return make_recycled<OpNode<Op>>(op_);
  }

 private:
  Op op_;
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
  using Self = const Op*;
  OpType type{.digest = [](const void* op) { return digest_of(*static_cast<Self>(op)); }};
  if constexpr (requires { &Op::rule; }) {
    type.rule = [](const void* op, Rule& rule) { static_cast<Self>(op)->rule(rule); };
  }
  if constexpr (requires { &Op::kernel; }) {
    type.kernel = [](const void* op, const KernelCall& call) {
      static_cast<Self>(op)->kernel(call);
    };
  }
  if constexpr (requires { &Op::rule; } && requires { &Op::kernel; }) {
    type.copy = [](const void* op) {
      // With a deleter, so that all ops share one kind of control block.
      void (*const destroy)(const void*) = [](const void* own) { delete static_cast<Self>(own); };
      return std::shared_ptr<const void>(static_cast<const void*>(new Op(*static_cast<Self>(op))),
                                         destroy);
    };
    type.overwrites = requires { Op::overwrites; };
  }
  if constexpr (requires { &Op::merge; }) type.merge = Op::merge;
  if constexpr (requires { &Op::gradient; }) {
    type.make_node = [](const void* op, const Needs& needs, Saves& saves) {
      return make_node(*static_cast<Self>(op), needs, saves);
    };
  }
  if constexpr (requires { &Op::view; }) {
    type.view = [](const void* op, const Strided& base,
                   const Shape& result) -> std::optional<Strided> {
      return static_cast<Self>(op)->view(base, result);
    };
    type.make_step = [](const void* op, const Layout& result) -> std::shared_ptr<ViewStep> {
      return make_recycled<OpStep<Op>>(*static_cast<Self>(op), result);
    };
    if constexpr (requires { &Op::span; }) {
      type.span = [](const void* op) -> const Span& { return static_cast<Self>(op)->span; };
    }
  }
  return type;
}

template <class Op>
AnyOp erased(const Op& op) {
  static constexpr OpType kType = describe_op<Op>();
  return {op.name, kType, &op};
}

template <class Op>
Outputs compute_all(const Op& op, Inputs inputs) {
  return dispatch_compute_all(erased(op), inputs);
}

template <class Op, std::same_as<Tensor>... T>
Outputs compute_all(const Op& op, const T&... inputs) {
  return compute_all(op, Inputs(std::array<const Tensor*, sizeof...(T)>{&inputs...}));
}

/// Gives just the first output.
template <class Op>
Tensor compute(const Op& op, Inputs inputs) {
  return dispatch_compute(erased(op), inputs);
}

template <class Op, std::same_as<Tensor>... T>
Tensor compute(const Op& op, const T&... inputs) {
  return compute(op, Inputs(std::array<const Tensor*, sizeof...(T)>{&inputs...}));
}

template <class Op>
Tensor view(const Op& op, const Tensor& x) {
  return dispatch_view(erased(op), x);
}

template <class Op, std::same_as<Tensor>... T>
void write(const Op& op, size_t count, const T&... inputs) {
  dispatch_write(erased(op), count, std::array{&inputs...});
}

/// As `backward.set(input, compute(op, operands...))`, for an op whose kernel can add to its
/// output. If part of that gradient is there already, this spares a tensor and a pass.
template <class Op, std::same_as<Tensor>... T>
void add_gradient(Backward& backward, size_t input, const Op& op, const T&... operands) {
  Accumulator accumulator(backward.slot(input));
  Tensor part = dispatch_compute(erased(op), std::array{&operands...}, &accumulator);
  if (!accumulator.has_lent()) backward.set(input, std::move(part));
}

/// For an op that changes only the dtype or the layout, which the engine gives back to a gradient.
struct PassesGradient {
  static void gradient(Backward& backward) {
    for (size_t i = 0; i < backward.input_count(); ++i) backward.set(i, backward.grad());
  }
};

}  // namespace shardgrad::detail
