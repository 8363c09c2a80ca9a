#include "framework/dispatch/op_call.h"

#include "framework/communication/lineage.h"
#include "framework/communication/processes.h"
#include "framework/communication/transfer.h"
#include "framework/dispatch/prefetch.h"
#include "framework/dispatch/reshard_mode.h"

namespace shardgrad::detail {
namespace {

// What a dry run uses in place of a real value, so that it reads and changes nothing. The reverse
// is an error.
ValuePtr stand_in_for(const ValuePtr& value) {
  if (value->mesh().is_dry_run()) check_has_values(value->layout);
  const Layout distinct = without_repeats(value)->layout;
  const Mapping mapping{&value->mesh().for_dry_run(), distinct.mapping.axes};
  const std::shared_ptr<Value> stand_in = allocate(distinct.on(mapping));
  repeat_like(*stand_in, *value);
  stand_in->read_only = value->read_only;
  return stand_in;
}

}  // namespace

const Value& OpCall::refreshed_or_stand_in(const Tensor& input) {
  const ValuePtr& own = TensorImpl::of(input)->value;
  if (own->storage->links) report_mirror_collectives(*own, false);
  const bool is_replaced = thread_state.modes.dry_run != own->mesh().is_dry_run();
  return is_replaced ? *replacements_.emplace_back(stand_in_for(own)) : *value_of(input);
}

// The op's mesh has not been chosen yet, but it is one of these.
void OpCall::tell_of_start() const {
  SmallVector<const Mesh*, 4> meshes;
  const auto tell = [&](const Mesh* mesh) {
    if (std::ranges::count(meshes, mesh) > 0) return;
    meshes.push_back(mesh);
    for (size_t shard = 0; shard < mesh->local_positions.size(); ++shard) {
      for_each_observer([&](Observer& each) { each.on_start(mesh->device_of(shard)); });
    }
  };
  if (rule.preferred) tell(rule.preferred->mesh);
  for (const Value* operand : operands) {
    if (operand != nullptr) tell(&operand->mesh());
  }
}

const ValuePtr& OpCall::operand(size_t i) const {
  const ValuePtr& own = TensorImpl::of(*inputs[i])->value;
  if (own.get() == operands[i]) return own;
  const ValuePtr* latest = replacements_.end() - 1;
  while (latest->get() != operands[i]) --latest;
  return *latest;
}

void OpCall::replace_operand(size_t i, ValuePtr value) {
  operands[i] = replacements_.emplace_back(std::move(value)).get();
}

void OpCall::run_kernel_on_any_mesh(const Results& results, bool accumulates) const {
  const auto run_at = [&](int64_t shard) {
    op.type.kernel(op.attributes, KernelCall(operands, results, *mesh, shard, accumulates));
  };
  if (!mesh->is_all_local()) [[unlikely]]
    report_queued_failure(*mesh, results.empty() || accumulates);
  const auto count = std::ssize(mesh->local_positions);
  if (count == 1) return run_at(0);
  if (count == 0) return;
  int64_t work = 0;
  for (const Value* value : operands) work += value != nullptr ? value->shards[0].numel() : 0;
  for (const std::shared_ptr<Value>& result : results) work += result->shards[0].numel();
  mesh->backend().launch_each(count, work * count, run_at);
}

uint64_t OpCall::lineage() const {
  SmallVector<uint64_t, 4> sources;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (operands[i] == nullptr) continue;
    // A tensor from another mesh got its lineage as it was transferred.
    const Value& input = *TensorImpl::of(*inputs[i])->value;
    sources.push_back(lineage_of(&input.mesh() == mesh ? input : *operands[i]));
  }
  const std::optional<Digest> digest = op.type.digest(op.attributes);
  return digest ? lineage_after(*digest, sources) : sources[0];
}

void OpCall::tell_observers(size_t written, std::span<const Tensor> outputs,
                            bool touches_memory) const {
  int64_t bytes = 0;
  for (const Value* value : operands) bytes += value != nullptr ? value->local_bytes() : 0;
  for (const Tensor& output : outputs) bytes += TensorImpl::of(output)->value->local_bytes();
  SmallVector<const Value*, 4> read;
  SmallVector<const Value*, 4> changed;
  for (size_t i = 0; touches_memory && i < inputs.size(); ++i) {
    read.push_back(inputs[i]->defined() ? TensorImpl::of(*inputs[i])->value.get() : nullptr);
    if (i < written) changed.push_back(read.back());
  }
  for (size_t i = 0; touches_memory && i < outputs.size(); ++i) {
    changed.push_back(TensorImpl::of(outputs[i])->value.get());
  }
  const auto digest = [&] { return op.type.digest(op.attributes); };
  for_each_observer([&](Observer& each) {
    each.on_op({inputs, written, outputs, digest, op.type.rule != nullptr ? &rule : nullptr});
    each.on_work({op.name, *mesh, start_ns_, touches_memory ? bytes : 0, read, changed});
  });
}

void OpCall::add_node(std::span<const Tensor> outputs) const {
  SmallVector<bool, 4> differentiable;
  bool any = false;
  for (size_t i = 0; i < outputs.size(); ++i) {
    any |= differentiable.emplace_back(is_floating_point(layout_of(outputs[i]).dtype) &&
                                       (op.type.rule == nullptr || rule.outputs[i].differentiable));
  }
  if (!any) return;
  Needs needs;
  for (const Tensor* input : inputs) needs.push_back(needs_grad(*input));
  Saves saves;
  std::shared_ptr<Node> node = op.type.make_node(op.attributes, needs, saves);
  const auto as_used = [&](size_t i) -> const ValuePtr& { return operand(i); };
  detail::record(std::move(node), saves, inputs, as_used, outputs, differentiable);
}

// The other processes may have no error, and be on their way to a collective.
void OpCall::report_failure(const std::exception& error) const {
  const Mesh* shared = rule.preferred ? rule.preferred->mesh : nullptr;
  for (const Rule::Input& input : rule.inputs) {
    if (input.layout != nullptr && !input.layout->mapping.mesh->is_all_local()) {
      shared = input.layout->mapping.mesh;
    }
  }
  if (thread_state.modes.dry_run) return;
  if (shared != nullptr) detail::report_failure(*shared, error);
  forget_prefetched(shared);
}

}  // namespace shardgrad::detail
