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

Shape Value::memory_order() const {
  const auto order_of = [](const Strided& array) {
    return array.is_contiguous() ? Shape() : array.memory_order();
  };
  if (whole_strides) return order_of(as_one_array());
  // Not by split pieces, whose strides differ from one process to the next.
  return layout.mapping.is_replicated() && !pieces.empty() ? order_of(pieces[0]) : Shape();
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
  auto value = make_recycled<Value>(layout.dtype, layout.shape, layout.mapping);
  value->storage = make_recycled<Storage>();
  return value;
}

std::shared_ptr<Value> allocate(DType dtype, const Shape& shape, const Mapping& mapping,
                                const Shape& memory_order) {
  auto value = make_recycled<Value>(dtype, shape, mapping);
  Storage& storage = *(value->storage = make_recycled<Storage>());
  const Mesh& mesh = *mapping.mesh;
  const bool is_whole = mapping.is_replicated();
  for (size_t i = 0; i < mesh.local_positions.size(); ++i) {
    Strided& piece = value->pieces.emplace_default();
    piece.device = &mesh.device_of(i);
    piece.dtype = dtype;
    piece.shape = shape;
    if (!is_whole) cut_to_piece(piece.shape, mapping, mesh.local_positions[i]);
    piece.set_dense_strides(memory_order);
    piece.data = storage.blocks.emplace_back(*piece.device, piece.bytes()).data();
  }
  if (!memory_order.empty() && !is_whole) {
    Strided whole{.shape = shape};
    whole.set_dense_strides(memory_order);
    value->whole_strides = std::make_unique<Shape>(whole.strides);
  }
  return value;
}

std::shared_ptr<Value> view_of(const Value& base, const Layout& layout) {
  auto view = make_recycled<Value>(layout.dtype, layout.shape, layout.mapping);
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
