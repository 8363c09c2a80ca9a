#include "framework/graph/accumulator.h"

#include <algorithm>

#include "backends/api/dtypes.h"
#include "framework/graph/graph.h"
#include "framework/graph/leaves.h"

namespace shardgrad::detail {
namespace {

// Adding inside a kernel rounds differently from adding after it, and whether a sum is exclusive
// may differ between processes. Copies of one shard would then drift apart.
bool has_copies_in_other_processes(const Mapping& mapping) {
  if (mapping.mesh->is_all_local()) return false;
  for (size_t axis = 0; axis < mapping.mesh->axis_count(); ++axis) {
    if (mapping.axes[axis].is_replicated() && mapping.mesh->axis_size(axis) > 1) return true;
  }
  return false;
}

}  // namespace

// Whatever the answer, the slot has the same layouts in the same order afterwards, so processes
// that answer differently still make the same collective calls.
std::shared_ptr<Value> Accumulator::claim(const Layout& layout) {
  // A single number that is Partial would be reduced at once, and so change its layout.
  if (Backward::is_recorded() || thread_state.modes.in_recompute || layout.shape.empty() ||
      has_copies_in_other_processes(layout.mapping)) {
    return nullptr;
  }
  const Tensor* sum = std::ranges::find(slot_.sums, layout, layout_of);
  if (sum == slot_.sums.end()) sum = leaf_grad(layout);
  has_lent_ = sum != nullptr && layout_of(*sum) == layout && !sum->requires_grad() &&
              is_exclusive(*sum) && !value_of(*sum)->storage->exposed;
  if (!has_lent_) {
    leaf_lock_ = {};
    return nullptr;
  }
  mark_written(*value_of(*sum)->storage, "backward");
  return std::const_pointer_cast<Value>(value_of(*sum));
}

// Only for a leaf's one and only part, which would be added to grad() at once in any case.
const Tensor* Accumulator::leaf_grad(const Layout& layout) {
  if (!slot_.to_leaf || slot_.awaited != 1 || !slot_.sums.empty()) return nullptr;
  if (is_half(slot_.vertex->layout.dtype)) return nullptr;  // Its sum is kept in float32.
  leaf_ = slot_.vertex->leaf.lock();
  if (!leaf_ || !leaf_->requires_grad) return nullptr;
  leaf_lock_ = std::unique_lock(leaf_->mutex);
  if (thread_state.modes.accumulating) {
    const std::span<const Tensor> parts = parts_of(*leaf_);
    const auto part = std::ranges::find(parts, layout, layout_of);
    if (!parts.empty()) return part != parts.end() ? &*part : nullptr;
  }
  return grad_of(*leaf_).defined() ? &leaf_->grad : nullptr;
}

}  // namespace shardgrad::detail
