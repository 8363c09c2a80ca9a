// Which collectives take a tensor from one layout to another, and what they cost.
#pragma once

#include <shardgrad/framework/communication.h>

#include "framework/sharding/mapping.h"

namespace shardgrad::detail {

/// A change of one mesh axis's placement.
struct ReshardStep {
  enum class Kind : uint8_t {
    all_reduce,      // Partial to Replicated.
    all_gather,      // Sharded to Replicated.
    reduce_scatter,  // Partial to Sharded.
    all_to_all,      // From splitting one dimension to splitting another.
    slice,           // Replicated to Sharded.
    keep_one,        // Replicated to Partial: the other copies become zeros.
    relabel,         // Anything, along an axis of one device.
  };
  Kind kind;
  size_t axis;
  Mapping result;
  int64_t bytes;  // Of the whole value within the largest group.

  [[nodiscard]] bool communicates() const { return kind < Kind::slice; }
  [[nodiscard]] Collective collective() const { return static_cast<Collective>(kind); }
};

struct ReshardPlan {
  SmallVector<ReshardStep, 4> steps;

  [[nodiscard]] bool communicates() const;
  /// The bytes that each device sends, on a ring.
  [[nodiscard]] double cost() const;
};

/// The steps from one layout to another on the same mesh. Neither may be Unknown.
ReshardPlan plan_reshard(const Layout& from, const Mapping& to);

/// The bytes that one group along this axis holds of the value, counting replicas and parts once.
int64_t group_bytes(const Layout& layout, size_t axis);

}  // namespace shardgrad::detail
