#include "framework/tensor/value.h"

#include <algorithm>

#include "backends/api/backend.h"
#include "framework/sharding/processes.h"
#include "framework/tensor/recycled.h"
#include "framework/tensor/thread_state.h"

namespace shardgrad::detail {

int64_t Value::local_bytes() const {
  int64_t bytes = 0;
  for (const Strided& piece : pieces) bytes += piece.bytes();
  return bytes;
}

Strided Value::as_one_array() const {
  if (!whole_strides && layout.mapping.is_replicated() && !pieces.empty()) return pieces[0];
  static std::byte nowhere;
  return {nullptr, &nowhere, layout.dtype, layout.shape,
          whole_strides ? *whole_strides : row_major_strides(layout.shape)};
}

bool Value::is_contiguous() const {
  return std::ranges::all_of(pieces, &Strided::is_contiguous) &&
         (!whole_strides || as_one_array().is_contiguous());
}

bool Value::repeats_elements() const {
  return std::ranges::any_of(pieces, [&](const Strided& piece) {
    for (int64_t dim = 0; dim < piece.rank(); ++dim) {
      if (piece.strides[dim] == 0 && layout.shape[dim] > 1) return numel(layout.shape) > 0;
    }
    return false;
  });
}

ValuePtr Value::remembered() const {
  ValuePtr copy;
  {
    const SpinLock::Hold hold(lock_);
    if (copy_version_ == storage->version) copy = copy_;
  }
  if (!copy) return nullptr;
  // One process alone may have taken a pointer, but all must make the same choice.
  return Processes(mesh()).all(may_remember() && !copy->storage->exposed) ? copy : nullptr;
}

void Value::remember(const ValuePtr& copy) const {
  // A parameter's copy would undo the saving of splitting it.
  if (storage->is_parameter || (storage->exposed && mesh().is_all_local())) return;
  ValuePtr old = copy;  // Freed after the lock is.
  const SpinLock::Hold hold(lock_);
  copy_.swap(old);
  copy_version_ = storage->version;
}

std::shared_ptr<Value> shape_only(const Layout& layout) {
  auto value = make_recycled<Value>(layout);
  value->storage = make_recycled<Storage>();
  return value;
}

std::shared_ptr<Value> allocate(const Layout& layout, const Shape& memory_order) {
  std::shared_ptr<Value> value = shape_only(layout);
  const Mesh& mesh = value->mesh();
  for (size_t i = 0; i < mesh.local_positions.size(); ++i) {
    Strided& piece = value->pieces.emplace_default();
    piece.dtype = layout.dtype;
    piece.strides = piece.shape = layout.local_shape(mesh.local_positions[i]);
    piece.device = &mesh.device_of(i);
    int64_t stride = 1;
    for (int64_t inner = piece.rank() - 1; inner >= 0; --inner) {
      const int64_t dim = memory_order.empty() ? inner : memory_order[inner];
      piece.strides[dim] = stride;
      stride *= std::max<int64_t>(piece.shape[dim], 1);
    }
    piece.data = value->storage->blocks.emplace_back(*piece.device, piece.bytes()).data();
  }
  if (!memory_order.empty() && !layout.mapping.is_replicated()) {
    value->whole_strides = std::make_unique<Shape>(permuted(
        row_major_strides(permuted(layout.shape, memory_order)), inverse_order(memory_order)));
  }
  return value;
}

std::shared_ptr<Value> view_of(const Value& base, const Layout& layout) {
  auto view = make_recycled<Value>(layout);
  view->storage = base.storage;
  view->read_only = base.read_only;
  view->origin = base.origin;
  view->origin_version = base.origin_version;
  return view;
}

std::shared_ptr<Value> compact_copy(const Value& value) {
  std::shared_ptr<Value> result = allocate(value.layout);
  for (size_t i = 0; i < value.pieces.size(); ++i) copy(result->pieces[i], value.pieces[i]);
  return result;
}

bool is_exclusive(const ValuePtr& value) {
  const Storage& storage = *value->storage;
  if (value.use_count() > 1 || value->storage.use_count() > 1) return false;
  // Processes could answer differently, and then record different graphs.
  if (thread_state.grad_enabled && !value->mesh().is_all_local()) return false;
  if (storage.lender || storage.is_parameter || !value->is_writable()) return false;
  return std::ranges::all_of(value->pieces, [](const Strided& piece) {
    return piece.is_contiguous() || piece.permuted(piece.memory_order()).is_contiguous();
  });
}

}  // namespace shardgrad::detail
