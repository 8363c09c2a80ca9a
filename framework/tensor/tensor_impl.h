// What a Tensor handle points to. Tensor's members are defined where their work is done: here,
// in graph/leaves.cpp, in primitives (views, copies and writes) and in autograd.
#pragma once

#include <shardgrad/framework/tensor.h>

#include <mutex>

#include "framework/communication/mirror.h"
#include "framework/storage/value.h"

namespace shardgrad::detail {

struct BackwardNotes;
struct Vertex;
class ViewStep;

/// What the choice of layouts should know of a tensor. Its views and casts inherit them.
struct ShardingHints {
  bool is_parameter = false;  // It has required a gradient as a leaf, so other operands move.
  /// A bit for each mesh axis that splits it only to save memory, as `fully_shard` asks.
  uint8_t fully_sharded_axes = 0;

  [[nodiscard]] bool is_fully_sharded(size_t axis) const {
    return (fully_sharded_axes >> axis & 1U) != 0;
  }
};

/// The float32 sum that a 16-bit grad() was rounded from, at this version of it.
struct WideSum {
  Tensor sum;
  uint64_t version;
};

/// Leaves of one mesh whose gradients an `AccumulateGuard` left in parts in the same pass.
struct PartsGroup {
  SpinLock mutex;
  std::vector<std::weak_ptr<TensorImpl>> leaves;
};

/// What is still to be summed across devices, and added to a leaf's grad().
struct GradientParts {
  Tensors sums;  // One for each layout.
  std::shared_ptr<PartsGroup> group;
  size_t place;  // In the group.
  int64_t passes = 1;
};

/// What the copies of a Tensor share.
struct TensorImpl {
  explicit TensorImpl(ValuePtr data);

  ValuePtr value;
  ShardingHints hints;
  bool requires_grad = false;
  uint64_t made_in_call;  // See ThreadState::call; 0 if it was made outside any op.

  /// Made when it is first needed, under the mutex. Only a recorded write replaces it.
  std::shared_ptr<Vertex> vertex;
  std::atomic<bool> has_vertex = false;

  // These four belong to graph/views.h.
  std::shared_ptr<TensorImpl> base;  // Which is not itself a view.
  std::shared_ptr<const ViewStep> last_step;
  std::weak_ptr<TensorImpl> untracked_base;
  /// The recorded writes to a base, or those of them that a view's vertex knows of.
  std::atomic<uint32_t> recorded_writes = 0;

  SpinLock mutex;  // Guards those below.
  Tensor grad;
  std::unique_ptr<GradientParts> parts;
  std::unique_ptr<WideSum> wide_grad;
  std::shared_ptr<const BackwardNotes> backward_notes;  // Of the last backward that began here.

  void set_vertex(std::shared_ptr<Vertex> made) {
    vertex = std::move(made);
    has_vertex.store(true, std::memory_order_release);
  }

  static Tensor make(ValuePtr data, ShardingHints hints = {});
  static Tensor handle(std::shared_ptr<TensorImpl> impl);
  /// ValueError if the tensor is undefined.
  static const std::shared_ptr<TensorImpl>& of(const Tensor& tensor) {
    if (!tensor.impl_) fail_undefined();
    return tensor.impl_;
  }

 private:
  [[noreturn]] static void fail_undefined();
};

inline const Layout& layout_of(const Tensor& tensor) {
  return TensorImpl::of(tensor)->value->layout;
}
inline const Shape& shape_of(const Tensor& tensor) { return layout_of(tensor).shape; }
inline ShardingHints hints_of(const Tensor& tensor) { return TensorImpl::of(tensor)->hints; }

/// The tensor's data, up to date.
inline const ValuePtr& value_of(const Tensor& tensor) {
  const ValuePtr& value = TensorImpl::of(tensor)->value;
  if (value->storage->links) [[unlikely]]
    refresh(*value);
  return value;
}

/// Whether nothing but this handle can see the tensor's elements, and no two of them share memory.
bool is_exclusive(const Tensor& tensor);

/// Whether a mesh axis of several devices splits any of these dimensions, other than for storage.
bool is_split(const Tensor& tensor, DimSet dims);

}  // namespace shardgrad::detail
