#include "framework/autograd/accumulation.h"

#include <algorithm>

#include "framework/autograd/leaf_gradients.h"
#include "framework/autograd/slot_sums.h"
#include "framework/communication/processes.h"
#include "framework/primitives/copies.h"
#include "framework/primitives/gradient_sums.h"

namespace shardgrad::detail {
namespace {

// The leaf's mapping, but still Partial wherever only an all-reduce is missing.
Mapping in_parts(const Layout& leaf, const Mapping& arrived) {
  Mapping target = leaf.mapping.reduced();
  if (arrived.mesh != target.mesh || leaf.shape.empty()) return target;
  for (size_t axis = 0; axis < target.mesh->axis_count(); ++axis) {
    if (arrived.axes[axis].is_partial() && target.axes[axis].is_replicated() &&
        target.mesh->axis_size(axis) > 1) {
      target.set(axis, Use::partial);
    }
  }
  return target;
}

// A handle to a gradient must follow each backward, as it does on one device.
bool is_any_grad_held(const Mesh& mesh, std::span<Vertex* const> leaves) {
  if (std::ranges::none_of(leaves, [](const Vertex* leaf) { return has_grad(*leaf); }))
    return false;
  const bool is_held =
      std::ranges::any_of(leaves, [](const Vertex* leaf) { return is_grad_shared(*leaf); });
  return !Processes(mesh).agree("the start of a pass", is_held ? 1 : 0) || is_held;
}

}  // namespace

void Accumulation::add_leaf(Vertex& leaf) {
  auto on = std::ranges::find(meshes_, leaf.layout.mapping.mesh, &OnMesh::mesh);
  if (on == meshes_.end()) on = meshes_.insert(on, {leaf.layout.mapping.mesh});
  on->leaves.push_back(&leaf);
}

void Accumulation::begin() {
  if (thread_state.modes.dry_run) meshes_.clear();
  for (OnMesh& on : meshes_) {
    const OpScope scope("backward");
    const bool accumulates = thread_state.modes.accumulating;
    if (accumulates && !Backward::is_recorded() && !is_any_grad_held(*on.mesh, on.leaves)) {
      on.joined = std::make_shared<PartsGroup>();
      for (Vertex* leaf : on.leaves) count_pass(*leaf);
      continue;
    }
    for (const Vertex* leaf : on.leaves) {
      const std::shared_ptr<PartsGroup> group = group_of(*leaf);
      if (group && std::ranges::count(on.earlier, group) == 0) on.earlier.push_back(group);
    }
    // Only an ordinary pass can join its gradients to earlier parts.
    if (!accumulates && !Backward::is_recorded()) continue;
    sum_earlier(on);
    on.earlier.clear();
  }
}

GradientBuckets::Receiver Accumulation::set_aside(Slot& slot, GradientBuckets& buckets) const {
  Vertex& leaf = *slot.vertex;
  const auto on = std::ranges::find(meshes_, leaf.layout.mapping.mesh, &OnMesh::mesh);
  if (on == meshes_.end() || (!on->joined && on->earlier.empty())) return {};
  const std::shared_ptr<PartsGroup> group = on->joined ? on->joined : group_of(leaf);
  if (!group) return {};
  auto keep = [&leaf, group](Tensor part) { add_to_parts(leaf, std::move(part), group); };
  // With a gradient beside the parts, nothing would show that a failed compiled call had lost them.
  if (!on->joined && has_one_plain_sum(slot) && !has_grad(leaf)) {
    // Then the all-reduce can start now, and overlap the rest of the pass.
    Tensor& sum = slot.sums[0];
    if (!is_exclusive(sum)) sum = row_major_copy(sum);
    if (const Tensor earlier = take_part(leaf, layout_of(sum)); earlier.defined()) {
      // Not the other way round: a compiled call that failed would leave `earlier` as the total.
      accumulate(sum, earlier);
      return keep;
    }
  }
  SmallVector<Tensor, 1> rest;
  for (Tensor& sum : slot.sums) {
    const Mapping target = in_parts(leaf.layout, layout_of(sum).mapping);
    if (!target.has(Use::partial)) {
      rest.push_back(sum.take());
    } else if (GradientBuckets::suits(layout_of(sum), target)) {
      buckets.add(sum.take(), target, keep);
    } else {
      Tensor part = sum.take().to(Plain::wrap(target));
      keep(std::move(part));
    }
  }
  slot.sums.clear();
  for (Tensor& sum : rest) {
    if (!join_parts(leaf, sum)) slot.sums.push_back(sum.take());
  }
  return {};
}

void Accumulation::finish() const { std::ranges::for_each(meshes_, sum_earlier); }

void Accumulation::sum_earlier(const OnMesh& on) {
  for (const std::shared_ptr<PartsGroup>& group : on.earlier) {
    sum_parts(*on.mesh, group,
              [&](const Vertex& leaf) { return std::ranges::count(on.leaves, &leaf) > 0; });
  }
}

}  // namespace shardgrad::detail
