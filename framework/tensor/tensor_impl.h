#pragma once

#include <shardgrad/framework/tensor.h>

#include <mutex>

#include "framework/storage/value.h"

namespace shardgrad::detail {

struct Vertex;

/// A tensor's latest copy in 16 bits: see narrow.h.
struct NarrowCopy {
  DType dtype;
  uint64_t version;                  // Of the tensor, when it was copied.
  std::weak_ptr<const Value> value;  // It lasts while a gradient has saved it...
  ValuePtr held;                     // ...or, if it was made ahead of its use, as the tensor does.
  bool is_wanted;                    // It has been read, so one of the next version would be too.
  Tensor recorded;  // The copy with its place in the graph, for a sharded activation.
};

/// The float32 sum that a 16-bit grad() was rounded from, at this version of it.
struct WideSum {
  Tensor sum;
  uint64_t version;
};

/// What the copies of a Tensor share.
struct TensorImpl {
  explicit TensorImpl(ValuePtr data);

  ValuePtr value;
  bool requires_grad = false;
  uint64_t made_in_call;  // See ThreadState::call; 0 if it was made outside any op.

  /// Made when it is first needed, under the mutex, and never replaced.
  std::shared_ptr<Vertex> vertex;
  std::atomic<bool> has_vertex = false;

  SpinLock mutex;  // Guards those below.
  Tensor grad;
  std::unique_ptr<NarrowCopy> narrow;
  std::unique_ptr<WideSum> wide_grad;

  void set_vertex(std::shared_ptr<Vertex> made) {
    vertex = std::move(made);
    has_vertex.store(true, std::memory_order_release);
  }

  static Tensor make(ValuePtr data);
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

void check_usable(const Value& value);

/// The tensor's data, for reading: an error if it is a view that has gone stale.
inline const ValuePtr& value_of(const Tensor& tensor) {
  const ValuePtr& value = TensorImpl::of(tensor)->value;
  if (value->origin || value->shards.empty()) [[unlikely]]
    check_usable(*value);
  return value;
}

/// Whether nothing but this handle can see the tensor's elements.
inline bool is_exclusive(const Tensor& tensor) {
  const std::shared_ptr<TensorImpl>& impl = TensorImpl::of(tensor);
  return impl.use_count() == 1 && is_exclusive(impl->value);
}

/// Whether a mesh axis of several devices splits any of these dimensions, other than for storage.
bool is_split(const Tensor& tensor, DimSet dims);

/// Gives a leaf the data of `replacement`, in any layout and dtype, and `grad` as its gradient.
/// Every handle to the leaf sees the change.
void replace_data(const Tensor& leaf, const Tensor& replacement, const Tensor& grad);

/// Makes the tensor a module's parameter: it requires a gradient, and charts draw it as one.
void mark_as_parameter(Tensor& tensor);

}  // namespace shardgrad::detail
