// The path of an op that makes new tensors. `OpCall::run` applies its rule. Then: choose layouts,
// reshard the operands, run the kernel on each shard, and record the op for backward.
#include "framework/communication/lineage.h"
#include "framework/communication/reshard.h"
#include "framework/dispatch/operands.h"
#include "framework/dispatch/recorded_op.h"
#include "framework/dispatch/ring.h"

namespace shardgrad::detail {
namespace {

std::shared_ptr<Value> allocate_output(const OpCall& call, size_t index) {
  const Rule::Output& output = call.rule.outputs[index];
  const Mapping& mapping = call.choice.outputs[index];
  if (!output.laid_like || output.shape.size() < 2) {
    return allocate(output.dtype, output.shape, mapping, output.memory_order,
                    output.feeds_products);
  }
  const Value& model = *TensorImpl::of(*call.inputs[*output.laid_like])->value;
  return allocate(output.dtype, output.shape, mapping, model.memory_order(),
                  output.feeds_products || model.has_padded_rows());
}

// Only a sum can stay pending, and that of a 0-d result does not, so that reading a loss is free.
void reduce_at_once(std::shared_ptr<Value>& result, const Choice& choice) {
  for (size_t axis = 0; axis < result->mesh().axis_count(); ++axis) {
    if (!result->layout.mapping.axes[axis].is_partial()) continue;
    if (choice.combine[axis] == Combine::sum && !result->layout.shape.empty()) continue;
    AllReduce({&result, 1}, axis, choice.combine[axis]).wait();
  }
}

Results allocate_and_run(const OpCall& call, Accumulator* accumulator) {
  Results results;
  if (accumulator != nullptr) {
    const Rule::Output& output = call.rule.outputs[0];
    if (auto sum = accumulator->claim({output.dtype, output.shape, call.choice.outputs[0]})) {
      results.push_back(std::move(sum));
      call.run_kernel(results, true);
      return results;
    }
  }
  for (size_t i = 0; i < call.rule.outputs.size(); ++i) results.push_back(allocate_output(call, i));
  call.rule.ring ? run_in_ring(call, results) : call.run_kernel(results);
  return results;
}

Results place_and_run(OpCall& call, Accumulator* accumulator) {
  choose_layouts(call);
  const bool is_fast_path = call.choice.keeps_inputs();
  if (!is_fast_path) reshard_operands(call);
  Results results = allocate_and_run(call, accumulator);
  if (call.mesh->is_meta()) record_results(call, results);
  if (!call.mesh->is_all_local()) {
    const uint64_t lineage = call.lineage();
    // The kernel may have added to a gradient's running sum.
    for (const auto& result : results) set_lineage(*result, lineage + lineage_of(*result));
  }
  if (!is_fast_path) {
    for (std::shared_ptr<Value>& result : results) reduce_at_once(result, call.choice);
  }
  return results;
}

Tensor as_tensor(const OpCall& call, std::shared_ptr<Value>& result) {
  return TensorImpl::make(std::move(result),
                          call.rule.keeps_hints ? hints_of(*call.inputs[0]) : ShardingHints());
}

void finish(const OpCall& call, std::span<const Tensor> outputs) {
  call.report(0, outputs, true);
  call.record(outputs);
}

Outputs all_outputs(const OpCall& call, Results& results) {
  Outputs outputs;
  for (std::shared_ptr<Value>& result : results) outputs.push_back(as_tensor(call, result));
  finish(call, outputs);
  return outputs;
}

// Most ops have one, and a list to hold it would take a twentieth of a small op's time.
Tensor only_output(const OpCall& call, Results& results) {
  Tensor output = as_tensor(call, results[0]);
  finish(call, {&output, 1});
  return output;
}

}  // namespace

Outputs dispatch_compute_all(const AnyOp& op, Inputs inputs) {
  OpCall call(op, inputs);
  return call.run([&] {
    Results results = place_and_run(call, nullptr);
    return all_outputs(call, results);
  });
}

[[gnu::flatten]] Tensor dispatch_compute(const AnyOp& op, Inputs inputs, Accumulator* accumulator) {
  OpCall call(op, inputs);
  return call.run([&] {
    Results results = place_and_run(call, accumulator);
    return results.size() == 1 ? only_output(call, results) : all_outputs(call, results)[0].take();
  });
}

}  // namespace shardgrad::detail
