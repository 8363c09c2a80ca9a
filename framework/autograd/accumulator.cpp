#include "framework/autograd/accumulator.h"

#include <algorithm>

#include "framework/autograd/graph.h"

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

std::shared_ptr<Value> Accumulator::claim(const Layout& layout,
                                          std::span<const Value* const> operands) {
  if (Backward::is_recorded() || has_copies_in_other_processes(layout.mapping)) return nullptr;
  ValuePtr sum = take_sum(layout);
  if (!sum && slot_.to_leaf) sum = borrow_grad(layout, operands);
  if (sum) ++sum->storage->version;
  return std::const_pointer_cast<Value>(std::move(sum));
}

ValuePtr Accumulator::take_sum(const Layout& layout) {
  Tensor* sum = std::ranges::find(slot_.sums, layout, layout_of);
  if (sum == slot_.sums.end() || sum->requires_grad() || !is_exclusive(*sum)) return nullptr;
  ValuePtr value = value_of(*sum);
  std::rotate(sum, sum + 1, slot_.sums.end());
  slot_.sums.pop_back();
  return value;
}

ValuePtr Accumulator::borrow_grad(const Layout& layout, std::span<const Value* const> operands) {
  leaf_ = slot_.vertex->leaf.lock();
  if (!leaf_ || !leaf_->requires_grad) return nullptr;
  std::unique_lock lock(leaf_->mutex);
  if (!leaf_->grad.defined() || leaf_->grad.requires_grad()) return nullptr;
  const ValuePtr& grad = TensorImpl::of(leaf_->grad)->value;
  if (grad->layout != layout || !grad->is_writable()) return nullptr;
  for (const Value* operand : operands) {
    for (size_t i = 0; operand != nullptr && i < grad->pieces.size(); ++i) {
      if (grad->pieces[i].overlaps(operand->pieces[i])) return nullptr;
    }
  }
  leaf_lock_ = std::move(lock);
  return grad;
}

}  // namespace shardgrad::detail
