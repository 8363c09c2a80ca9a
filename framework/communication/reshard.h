// Moves values between layouts and meshes. Every collective that the library runs is issued here.
#pragma once

#include <span>

#include "framework/storage/value.h"

namespace shardgrad::detail {

enum class Sharing : uint8_t {
  allowed,  // The result is only read, so a slice may point into the source.
  never,    // The result is row-major, in memory of its own.
};

/// The same value in another layout, on any mesh.
ValuePtr reshard(const ValuePtr& value, const Mapping& target, Sharing sharing);

/// Combines the parts along one mesh axis of each value, in place and as one collective.
class AllReduce {
 public:
  /// The values are Partial on that axis, and share a mesh and a dtype. They become Replicated on
  /// it, but hold the result only after `wait`.
  AllReduce(std::span<const std::shared_ptr<Value>> values, size_t axis, Combine combine);
  void wait();

 private:
  std::vector<std::unique_ptr<InFlight>> in_flight_;
};

/// The value in a layout from which this process can read any element.
ValuePtr readable(const ValuePtr& value);

/// Fills `out` with the elements of a readable value from the index `start` on.
void read_window(const Strided& out, const Shape& start, const Value& value);

/// The same, of just the elements that one shard holds.
void read_overlap(const Strided& out, const Shape& start, const Value& value, size_t shard);

/// ShardingError if it has an Unknown placement.
void check_known(const Layout& layout);

}  // namespace shardgrad::detail
