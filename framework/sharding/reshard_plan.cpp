#include "framework/sharding/reshard_plan.h"

#include <algorithm>

namespace shardgrad::detail {
namespace {

using Kind = ReshardStep::Kind;

// Shards are cut one axis at a time, so only the innermost axis of a dimension can leave it, and an
// axis can join only as the innermost.
bool is_innermost(const Mapping& now, size_t axis) {
  return now.axes_of(now.axes[axis].dim).back() == axis;
}

// How many of a dimension's axes, from the outermost, are already where they belong.
size_t matching_axes(const Mapping& now, const Mapping& to, int64_t dim) {
  const AxisList have = now.axes_of(dim);
  const AxisList want = to.axes_of(dim);
  return std::ranges::mismatch(have, want).in1 - have.begin();
}

bool must_leave(const Mapping& now, const Mapping& to, size_t axis) {
  const AxisUse& use = now.axes[axis];
  return use.is_sharded() && is_innermost(now, axis) &&
         use.depth >= matching_axes(now, to, use.dim);
}

bool can_join(const Mapping& now, const Mapping& to, size_t axis) {
  const AxisUse& goal = to.axes[axis];
  return goal.is_sharded() && now.axes_of(goal.dim).size() == goal.depth &&
         matching_axes(now, to, goal.dim) == goal.depth;
}

// The step that an axis could take now, and its urgency. Steps that shrink the shards go first.
struct Move {
  int urgency = 0;
  Kind kind = Kind::relabel;
};

Move next_move(const Mapping& now, const Mapping& to, size_t axis) {
  const AxisUse& use = now.axes[axis];
  const AxisUse& goal = to.axes[axis];
  if (can_join(now, to, axis)) {
    if (use.is_replicated()) return {7, Kind::slice};
    if (use.is_partial()) return {6, Kind::reduce_scatter};
    if (must_leave(now, to, axis)) return {5, Kind::all_to_all};
  }
  if (use.is_partial() && goal.is_replicated()) return {4, Kind::all_reduce};
  // An axis that will split again waits, in case an all-to-all can still take it there.
  if (must_leave(now, to, axis)) return {goal.is_sharded() ? 2 : 3, Kind::all_gather};
  if (use.is_replicated() && goal.is_partial()) return {1, Kind::keep_one};
  return {};
}

}  // namespace

bool ReshardPlan::communicates() const {
  return std::ranges::any_of(steps, &ReshardStep::communicates);
}

double ReshardPlan::cost() const {
  double total = 0;
  for (const ReshardStep& step : steps) {
    if (!step.communicates()) continue;
    const auto members = static_cast<double>(step.result.mesh->axis_size(step.axis));
    double bytes = static_cast<double>(step.bytes) * (members - 1) / members;
    if (step.kind == Kind::all_reduce) bytes *= 2;
    if (step.kind == Kind::all_to_all) bytes /= members;
    total += bytes;
  }
  return total;
}

int64_t group_bytes(const Layout& layout, size_t axis) {
  Mapping whole = layout.mapping;
  whole.set(axis, Use::replicated);
  Shape shape = layout.shape;
  if (!whole.is_replicated()) cut_to_shard(shape, whole, 0);
  return numel(shape) * element_size(layout.dtype);
}

ReshardPlan plan_reshard(const Layout& from, const Mapping& to) {
  ReshardPlan plan;
  Layout now = from;
  while (now.mapping != to) {
    Move best;
    size_t axis = 0;
    for (size_t candidate = 0; candidate < to.mesh->axis_count(); ++candidate) {
      const Move move = next_move(now.mapping, to, candidate);
      if (move.urgency > best.urgency) {
        best = move;
        axis = candidate;
      }
    }
    const int64_t bytes = group_bytes(now, axis);
    if (can_join(now.mapping, to, axis) && best.kind != Kind::all_gather) {
      now.mapping.split(axis, to.axes[axis].dim);
    } else {
      now.mapping.set(axis, best.kind == Kind::keep_one ? Use::partial : Use::replicated);
    }
    const Kind kind = to.mesh->axis_size(axis) == 1 ? Kind::relabel : best.kind;
    plan.steps.push_back({kind, axis, now.mapping, bytes});
  }
  return plan;
}

}  // namespace shardgrad::detail
