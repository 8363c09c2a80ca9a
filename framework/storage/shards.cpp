#include "framework/storage/shards.h"

#include <map>

#include "backends/api/backend.h"

namespace shardgrad::detail {

void DistinctShard::copy_to_replicas() const {
  for (const Strided& replica : replicas) copy(replica, array);
}

std::vector<DistinctShard> distinct_shards(const Value& value) {
  std::vector<DistinctShard> shards;
  std::map<std::vector<int64_t>, size_t> places;
  for (size_t i = 0; i < value.shards.size(); ++i) {
    const Strided& shard = value.shards[i];
    if (shard.numel() == 0) continue;
    Shape start;
    for (int64_t dim = 0; dim < shard.rank(); ++dim) {
      start.push_back(value.layout.range(dim, value.mesh().local_positions[i]).start);
    }
    const auto [place, is_new] = places.try_emplace(start.to_vector(), shards.size());
    if (is_new) {
      shards.push_back({{start, shard}});
    } else {
      shards[place->second].replicas.push_back(shard);
    }
  }
  return shards;
}

void copy_from_host(const Strided& out, const Strided& in) {
  if (out.backend().is_host() || (out.dtype == in.dtype && out.strides == in.strides)) {
    return copy(out, in);
  }
  const ValuePtr packed = unpooled_value(out.dtype, out.shape, out.memory_order());
  copy(packed->shards[0], in);
  copy(out, packed->shards[0]);
}

void check_room_to_upload(const Value& target) {
  const Immediately now;  // A placeholder would prove nothing.
  for (const Strided& shard : target.shards) {
    if (shard.backend().is_host() || shard.permuted(shard.memory_order()).is_contiguous()) continue;
    const Scratch trial(*shard.device, shard.dtype, shard.shape);
  }
}

void for_each_block(const Shape& shape, int64_t limit,
                    FunctionRef<void(const Shape& start, const Shape& size)> visit) {
  if (numel(shape) == 0) return;
  Shape step = shape;
  for (int64_t dim = rank(shape) - 1; dim >= 0; --dim) {
    step[dim] = std::clamp<int64_t>(limit, 1, shape[dim]);
    limit /= shape[dim];
  }
  Shape start = filled(rank(shape), 0);
  Shape size = step;
  while (true) {
    visit(start, size);
    int64_t dim = rank(shape) - 1;
    for (; dim >= 0; --dim) {
      start[dim] = start[dim] + step[dim] < shape[dim] ? start[dim] + step[dim] : 0;
      size[dim] = std::min(step[dim], shape[dim] - start[dim]);
      if (start[dim] > 0) break;
    }
    if (dim < 0) return;
  }
}

Shape shifted(Shape start, const Shape& offset) {
  for (int64_t dim = 0; dim < rank(start); ++dim) start[dim] += offset[dim];
  return start;
}

}  // namespace shardgrad::detail
