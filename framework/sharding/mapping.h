// Where the shards of a tensor lie. `Mapping` and `Layout` are the plain values inside the public
// `DeviceMapping` and `TensorLayout`, and `Plain` converts between the two.
#pragma once

#include <shardgrad/framework/layout.h>

#include <span>
#include <tuple>
#include "framework/sharding/mesh.h"

namespace shardgrad::detail {

using Use = AxisUse::Kind;

/// Shard `index` of `whole`, cut into `count` shards of ceil(length / count).
constexpr Range cut(Range whole, int64_t count, int64_t index) {
  const int64_t step = ceil_div(whole.stop - whole.start, count);
  const int64_t start = std::min(whole.start + index * step, whole.stop);
  return {start, std::min(start + step, whole.stop)};
}

constexpr int64_t length(Range range) { return range.stop - range.start; }

/// Some elements of one dimension, all in range.
struct Span {
  int64_t dim, start, count, step = 1;

  [[nodiscard]] auto attributes() const { return std::tie(dim, start, count, step); }
  /// Which of the span's elements, counted from 0, lie in this part of the dimension.
  [[nodiscard]] Range within(Range part) const {
    const auto before = [&](int64_t index) {
      return std::min(ceil_div(std::max<int64_t>(index - start, 0), step), count);
    };
    return {before(part.start), before(part.stop)};
  }
};

/// Turns a whole tensor's shape into that of the shard at a mesh position.
void cut_to_shard(Shape& shape, const Mapping& mapping, int64_t position);

/// Whether cutting these two lengths along the axes gives shards in the same proportions.
bool cuts_agree(int64_t a, int64_t b, const Mesh& mesh, std::span<const size_t> axes);

/// The mapping with its negative dimensions counted from the front; ShardingError if it splits a
/// dimension that the shape lacks.
Mapping fitted(const Mapping& mapping, const Shape& shape);

/// Whether an earlier mesh axis is always the outer, so that placements alone tell the mapping.
bool has_default_order(const Mapping& mapping);

/// For messages: "float32 [6, 5] on cpu:0", or "... on {dp: Replicated, tp: Sharded(1)}".
std::string describe(const Layout& layout);

/// The C++ expression that makes this mapping, given a variable `mesh`.
std::string spelled_in_cpp(const Mapping& mapping, int64_t rank);

}  // namespace shardgrad::detail
