#include "framework/storage/value.h"

#include <algorithm>

#include "backends/api/backend.h"
#include "backends/api/dtypes.h"
#include "backends/base/fail.h"
#include "framework/storage/copy_cache.h"
#include "framework/storage/recycled.h"
#include "framework/storage/saved_value.h"

namespace shardgrad::detail {
namespace {

// Shorter rows would waste too much, and smaller arrays' products take no time anyway.
constexpr int64_t kShortestPaddedRow = 32, kSmallestPaddedArray = 4096;

int64_t row_dim(const Shape& order) { return order.empty() ? -1 : order[-1]; }

// It goes by the first position's shard, which is the largest, so that all processes agree.
[[gnu::noinline]] bool is_worth_padding(const Layout& layout, const Shape& order) {
  if (layout.shape.size() < 2 || !is_half(layout.dtype) ||
      !layout.mapping.mesh->backend().has_tensor_cores()) {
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
[[gnu::noinline]] int64_t pad_rows(Strided& shard, const Shape& order) {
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

// Cached copies only save time, so they give way to tensors.
std::byte* add_block(Storage& storage, LocalDevice& device, int64_t bytes) {
  try {
    return storage.blocks.emplace_back(device, bytes).data();
  } catch (const OutOfMemory&) {
    if (!release_copies(device)) throw;
  }
  return storage.blocks.emplace_back(device, bytes).data();
}

std::shared_ptr<Value> with_new_storage(DType dtype, const Shape& shape, const Mapping& mapping) {
  auto value = make_recycled<Value>(dtype, shape, mapping);
  value->storage = make_recycled<Storage>();
  return value;
}

// Fills an empty `strides` as `Strided::set_dense_strides` would. It copies no Shape whole, since a
// wide load of what narrow stores have just written stalls the processor.
void lay_out(Shape& strides, const Shape& shape, const Shape& order) {
  for (size_t dim = 0; dim < shape.size(); ++dim) strides.push_back(1);
  for (int64_t inner = rank(shape) - 1, stride = 1; inner > 0; --inner) {
    stride *= std::max<int64_t>(shape[order.empty() ? inner : order[inner]], 1);
    strides[order.empty() ? inner - 1 : order[inner - 1]] = stride;
  }
}

bool is_row_major(const Value& value) {
  int64_t expected = 1;
  for (int64_t dim = rank(value.strides); dim-- > 0;) {
    const int64_t size = value.layout.shape[dim];
    if (size != 1 && value.strides[dim] != expected) return numel(value.layout.shape) == 0;
    expected *= size;
  }
  return true;
}

}  // namespace

Value::~Value() {
  if (storage && storage->has_copies.load(std::memory_order_relaxed)) forget_copies(*this);
}

int64_t Value::local_bytes() const {
  int64_t bytes = 0;
  for (const Strided& shard : shards) bytes += shard.bytes();
  return bytes;
}

Strided Value::as_one_array() const {
  static std::byte nowhere;
  return {nullptr, &nowhere, layout.dtype, layout.shape, strides};
}

Shape Value::memory_order() const {
  return is_row_major(*this) ? Shape() : as_one_array().memory_order();
}

bool Value::is_contiguous() const {
  return is_row_major(*this) && std::ranges::all_of(shards, &Strided::is_contiguous);
}

bool Value::has_padded_rows() const {
  return storage->padded_row && !layout.shape.empty() &&
         layout.shape[row_dim(memory_order())] == storage->padded_row;
}

bool Value::repeats_elements() const {
  for (int64_t dim = 0; dim < rank(strides); ++dim) {
    if (repeats(dim)) return numel(layout.shape) > 0;
  }
  return false;
}

// Flattened, since every op comes here.
[[gnu::flatten]] std::shared_ptr<Value> allocate(DType dtype, const Shape& shape,
                                                 const Mapping& mapping, const Shape& memory_order,
                                                 bool may_pad) {
  std::shared_ptr<Value> value = with_new_storage(dtype, shape, mapping);
  Storage& storage = *value->storage;
  const Mesh& mesh = *mapping.mesh;
  const bool is_whole = mesh.is_bare_device() || mapping.is_replicated();
  const bool pads = may_pad && is_worth_padding(value->layout, memory_order);
  if (pads) storage.padded_row = shape[row_dim(memory_order)];
  for (size_t i = 0; i < mesh.local_positions.size(); ++i) {
    Strided& shard = value->shards.emplace_default();
    shard.device = &mesh.device_of(i);
    shard.dtype = dtype;
    shard.shape = shape;
    if (!is_whole) cut_to_shard(shard.shape, mapping, mesh.local_positions[i]);
    lay_out(shard.strides, shard.shape, memory_order);
    const int64_t bytes = pads ? pad_rows(shard, memory_order) : shard.bytes();
    shard.data = add_block(storage, *shard.device, bytes);
  }
  lay_out(value->strides, shape, memory_order);
  return value;
}

std::shared_ptr<Value> allocate(const Layout& layout, FunctionRef<Shape(int64_t)> shape_at) {
  std::shared_ptr<Value> value = with_new_storage(layout.dtype, layout.shape, layout.mapping);
  value->strides = row_major_strides(layout.shape);
  const Mesh& mesh = value->mesh();
  for (size_t i = 0; i < mesh.local_positions.size(); ++i) {
    Strided shard{&mesh.device_of(i), nullptr, layout.dtype, shape_at(mesh.local_positions[i])};
    shard.set_dense_strides({});
    shard.data = add_block(*value->storage, *shard.device, shard.bytes());
    value->shards.push_back(shard);
  }
  return value;
}

std::shared_ptr<Value> value_over(const Strided& array, std::shared_ptr<const void> owner) {
  std::shared_ptr<Value> value =
      with_new_storage(array.dtype, array.shape, Mapping{&Mesh::of(array.device->handle())});
  value->strides = array.strides;
  value->shards.push_back(array);
  value->storage->owner = std::move(owner);
  return value;
}

std::shared_ptr<Value> unpooled_value(DType dtype, const Shape& shape, const Shape& memory_order) {
  Strided array = host_array(nullptr, dtype, shape);
  array.set_dense_strides(memory_order);
  Backend& host = array.backend();
  array.data = host.allocate(0, std::max<int64_t>(array.bytes(), 1));
  if (array.data == nullptr)
    fail<OutOfMemory>("the host has no room for {} elements", numel(shape));
  const auto release = [&host](std::byte* memory) { host.free(0, memory); };
  return value_over(array, std::shared_ptr<std::byte>(array.data, release));
}

std::shared_ptr<Value> view_of(const Value& base, const Layout& layout) {
  auto view = make_recycled<Value>(layout.dtype, layout.shape, layout.mapping);
  view->strides = base.strides;
  view->storage = base.storage;
  view->view_lineage = base.view_lineage;
  view->read_only = base.read_only;
  return view;
}

ValuePtr without_repeats(const ValuePtr& value) {
  if (!value->repeats_elements()) return value;
  const std::shared_ptr<Value> view = view_of(*value, value->layout);
  view->shards = value->shards;
  for (int64_t dim = 0; dim < rank(value->strides); ++dim) {
    if (!value->repeats(dim) || !value->layout.mapping.axes_of(dim).empty()) continue;
    view->layout.shape[dim] = 1;
    for (Strided& shard : view->shards) shard.shape[dim] = 1;
  }
  return view;
}

void repeat_like(Value& copy, const Value& model) {
  copy.strides = model.strides;
  if (copy.layout.shape == model.layout.shape) return;
  copy.layout.shape = model.layout.shape;
  for (size_t i = 0; i < copy.shards.size(); ++i) {
    Strided& shard = copy.shards[i];
    shard = shard.broadcast_to(copy.layout.local_shape(copy.mesh().local_positions[i]));
  }
}

std::shared_ptr<Value> compact_copy(const Value& value) {
  std::shared_ptr<Value> result = allocate(value.layout);
  for (size_t i = 0; i < value.shards.size(); ++i) copy(result->shards[i], value.shards[i]);
  return result;
}

void lend_blocks(Storage& storage, Access access) {
  Access before = storage.lent;
  if (before >= access) return;
  for (const Block& block : storage.blocks) block.set_lent(access);
  while (before < access && !storage.lent.compare_exchange_weak(before, access)) {
  }
}

void mark_written(Storage& storage, const char* writer) {
  ++storage.version;
  storage.last_writer.store(writer, std::memory_order_relaxed);
  WriteWatch::notify(storage, writer);
  if (storage.has_copies.load(std::memory_order_relaxed)) forget_copies(storage);
}

bool is_dense(const Value& value) {
  return !value.repeats_elements() && std::ranges::all_of(value.shards, [&](const Strided& shard) {
    return shard.is_contiguous() || shard.permuted(shard.memory_order()).is_contiguous() ||
           (value.storage->padded_row && with_padding(shard).is_contiguous());
  });
}

}  // namespace shardgrad::detail
