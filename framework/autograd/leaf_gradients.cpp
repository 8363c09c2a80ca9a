#include "framework/autograd/leaf_gradients.h"

#include <shardgrad/framework/views.h>

#include <algorithm>

#include "backends/api/dtypes.h"
#include "backends/queue/scheduler.h"
#include "framework/autograd/gradient_buckets.h"
#include "framework/communication/processes.h"
#include "framework/graph/leaves.h"
#include "framework/primitives/copies.h"
#include "framework/primitives/gradient_sums.h"
#include "framework/sharding/reshard_plan.h"

namespace shardgrad {
namespace detail {
namespace {

// A 16-bit sum stops growing after a few hundred terms, so many passes add to a float32 one. False,
// with nothing done, if the gradient is not of that kind.
bool add_in_float32(TensorImpl& leaf, const Tensor& part) {
  const Tensor& grad = leaf.grad;
  const Value& value = *value_of(grad);
  if (!is_half(grad.dtype()) || grad.requires_grad() || part.requires_grad() ||
      value.layout != layout_of(part) || !value.is_writable()) {
    return false;
  }
  std::unique_ptr<WideSum> wide = std::move(leaf.wide_grad);
  const bool may_have_changed = value.storage->exposed && value.mesh().is_all_local();
  if (!wide || wide->version != value.storage->version || may_have_changed ||
      std::ranges::any_of(value_of(wide->sum)->shards, is_lost, &Strided::data)) {
    wide = std::make_unique<WideSum>(WideSum{grad.to(DType::float32), 0});
  }
  add_in_place(wide->sum, part.to(DType::float32));
  grad.copy_(wide->sum);
  wide->version = value.storage->version;
  leaf.wide_grad = std::move(wide);
  return true;
}

// For a caller that holds the leaf's mutex.
void add_to(TensorImpl& leaf, Tensor gradient) {
  if (grad_of(leaf).defined()) {
    // In place, as in PyTorch, so that a handle to the gradient keeps following it.
    if (add_in_float32(leaf, gradient) || add_in_place(leaf.grad, gradient)) return;
    const Immediately now;  // The old sum must stay if the new one cannot be made.
    accumulate(gradient, leaf.grad.to(gradient.mapping()));
  }
  leaf.grad = std::move(gradient);
  leaf.wide_grad.reset();
}

// Null if this pass is to leave no gradient there.
std::shared_ptr<TensorImpl> receiver_at(const Vertex& leaf) {
  std::shared_ptr<TensorImpl> tensor = leaf.leaf.lock();
  if (tensor && (!tensor->requires_grad || thread_state.modes.dry_run)) tensor.reset();
  return tensor;
}

void erase_part(TensorImpl& leaf, Tensors::iterator part) {
  leaf.parts->sums.erase(part);
  if (leaf.parts->sums.empty()) leaf.parts.reset();
}

// For a caller that holds the mutex of a leaf that has parts.
void add_to_sums(Tensors& sums, Tensor part) {
  if (sums[0].dtype() == DType::float64) part = cast_gradient(part, DType::float64);
  const auto sum = std::ranges::find(sums, layout_of(part), layout_of);
  sum == sums.end() ? sums.push_back(std::move(part)) : accumulate(*sum, part);
}

// Unless another thread has got there first.
void replace_part(TensorImpl& leaf, const TensorImpl* part, Tensor total) {
  total = total.to(leaf.value->layout.dtype);
  Tensor gradient = owned(std::move(total), *leaf.vertex);
  const std::lock_guard lock(leaf.mutex);
  if (!leaf.parts) return;
  const auto found = std::ranges::find(leaf.parts->sums, part,
                                       [](const Tensor& sum) { return TensorImpl::of(sum).get(); });
  if (found == leaf.parts->sums.end()) return;
  add_to(leaf, std::move(gradient));
  erase_part(leaf, found);
}

using Parts = std::vector<std::pair<std::shared_ptr<TensorImpl>, Tensor>>;

// With a digest of which leaves they are.
Parts parts_in(const std::shared_ptr<PartsGroup>& group, Digest& digest) {
  std::unique_lock lock(group->mutex);
  const std::vector<std::weak_ptr<TensorImpl>> members = group->leaves;
  lock.unlock();

  Parts parts;
  for (size_t i = 0; i < members.size(); ++i) {
    const std::shared_ptr<TensorImpl> member = members[i].lock();
    if (!member) continue;
    const std::lock_guard held(member->mutex);
    if (parts_of(*member).empty() || member->parts->group != group || member->parts->place != i)
      continue;
    for (const Tensor& sum : member->parts->sums) parts.emplace_back(member, sum);
    digest.add(i);
  }
  return parts;
}

}  // namespace

Tensor owned(Tensor gradient, const Vertex& vertex) {
  const std::shared_ptr<TensorImpl> leaf =
      shape_of(gradient).size() == 4 ? vertex.leaf.lock() : nullptr;
  if (const Shape order{0, 2, 3, 1}; leaf && leaf->value->memory_order() == order) {
    if (is_exclusive(gradient) && value_of(gradient)->memory_order() == order) return gradient;
    return permute(row_major_copy(permute(gradient, order.to_vector())), {0, 3, 1, 2});
  }
  if (is_exclusive(gradient) && value_of(gradient)->is_contiguous()) return gradient;
  return row_major_copy(gradient);
}

bool has_grad(const Vertex& leaf) {
  const std::shared_ptr<TensorImpl> tensor = leaf.leaf.lock();
  if (!tensor) return false;
  const std::lock_guard lock(tensor->mutex);
  return tensor->grad.defined();
}

bool is_grad_shared(const Vertex& leaf) {
  const std::shared_ptr<TensorImpl> tensor = leaf.leaf.lock();
  if (!tensor) return false;
  const std::lock_guard lock(tensor->mutex);
  return tensor->grad.defined() && !is_exclusive(tensor->grad);
}

void add_to_grad(Vertex& leaf, Tensor gradient) {
  const std::shared_ptr<TensorImpl> tensor = receiver_at(leaf);
  if (!tensor) return;
  const std::lock_guard lock(tensor->mutex);
  add_to(*tensor, std::move(gradient));
}

void add_to_parts(Vertex& leaf, Tensor part, const std::shared_ptr<PartsGroup>& group) {
  const std::shared_ptr<TensorImpl> tensor = receiver_at(leaf);
  if (!tensor) return;
  if (is_half(part.dtype())) part = cast_gradient(part, DType::float32);
  if (!is_exclusive(part)) part = row_major_copy(part);
  const std::lock_guard lock(tensor->mutex);
  if (parts_of(*tensor).empty()) {
    const std::lock_guard held(group->mutex);
    group->leaves.push_back(tensor);
    tensor->parts = std::make_unique<GradientParts>(
        GradientParts{{std::move(part)}, group, group->leaves.size() - 1});
    return;
  }
  add_to_sums(tensor->parts->sums, std::move(part));
}

bool join_parts(Vertex& leaf, const Tensor& gradient) {
  const std::shared_ptr<TensorImpl> tensor = receiver_at(leaf);
  if (!tensor) return false;
  const std::lock_guard lock(tensor->mutex);
  if (parts_of(*tensor).empty()) return false;
  Tensors& sums = tensor->parts->sums;
  const Mapping& mapping = layout_of(sums[0]).mapping;
  if (layout_of(gradient).mapping.mesh != mapping.mesh ||
      plan_reshard(layout_of(gradient), mapping).communicates()) {
    return false;
  }
  add_to_sums(sums,
              gradient.to(promote(gradient.dtype(), DType::float32)).to(Plain::wrap(mapping)));
  return true;
}

void count_pass(Vertex& leaf) {
  const std::shared_ptr<TensorImpl> tensor = receiver_at(leaf);
  if (!tensor) return;
  const std::lock_guard lock(tensor->mutex);
  if (parts_of(*tensor).empty() || !is_long_sum(++tensor->parts->passes, leaf.layout.shape)) return;
  const Immediately now;  // The old sum must stay if the new one cannot be made.
  for (Tensor& sum : tensor->parts->sums) sum = cast_gradient(sum, DType::float64);
}

std::shared_ptr<PartsGroup> group_of(const Vertex& leaf) {
  const std::shared_ptr<TensorImpl> tensor = leaf.leaf.lock();
  if (!tensor) return nullptr;
  const std::lock_guard lock(tensor->mutex);
  return parts_of(*tensor).empty() ? nullptr : tensor->parts->group;
}

Tensor take_part(Vertex& leaf, const Layout& layout) {
  const std::shared_ptr<TensorImpl> tensor = receiver_at(leaf);
  if (!tensor) return {};
  const std::lock_guard lock(tensor->mutex);
  if (parts_of(*tensor).empty()) return {};
  const auto found = std::ranges::find(tensor->parts->sums, layout, layout_of);
  if (found == tensor->parts->sums.end()) return {};
  Tensor part = found->take();
  erase_part(*tensor, found);
  return part;
}

void sum_parts(const Mesh& mesh, const std::shared_ptr<PartsGroup>& group,
               FunctionRef<bool(const Vertex&)> needed) {
  if (thread_state.modes.dry_run) return;
  const OutsideOp wherever_it_is_read;
  const OpScope scope("backward");
  const Scoped unrecorded(thread_state.modes.grad_enabled, false);
  const Scoped silent(thread_state.modes.reshard_mode, ReshardMode::silent);
  run_queue();
  const Immediately now;  // The parts must stay if their sum cannot be made.
  Digest digest;
  Parts parts = parts_in(group, digest);
  if (!Processes(mesh).agree("a sum of gradients", digest.value())) {
    std::erase_if(parts, [&](const auto& each) { return !needed(*each.first->vertex); });
  }
  GradientBuckets buckets;
  for (auto& [member, part] : parts) {
    // The leaf still holds the part, so the bucket sums a copy.
    const Tensor held = part.take();
    buckets.add(held, layout_of(held).mapping.reduced(), [leaf = member, held](Tensor total) {
      replace_part(*leaf, TensorImpl::of(held).get(), std::move(total));
    });
    buckets.finish_older();
  }
  buckets.finish();
}

}  // namespace detail

Tensor Tensor::grad() const {
  const std::shared_ptr<detail::TensorImpl>& impl = detail::TensorImpl::of(*this);
  std::unique_lock lock(impl->mutex);
  if (impl->parts) {
    const std::shared_ptr<detail::PartsGroup> group = impl->parts->group;
    lock.unlock();
    sum_parts(impl->value->mesh(), group,
              [&](const detail::Vertex& leaf) { return &leaf == impl->vertex.get(); });
    lock.lock();
  }
  return grad_of(*impl);
}

}  // namespace shardgrad
