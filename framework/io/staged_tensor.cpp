#include "framework/io/staged_tensor.h"

#include <algorithm>

#include "backends/api/backend.h"
#include "backends/base/on_host.h"
#include "framework/communication/reshard.h"

namespace shardgrad::detail {
namespace {

constexpr int64_t kBlockBytes = int64_t{4} << 20;

std::vector<std::byte> host_memory(int64_t count, DType dtype) {
  return on_host(count, [&] { return std::vector<std::byte>(count * element_size(dtype)); });
}

// Each is a box of one tensor, from that index on.
void copy_overlap(Strided to, const Shape& to_start, Strided from, const Shape& from_start) {
  for (int64_t dim = 0; dim < to.rank(); ++dim) {
    const int64_t first = std::max(to_start[dim], from_start[dim]);
    const int64_t stop = std::min(to_start[dim] + to.shape[dim], from_start[dim] + from.shape[dim]);
    if (stop <= first) return;
    to = to.sliced(dim, first - to_start[dim], stop - first);
    from = from.sliced(dim, first - from_start[dim], stop - first);
  }
  copy(to, from);
}

}  // namespace

StagedTensor::StagedTensor(ValuePtr target, const InputFile& file, const StoredArray& array)
    : target_(std::move(target)) {
  const Layout& layout = target_->layout;
  check_known(layout);
  Shape low = layout.shape;
  Shape high = filled(rank(low), 0);
  for (size_t i = 0; i < target_->shards.size(); ++i) {
    if (target_->shards[i].numel() == 0) continue;
    Shape start = low;
    for (int64_t dim = 0; dim < rank(start); ++dim) {
      const Range range = layout.range(dim, target_->mesh().local_positions[i]);
      start[dim] = range.start;
      low[dim] = std::min(low[dim], range.start);
      high[dim] = std::max(high[dim], range.stop);
    }
    add_shard(target_->shards[i], start);
  }
  if (shards_.empty()) return;

  // Shards that fill a box between them, as the columns of a table do, are read as that box.
  Shape size = high;
  for (int64_t dim = 0; dim < rank(size); ++dim) size[dim] -= low[dim];
  int64_t count = 0;
  for (const Shard& shard : shards_) count += shard.values.numel();
  if (count == numel(size)) {
    read(low, size, file, array);
  } else {
    for (const Shard& shard : shards_) read(shard.start, shard.values.shape, file, array);
  }
}

// It takes the shard's dtype and order, so that the last copy needs no memory of the device's.
void StagedTensor::add_shard(const Strided& shard, const Shape& start) {
  const Shape order = shard.memory_order();
  if (!shard.backend().is_host() && !shard.permuted(order).is_contiguous()) {
    // An upload to a shard with gaps does need some, so find out now whether there is any.
    const Scratch trial(*shard.device, shard.dtype, shard.shape);
  }
  auto found = std::ranges::find(shards_, start, &Shard::start);
  if (found == shards_.end()) {
    found = shards_.insert(found, Shard{start, host_memory(shard.numel(), shard.dtype)});
    found->values = host_array(found->memory.data(), shard.dtype, shard.shape);
    found->values.set_dense_strides(order);
  }
  found->replicas.push_back(&shard);
}

void StagedTensor::read(const Shape& start, const Shape& size, const InputFile& file,
                        const StoredArray& array) {
  const DType dtype = array.type->dtype;
  const int64_t limit = std::min(numel(size), kBlockBytes / element_size(dtype));
  std::vector<std::byte> buffer = host_memory(limit, dtype);
  for_each_block(size, limit, [&](const Shape& at, const Shape& block_size) {
    Shape first = start;
    for (int64_t dim = 0; dim < rank(first); ++dim) first[dim] += at[dim];
    const Strided block = host_array(buffer.data(), dtype, block_size);
    read_array(block, first, file, array);
    for (const Shard& shard : shards_) copy_overlap(shard.values, shard.start, block, first);
  });
}

void StagedTensor::commit() const {
  mark_written(*target_->storage, "a load");
  for (const Shard& shard : shards_) {
    for (const Strided* replica : shard.replicas) copy(*replica, shard.values);
  }
}

}  // namespace shardgrad::detail
