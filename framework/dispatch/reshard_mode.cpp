#include "framework/dispatch/reshard_mode.h"

#include "framework/sharding/reshard_plan.h"

namespace shardgrad::detail {
namespace {

void raise_or_warn(const std::string& message) {
  if (thread_state.modes.reshard_mode == ReshardMode::raise) throw ShardingError(message);
  warn(message);
}

bool communicates(const Value& mirror, bool is_written) {
  if (!mirror.storage->links) return false;
  return std::ranges::any_of(mirror.storage->links->all, [&](const MirrorLink& link) {
    const Layout& base = link.base->layout;
    if (numel(link.layout.shape) == 1 || base.mapping.mesh != link.layout.mapping.mesh)
      return false;
    const ReshardPlan plan = is_written ? plan_reshard(link.layout, base.mapping)
                                        : plan_reshard(base, link.layout.mapping);
    return plan.communicates() || communicates(*link.base, is_written);
  });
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
  raise_or_warn(message);
}

}  // namespace

void report_mirror_collectives(const Value& mirror, bool is_written) {
  if (thread_state.modes.reshard_mode == ReshardMode::silent) return;
  if (!(is_written || is_stale(mirror)) || !communicates(mirror, is_written)) return;
  raise_or_warn(with_op_name(format(
      "got {}, a view whose data had to move, which needs an implicit collective to {}. To "
      "make it explicit, call to() on its base, and take the view of that",
      describe(mirror.layout), is_written ? "write to its base" : "see a write to its base")));
}

void report_implicit_collectives(const OpCall& call, std::span<const InputSharding> found) {
  const Rule& rule = call.rule;
  const Choice& choice = call.choice;
  for (size_t i = 0; i < found.size(); ++i) {
    // A single number, and a view of a fully sharded parameter, count as asked for.
    if (!rule.has(i) || numel(rule.shape(i)) == 1) continue;
    if (rule.keeps_hints && hints_of(*call.inputs[i]).fully_sharded_axes != 0) continue;
    const ReshardPlan plan = plan_reshard(rule.layout(i).on(found[i].mapping), choice.inputs[i]);
    for (const ReshardStep& step : plan.steps) {
      if (step.communicates()) report(rule, i, step, choice.inputs[i]);
    }
  }
  for (size_t axis = 0; !rule.outputs.empty() && axis < kMaxMeshAxes; ++axis) {
    if (choice.combine[axis] == Combine::sum) continue;
    const Layout result{rule.outputs[0].dtype, rule.outputs[0].shape, choice.outputs[0]};
    if (numel(result.shape) == 1 || !result.mapping.axes[axis].is_partial()) continue;
    Mapping whole = choice.inputs[0];
    whole.set(axis, Use::replicated);
    report(rule, 0, {ReshardStep::Kind::all_reduce, axis, {}, group_bytes(result, axis)}, whole);
  }
}

}  // namespace shardgrad::detail
