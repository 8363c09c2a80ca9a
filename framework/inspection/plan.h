// What a ShardingPlan holds.
#pragma once

#include <shardgrad/framework/plan.h>

#include "framework/graph/graph.h"
#include "framework/sharding/propagation.h"

namespace shardgrad::detail {

struct Plan {
  std::map<uint64_t, Propagation::Result> results;  // By tensor id.
  // What the plan prints. Vertices, so that a name given later still shows.
  std::vector<std::shared_ptr<Vertex>> annotations, read;

  /// Null unless there are annotations, all on one mesh.
  [[nodiscard]] const Mesh* only_mesh() const;

  static const Plan& of(const ShardingPlan& plan) { return *plan.plan_; }
  static ShardingPlan wrap(Plan plan) {
    return ShardingPlan(std::make_shared<const Plan>(std::move(plan)));
  }
};

}  // namespace shardgrad::detail
