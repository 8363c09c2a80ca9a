#include "framework/dispatch/placement.h"

#include <algorithm>

#include "framework/communication/reshard.h"
#include "framework/sharding/reshard_plan.h"

namespace shardgrad::detail {
namespace {

std::string describe_with_mesh(const Layout& layout) {
  const Mesh& mesh = *layout.mapping.mesh;
  if (mesh.is_bare_device()) return describe(layout);
  return format("{} of {} from {}", describe(layout), mesh.handle(), mesh.devices[0]);
}

// A tensor on one CPU device may join those on any mesh or GPU.
const Mesh& mesh_of_op(const Rule& rule, const Operands& operands) {
  const Value* leader = nullptr;
  for (const Value* operand : operands) {
    if (operand != nullptr &&
        (leader == nullptr || (leader->mesh().is_bare_cpu() && !operand->mesh().is_bare_cpu()))) {
      leader = operand;
    }
  }
  if (leader == nullptr) return *rule.preferred.value_or(Mapping{&Mesh::of(cpu())}).mesh;
  const Mesh& mesh = leader->mesh();
  if (thread_state.tracer != nullptr) return mesh;  // The plan will move them anyway.
  for (const Value* operand : operands) {
    if (operand == nullptr || &operand->mesh() == &mesh) continue;
    if (!operand->mesh().is_bare_cpu() || mesh.is_bare_cpu()) {
      fail<ShardingError>("the operands are on different devices: {} and {}; move one with to()",
                          describe_with_mesh(leader->layout), describe_with_mesh(operand->layout));
    }
  }
  return rule.written > 0 ? operands[0]->mesh() : mesh;
}

bool all_have(const Operands& operands, const Mapping& mapping) {
  return std::ranges::all_of(operands, [&](const Value* operand) {
    return operand == nullptr || operand->layout.mapping == mapping;
  });
}

// For an op whose inputs are in place already, so that only the outputs need mappings.
Placed all_on(const Mapping& mapping, const Rule& rule) {
  Placed placed(*mapping.mesh);
  for (size_t i = 0; i < rule.outputs.size(); ++i) placed.choice.outputs.emplace_back(mapping);
  return placed;
}

// A Partial that has been reduced once is read as that copy.
ValuePtr as_reduced(const ValuePtr& value) {
  const Mapping& mapping = value->layout.mapping;
  if (!mapping.has(Use::partial)) return value;
  const auto parts = [](const Mapping& m) {
    return std::ranges::count_if(m.axes, &AxisUse::is_partial);
  };
  const ValuePtr copy = value->remembered();
  return copy && parts(copy->layout.mapping) < parts(mapping) ? copy : value;
}

// Operands that match element by element and are split alike have nothing to choose.
bool is_split_alike(const Rule& rule, const Operands& operands) {
  if (rule.outputs.size() != 1) return false;
  const Mapping& mapping = operands[0]->layout.mapping;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Value* operand = operands[i];
    if (operand == nullptr) continue;
    if (operand->layout.shape != rule.outputs[0].shape ||
        rule.inputs[i].factors != rule.outputs[0].factors || operand->storage->storage_axes != 0) {
      return false;
    }
  }
  const Factors& dims = rule.outputs[0].factors;
  return mapping.is_whole_or_split() && std::ranges::find(dims, kWhole) == dims.end();
}

// Outside a graph, arithmetic on tensors that lie alike, such as an optimizer's on a fully sharded
// parameter and its gradient, has no reason to gather anything.
bool is_update(const Rule& rule) {
  if (thread_state.grad_enabled) return false;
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

// Where the chooser should take an input to be: uploads and storage-only axes count as replicated.
InputSharding sharding_of(const Value& value, const Mesh& mesh, bool gathers_storage) {
  InputSharding found{&value.mesh() == &mesh ? value.layout.mapping : Mapping{&mesh},
                      value.storage->is_parameter};
  const unsigned storage_axes = gathers_storage ? value.storage->storage_axes.load() : 0;
  for (size_t axis = 0; storage_axes >> axis != 0; ++axis) {
    if ((storage_axes >> axis & 1U) != 0 && found.mapping.axes[axis].is_sharded()) {
      found.mapping.set(axis, Use::replicated);
    }
  }
  return found;
}

ValuePtr remembered_as(const Value& value, const Mapping& target) {
  const ValuePtr copy = value.remembered();
  return copy && copy->layout.mapping == target ? copy : nullptr;
}

void report(const Rule& rule, size_t input, const ReshardStep& step, const Mapping& remedy) {
  std::vector<std::string> layouts;
  for (const Rule::Input& operand : rule.inputs) {
    if (operand.layout != nullptr) layouts.push_back(describe(*operand.layout));
  }
  const std::string message = with_op_name(
      format("got {}, which needs an implicit {} of {} bytes along {}. To make it explicit, call "
             "to({}) on the {} operand",
             join(layouts, " and "), step.collective(), step.bytes,
             in_quotes(remedy.mesh->names[step.axis]),
             spelled_in_cpp(remedy, rank(rule.shape(input))), rule.shape(input)));
  if (thread_state.reshard_mode == ReshardMode::raise) throw ShardingError(message);
  warn(message);
}

// Runs before anything moves, so that an op that is refused has cost nothing.
void report_implicit_collectives(const Rule& rule, Effect effect, const Values& operands,
                                 std::span<const InputSharding> found, const Choice& choice) {
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i] || remembered_as(*operands[i], choice.inputs[i])) continue;
    // A single number, and a view of a fully sharded parameter, count as asked for.
    if (numel(rule.shape(i)) == 1) continue;
    if (effect == Effect::view && operands[i]->storage->storage_axes != 0) continue;
    const ReshardPlan plan = plan_reshard(rule.layout(i).on(found[i].mapping), choice.inputs[i]);
    for (const ReshardStep& step : plan.steps) {
      if (step.communicates()) report(rule, i, step, choice.inputs[i]);
    }
  }
  for (size_t axis = 0; axis < kMaxMeshAxes; ++axis) {
    if (choice.combine[axis] == Combine::sum) continue;
    const Layout result{rule.outputs[0].dtype, rule.outputs[0].shape, choice.outputs[0]};
    if (numel(result.shape) == 1 || !result.mapping.axes[axis].is_partial()) continue;
    Mapping whole = choice.inputs[0];
    whole.set(axis, Use::replicated);
    report(rule, 0, {ReshardStep::Kind::all_reduce, axis, {}, group_bytes(result, axis)}, whole);
  }
}

// Moves one operand, and tells the graph which tensor the collectives were for.
ValuePtr move_operand(const Tensor& input, const ValuePtr& value, const Mapping& target,
                      Sharing sharing) {
  std::vector<NodeCollective>& collectives = *thread_state.collectives;
  const size_t earlier = collectives.size();
  ValuePtr moved = reshard(value, target, sharing);
  for (size_t i = earlier; i < collectives.size(); ++i) collectives[i].operand = input.id();
  return moved;
}

// Whether two mappings of one mesh differ only along axes of one device.
bool same_shards(Mapping a, Mapping b) {
  for (size_t axis = 0; axis < a.mesh->axis_count(); ++axis) {
    if (a.mesh->axis_size(axis) > 1) continue;
    a.set(axis, Use::replicated);
    b.set(axis, Use::replicated);
  }
  return a == b;
}

ValuePtr move_implicitly(const Tensor& input, const ValuePtr& value, const Mapping& target,
                         Effect effect) {
  if (ValuePtr copy = remembered_as(*value, target)) return copy;
  if (&value->mesh() == target.mesh && same_shards(value->layout.mapping, target)) {
    const std::shared_ptr<Value> relabelled = view_of(*value, value->layout.on(target));
    relabelled->shards = value->shards;
    return relabelled;
  }
  // A view's kernel counts on row-major shards after a move.
  ValuePtr moved = move_operand(input, value, target,
                                effect == Effect::view ? Sharing::never : Sharing::allowed);
  moved->storage->is_parameter = value->storage->is_parameter.load();
  if (&value->mesh() == target.mesh && plan_reshard(value->layout, target).communicates()) {
    value->remember(moved);
  }
  return moved;
}

[[gnu::noinline]] Placed place_as_asked(const Rule& rule, const Mapping& target,
                                        const Tensor& input, const Value*& operand) {
  Placed placed = all_on(target, rule);
  if (thread_state.tracer != nullptr) return placed;
  // The result can be written to, so it is never shared with a remembered copy.
  const ValuePtr copy = remembered_as(*operand, target);
  const ValuePtr source = copy ? copy : as_reduced(value_of(input));
  operand = placed.operands.emplace_back(move_operand(input, source, target, Sharing::never)).get();
  return placed;
}

void move_to_choice(const Rule& rule, Effect effect, Inputs inputs, Placed& placed) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    ValuePtr& operand = placed.operands[i];
    const Mapping& target = placed.choice.inputs[i];
    if (!operand || operand->layout.mapping == target) continue;
    if (i < rule.written) {
      fail<ShardingError>("cannot write to both {} and {}", describe(rule.layout(0)),
                          describe(rule.layout(i)));
    }
    operand = move_implicitly(*inputs[i], operand, target, effect);
  }
}

Placed place_on(const Mesh& mesh, const Rule& rule, Effect effect, Inputs inputs) {
  const bool gathers_storage = effect == Effect::compute && rule.written == 0 && !is_update(rule);
  Placed placed(mesh);
  SmallVector<InputSharding, 4> found;
  for (const Tensor* input : inputs) {
    ValuePtr& operand = placed.operands.emplace_back(input->defined() ? value_of(*input) : nullptr);
    if (operand && !operand->layout.mapping.is_whole_or_split()) {
      check_known(operand->layout);
      operand = as_reduced(operand);
    }
    found.push_back(operand ? sharding_of(*operand, mesh, gathers_storage)
                            : InputSharding{{&mesh}});
  }
  placed.choice = choose(rule, mesh, found);
  if (thread_state.tracer != nullptr) return placed;
  if (thread_state.reshard_mode != ReshardMode::silent) {
    report_implicit_collectives(rule, effect, placed.operands, found, placed.choice);
  }
  move_to_choice(rule, effect, inputs, placed);
  return placed;
}

[[gnu::noinline]] Placed place_by_choice(Rule& rule, Effect effect, Inputs inputs,
                                         Operands& operands) {
  const Mesh& mesh = mesh_of_op(rule, operands);
  if (rule.preferred && rule.preferred->mesh != &mesh) rule.preferred.reset();
  const Mapping wish = rule.preferred.value_or(Mapping{&mesh});
  const bool in_place = operands.empty() || (wish.is_replicated() && all_have(operands, wish));
  Placed placed = in_place ? all_on(wish, rule) : place_on(mesh, rule, effect, inputs);
  for (size_t i = 0; i < placed.operands.size(); ++i) operands[i] = placed.operands[i].get();
  return placed;
}

}  // namespace

Placed place_operands(Rule& rule, Effect effect, Inputs inputs, Operands& operands) {
  if (!rule.preferred && !operands.empty() && operands[0] != nullptr) {
    const Mapping& mapping = operands[0]->layout.mapping;
    if (rule.keeps_layout || (all_have(operands, mapping) &&
                              (mapping.is_replicated() || is_split_alike(rule, operands)))) {
      return all_on(mapping, rule);
    }
  }
  if (effect == Effect::move && rule.preferred) {
    return place_as_asked(rule, *rule.preferred, *inputs[0], operands[0]);
  }
  return place_by_choice(rule, effect, inputs, operands);
}

}  // namespace shardgrad::detail
