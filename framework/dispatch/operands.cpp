#include "framework/dispatch/operands.h"

#include "framework/communication/agreement.h"
#include "framework/communication/reshard.h"
#include "framework/dispatch/prefetch.h"
#include "framework/dispatch/reshard_mode.h"
#include "framework/dispatch/sharded_parameters.h"
#include "framework/sharding/reshard_plan.h"
#include "framework/storage/copy_cache.h"

namespace shardgrad::detail {
namespace {

std::string describe_with_mesh(const Layout& layout) {
  const Mesh& mesh = *layout.mapping.mesh;
  if (mesh.is_bare_device()) return describe(layout);
  return format("{} of {} from {}", describe(layout), mesh.handle(), mesh.devices[0]);
}

const Mesh& mesh_of_op(const OpCall& call) {
  const Value* leader = nullptr;
  for (const Value* operand : call.operands) {
    if (operand != nullptr && (leader == nullptr || leader->mesh().may_join(operand->mesh()))) {
      leader = operand;
    }
  }
  if (leader == nullptr) return *call.rule.preferred.value_or(Mapping{&Mesh::of(cpu())}).mesh;
  const Mesh& mesh = leader->mesh();
  if (thread_state.modes.dry_run) return mesh;  // The plan will move them anyway.
  for (const Value* operand : call.operands) {
    if (operand == nullptr || &operand->mesh() == &mesh) continue;
    if (!operand->mesh().may_join(mesh)) {
      fail<ShardingError>("the operands are on different devices: {} and {}; move one with to()",
                          describe_with_mesh(leader->layout), describe_with_mesh(operand->layout));
    }
  }
  return mesh;
}

bool all_have(std::span<const Value* const> operands, const Mapping& mapping) {
  return std::ranges::all_of(operands, [&](const Value* operand) {
    return operand == nullptr || operand->layout.mapping == mapping;
  });
}

bool all_have_first_mapping(const OpCall& call) {
  return all_have(std::span(call.operands).subspan(1), call.operands[0]->layout.mapping);
}

// For an op whose inputs stay as they are, so that only the outputs need mappings.
void keep_all_on(OpCall& call, const Mapping& mapping) {
  call.mesh = mapping.mesh;
  for (size_t i = 0; i < call.rule.outputs.size(); ++i) call.choice.outputs.emplace_back(mapping);
}

// Outside a graph, arithmetic on tensors that lie alike, such as an optimizer's on a fully sharded
// parameter and its gradient, has no reason to gather anything.
bool is_optimizer_step(const Rule& rule) {
  if (thread_state.modes.grad_enabled) return false;
  const Rule::Input* first = nullptr;
  for (const Rule::Input& input : rule.inputs) {
    if (input.layout == nullptr || input.layout->shape.empty()) continue;
    if (first == nullptr) first = &input;
    if (input.factors != first->factors || input.layout->mapping != first->layout->mapping ||
        std::ranges::count(input.factors, kWhole) > 0) {
      return false;
    }
  }
  return true;
}

// Whether the op needs a fully sharded parameter whole.
bool gathers_parameters(const Rule& rule) {
  return !rule.keeps_partial && !rule.keeps_hints && !is_optimizer_step(rule);
}

// Operands that match element by element, and all have this mapping, have nothing to choose.
bool is_element_by_element(const OpCall& call, const Mapping& mapping) {
  const Rule& rule = call.rule;
  if (rule.outputs.size() != 1 || !(mapping.is_whole_or_split() || rule.keeps_partial))
    return false;
  const Rule::Output& output = rule.outputs[0];
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (!rule.has(i)) continue;
    if (rule.shape(i) != output.shape || rule.inputs[i].factors != output.factors ||
        (hints_of(*call.inputs[i]).fully_sharded_axes != 0 && gathers_parameters(rule))) {
      return false;
    }
  }
  return std::ranges::count(output.factors, kWhole) == 0;
}

// Where the chooser should take the inputs to be. A tensor from a bare CPU counts as
// replicated. So does a fully sharded axis, if the op `gathers` it.
SmallVector<InputSharding, 4> input_shardings(const OpCall& call, bool gathers) {
  SmallVector<InputSharding, 4> all;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    InputSharding& found = all.emplace_default();
    found.mapping.mesh = call.mesh;
    const Value* value = call.operands[i];
    if (value == nullptr) continue;
    if (!value->layout.mapping.is_whole_or_split()) check_known(value->layout);
    const ShardingHints hints = hints_of(*call.inputs[i]);
    found.is_parameter = hints.is_parameter;
    if (&value->mesh() == call.mesh) found.mapping = value->layout.mapping;
    if (gathers && hints.fully_sharded_axes != 0) {
      found.mapping = gathered_mapping(found.mapping, hints);
    }
  }
  return all;
}

[[gnu::noinline]] void choose_by_cost(OpCall& call) {
  Rule& rule = call.rule;
  const Mesh& mesh = *(call.mesh = &mesh_of_op(call));
  if (rule.preferred && rule.preferred->mesh != &mesh) rule.preferred.reset();
  const Mapping wish = rule.preferred.value_or(Mapping{&mesh});
  if (call.inputs.empty() || (wish.is_replicated() && all_have(call.operands, wish))) {
    return keep_all_on(call, wish);
  }
  const SmallVector<InputSharding, 4> found = input_shardings(call, gathers_parameters(rule));
  call.choice = choose(rule, mesh, found);
  if (thread_state.modes.reshard_mode != ReshardMode::silent)
    report_implicit_collectives(call, found);
}

// A parameter's copy would undo the saving of splitting it, and exposed memory changes unseen.
// On a mesh that spans processes all must decide alike, but only one may have taken a pointer. So
// there pointers are ignored: they come from local(), which is read-only.
bool may_cache(const OpCall& call, size_t input) {
  const Value& value = *call.operands[input];
  return !hints_of(*call.inputs[input]).is_parameter &&
         !(value.storage->is_shared_outside() && value.mesh().is_all_local());
}

ValuePtr plain_copy(const ValuePtr& value, const Mapping& target) {
  return reshard(value, target, Sharing::allowed);
}

ValuePtr cached_upload(const ValuePtr& value, const Mapping& target) {
  const bool is_cached = value->mesh().is_bare_cpu() && !value->storage->is_shared_outside();
  if (ValuePtr copy =
          is_cached ? find_copy(*value, value->layout.dtype, target, Keep::as_upload) : nullptr) {
    check_same_data(*target.mesh, value);  // Other processes may be uploading theirs anew.
    return copy;
  }
  ValuePtr copy = plain_copy(value, target);
  if (is_cached) add_copy(*value, copy, Keep::as_upload);
  return copy;
}

// An expanded tensor travels without its repeats, unless each device would then get more of it.
ValuePtr sent_once(const ValuePtr& value, const Mapping& target, decltype(plain_copy) send) {
  const ValuePtr distinct = without_repeats(value);
  if (distinct->layout.shape == value->layout.shape) return send(value, target);
  Mapping unsplit = target;
  for (size_t axis = 0; axis < target.mesh->axis_count(); ++axis) {
    const AxisUse& use = target.axes[axis];
    if (use.is_sharded() && distinct->layout.shape[use.dim] != value->layout.shape[use.dim])
      unsplit.set(axis, Use::replicated);
  }
  if (numel(distinct->layout.on(unsplit).local_shape(0)) >
      numel(value->layout.on(target).local_shape(0)))
    return send(value, target);
  const ValuePtr arrived = send(distinct, unsplit);
  const std::shared_ptr<Value> expanded = view_of(*arrived, distinct->layout.on(target));
  expanded->shards = arrived->shards;
  repeat_like(*expanded, *value);
  return expanded;
}

ValuePtr resharded_operand(const OpCall& call, size_t input, const Mapping& target) {
  const ValuePtr& value = call.operand(input);
  const bool changes_mesh = &value->mesh() != target.mesh;
  if (!changes_mesh && !plan_reshard(value->layout, target).communicates()) {
    return reshard(value, target, Sharing::allowed);
  }
  const CollectivesFor note(*call.inputs[input]);
  if (changes_mesh) return upload(value, target);
  if (const ShardingHints hints = hints_of(*call.inputs[input]); hints.fully_sharded_axes != 0) {
    // A bias that joins a Partial is gathered like any other parameter, and then becomes a part.
    if (ValuePtr whole = prefetched(value, hints, target.reduced())) {
      return target.has(Use::partial) ? reshard(whole, target, Sharing::allowed) : whole;
    }
  }
  if (const ValuePtr cached = cached_source(call, input, target)) {
    return reshard(cached, target, Sharing::allowed);
  }
  ValuePtr copy = sent_once(value, target, plain_copy);
  if (may_cache(call, input)) add_copy(*value, copy, Keep::briefly);
  return copy;
}

}  // namespace

void choose_layouts(OpCall& call) {
  if (!call.rule.preferred && !call.inputs.empty() && call.operands[0] != nullptr) {
    const Mapping& mapping = call.operands[0]->layout.mapping;
    if (!mapping.mesh->is_bare_device()) age_copies(*mapping.mesh);
    if (all_have_first_mapping(call) &&
        (mapping.is_replicated() || is_element_by_element(call, mapping))) {
      return keep_all_on(call, mapping);
    }
  }
  choose_by_cost(call);
}

void follow_target(OpCall& call) {
  const Mapping& target = call.operands[0]->layout.mapping;
  if (!target.mesh->is_bare_device()) age_copies(*target.mesh);
  if (target.is_replicated() && all_have_first_mapping(call)) return;
  static_cast<void>(mesh_of_op(call));  // Refuses a mix of devices.
  call.choice = follow_first_input(call.rule, target);
  const SmallVector<InputSharding, 4> found = input_shardings(call, false);
  if (thread_state.modes.reshard_mode != ReshardMode::silent)
    report_implicit_collectives(call, found);
}

void reshard_operands(OpCall& call) {
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const Mapping& target = call.choice.inputs[i];
    if (call.operands[i] == nullptr || call.operands[i]->layout.mapping == target) continue;
    call.replace_operand(i, resharded_operand(call, i, target));
  }
}

ValuePtr upload(const ValuePtr& value, const Mapping& target) {
  return sent_once(value, target, cached_upload);
}

ValuePtr cached_source(const OpCall& call, size_t input, const Mapping& target) {
  const Value& value = *call.operands[input];
  if (&value.mesh() != target.mesh || !may_cache(call, input)) return nullptr;
  for (const Mapping& mapping : {target, value.layout.mapping.reduced()}) {
    ValuePtr copy = find_copy(value, value.layout.dtype, mapping, Keep::briefly);
    if (copy && !plan_reshard(copy->layout, target).communicates()) return copy;
  }
  return nullptr;
}

bool have_same_shards(Mapping a, Mapping b) {
  for (size_t axis = 0; axis < a.mesh->axis_count(); ++axis) {
    if (a.mesh->axis_size(axis) > 1) continue;
    a.set(axis, Use::replicated);
    b.set(axis, Use::replicated);
  }
  return a == b;
}

}  // namespace shardgrad::detail
