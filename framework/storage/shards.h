// Filling a value from outside its mesh: which shards differ, and how to walk one in blocks.
#pragma once

#include "framework/storage/value.h"

namespace shardgrad::detail {

/// An array that holds a box of some tensor.
struct HeldBox {
  Shape start;  // In the whole tensor.
  Strided array;
};

/// A shard with elements, and the other local ones that hold the same.
struct DistinctShard : HeldBox {
  std::vector<Strided> replicas;

  void copy_to_replicas() const;
};

/// Of a value that is neither Partial nor Unknown.
std::vector<DistinctShard> distinct_shards(const Value& value);

/// A copy that converts and packs on the host, so that a GPU needs no room beyond a dense `out`.
void copy_from_host(const Strided& out, const Strided& in);

/// An upload to a shard with gaps does need some. This finds out in advance whether there is any.
void check_room_to_upload(const Value& target);

/// Cuts a shape into boxes of at most `limit` elements that follow each other in row-major order.
void for_each_block(const Shape& shape, int64_t limit,
                    FunctionRef<void(const Shape& start, const Shape& size)> visit);

/// start + offset, index by index.
Shape shifted(Shape start, const Shape& offset);

}  // namespace shardgrad::detail
