// One op on its way through dispatch, and the stages that all four paths share.
#pragma once

#include "framework/dispatch/dispatch.h"
#include "framework/sharding/choice.h"

namespace shardgrad::detail {

using Results = SmallVector<std::shared_ptr<Value>, 3>;

class OpCall {
 public:
  OpCall(const AnyOp& called, Inputs given) : op(called), inputs(given), scope_(called.name) {}

  /// Collects the operands, applies the op's rule, and runs the rest of the path.
  template <class Path>
  auto run(const Path& path) {
    try {
      begin();
      return path();
    } catch (const std::exception& error) {
      report_failure(error);
      throw;
    }
  }

  /// The owner of `operands[i]`.
  [[nodiscard]] const ValuePtr& operand(size_t i) const;
  void replace_operand(size_t i, ValuePtr value);

  /// On each local position.
  void run_kernel(const Results& results, bool accumulates = false) const {
    if (!mesh->is_all_local() || mesh->local_positions.size() != 1) {
      return run_kernel_on_any_mesh(results, accumulates);
    }
    op.type.kernel(op.attributes, KernelCall(operands, results, *mesh, 0, accumulates));
  }

  /// Of what the op has made or written, from its inputs'. Only meshes that span processes need it.
  [[nodiscard]] uint64_t lineage() const;

  /// Tells the observers what the op has made or written, and how many bytes it touched.
  void report(size_t written, std::span<const Tensor> outputs, bool touches_memory) const {
    if (is_observed()) tell_observers(written, outputs, touches_memory);
  }
  /// Adds the op to the graph, if an input needs a gradient.
  void record(std::span<const Tensor> outputs) const {
    if (op.type.make_node != nullptr && needs_graph(inputs)) add_node(outputs);
  }

  const AnyOp& op;
  const Inputs inputs;
  Rule rule;
  /// What the kernel reads: each input's value, or a moved copy. Null for one that was left out.
  SmallVector<const Value*, 4> operands;

  // These two are set by operands.h.
  const Mesh* mesh = nullptr;
  Choice choice;

 private:
  void begin() {
    for (const Tensor* input : inputs) {
      const Value* value = input->defined() ? TensorImpl::of(*input)->value.get() : nullptr;
      if (value != nullptr &&
          (value->storage->links || thread_state.modes.dry_run != value->mesh().is_dry_run())) {
        value = &refreshed_or_stand_in(*input);
      }
      operands.push_back(value);
      rule.inputs.emplace_back(value != nullptr ? &value->layout : nullptr);
    }
    if (op.type.rule != nullptr) op.type.rule(op.attributes, rule);
    if (is_observed()) tell_of_start();
  }
  /// A mirror is refreshed, and a dry run gets a stand-in.
  const Value& refreshed_or_stand_in(const Tensor& input);
  void tell_of_start() const;
  void run_kernel_on_any_mesh(const Results& results, bool accumulates) const;
  void report_failure(const std::exception& error) const;
  void tell_observers(size_t written, std::span<const Tensor> outputs, bool touches_memory) const;
  void add_node(std::span<const Tensor> outputs) const;

  OpScope scope_;
  int64_t start_ns_ = is_observed() ? now_ns() : 0;
  SmallVector<ValuePtr, 4> replacements_;
};

}  // namespace shardgrad::detail
