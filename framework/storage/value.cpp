#include "framework/storage/value.h"

#include <algorithm>

#include "backends/api/backend.h"
#include "backends/api/dtypes.h"
#include "framework/communication/processes.h"
#include "framework/context/thread_state.h"
#include "framework/storage/recycled.h"

namespace shardgrad::detail {
namespace {

// Shorter rows would waste too much, and smaller arrays' products take no time anyway.
constexpr int64_t kShortestPaddedRow = 32, kSmallestPaddedArray = 4096;

int64_t row_dim(const Shape& order) { return order.empty() ? -1 : order[-1]; }

// It goes by the first position's shard, which is the largest, so that all processes agree.
bool is_worth_padding(const Layout& layout, const Shape& order) {
  if (layout.shape.size() < 2 || !is_half(layout.dtype) ||
      !layout.mapping.mesh->device_of(0).backend().has_tensor_cores()) {
    return false;
  }
  const Shape shard = layout.local_shape(0);
  const int64_t row = shard[row_dim(order)];
  if (row < kShortestPaddedRow || numel(shard) < std::max(kSmallestPaddedArray, 2 * row))
    return false;
  return row * element_size(layout.dtype) % kRowAlignment != 0 ||
         layout.shape[row_dim(order)] % row != 0;
}

// Lays the shard out with aligned rows, and gives the bytes that it then spans.
int64_t pad_rows(Strided& shard, const Shape& order) {
  int64_t& row = shard.shape[row_dim(order)];
  const int64_t length =
      std::exchange(row, round_up(row, kRowAlignment / element_size(shard.dtype)));
  shard.set_dense_strides(order);
  const int64_t bytes = shard.bytes();
  row = length;
  return bytes;
}

// The shard, with its dimensions in their order in memory, and with any padding of its rows.
Strided with_padding(const Strided& shard) {
  Strided rows = shard.permuted(shard.memory_order());
  if (rows.rank() == 0) return rows;
  rows.shape[-1] = round_up(rows.shape[-1], kRowAlignment / element_size(rows.dtype));
  return rows;
}

bool is_dense(const Strided& shard) {
  return shard.is_contiguous() || shard.permuted(shard.memory_order()).is_contiguous();
}

}  // namespace

int64_t Value::local_bytes() const {
  int64_t bytes = 0;
  for (const Strided& shard : shards) bytes += shard.bytes();
  return bytes;
}

Strided Value::as_one_array() const {
  if (!whole_strides && layout.mapping.is_replicated() && !shards.empty()) return shards[0];
  static std::byte nowhere;
  return {nullptr, &nowhere, layout.dtype, layout.shape,
          whole_strides ? *whole_strides : row_major_strides(layout.shape)};
}

Shape Value::memory_order() const {
  const auto order_of = [](const Strided& array) {
    return array.is_contiguous() ? Shape() : array.memory_order();
  };
  if (whole_strides) return order_of(as_one_array());
  // Not by split shards, whose strides differ from one process to the next.
  return layout.mapping.is_replicated() && !shards.empty() ? order_of(shards[0]) : Shape();
}

bool Value::is_contiguous() const {
  return std::ranges::all_of(shards, &Strided::is_contiguous) &&
         (!whole_strides || as_one_array().is_contiguous());
}

bool Value::has_padded_rows() const {
  return storage->padded_row && !layout.shape.empty() &&
         layout.shape[row_dim(memory_order())] == storage->padded_row;
}

bool Value::repeats_elements() const {
  return std::ranges::any_of(shards, [&](const Strided& shard) {
    for (int64_t dim = 0; dim < shard.rank(); ++dim) {
      if (shard.strides[dim] == 0 && layout.shape[dim] > 1) return numel(layout.shape) > 0;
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
                                const Shape& memory_order, bool may_pad) {
  auto value = make_recycled<Value>(dtype, shape, mapping);
  Storage& storage = *(value->storage = make_recycled<Storage>());
  const Mesh& mesh = *mapping.mesh;
  const bool is_whole = mapping.is_replicated();
  const bool pads = may_pad && is_worth_padding(value->layout, memory_order);
  if (pads) storage.padded_row = shape[row_dim(memory_order)];
  for (size_t i = 0; i < mesh.local_positions.size(); ++i) {
    Strided& shard = value->shards.emplace_default();
    shard.device = &mesh.device_of(i);
    shard.dtype = dtype;
    shard.shape = shape;
    if (!is_whole) cut_to_shard(shard.shape, mapping, mesh.local_positions[i]);
    shard.set_dense_strides(memory_order);
    const int64_t bytes = pads ? pad_rows(shard, memory_order) : shard.bytes();
    shard.data = storage.blocks.emplace_back(*shard.device, bytes).data();
  }
  if (pads || (!memory_order.empty() && !is_whole)) {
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
  for (size_t i = 0; i < value.shards.size(); ++i) copy(result->shards[i], value.shards[i]);
  return result;
}

bool is_exclusive(const ValuePtr& value) {
  const Storage& storage = *value->storage;
  if (value.use_count() > 1 || value->storage.use_count() > 1) return false;
  // Processes could answer differently, and then record different graphs.
  if (thread_state.grad_enabled && !value->mesh().is_all_local()) return false;
  if (storage.lender || storage.is_parameter || !value->is_writable()) return false;
  return std::ranges::all_of(value->shards, [&](const Strided& shard) {
    return is_dense(shard) || (storage.padded_row && with_padding(shard).is_contiguous());
  });
}

}  // namespace shardgrad::detail
