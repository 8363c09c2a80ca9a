// Placing a model on a mesh. These change its tensors in place, all or none, so ties, handles
// and optimizers survive.
#pragma once

#include <shardgrad/framework/plan.h>
#include <shardgrad/ops/nn/module.h>

namespace shardgrad {
namespace nn {

struct ShardRule {
  std::string pattern;  ///< A dotted name, in which "*" is any text.
  std::vector<Placement> placements;
};

/// Each parameter and buffer follows the first rule that matches any of its names, and the rest are
/// replicated. A rule that matches nothing is an error, and so is one that spells out a name of a
/// tied tensor and disagrees with the rule of another.
void shard(Module& module, const DeviceMesh& mesh, const std::vector<ShardRule>& rules = {});

/// Each parameter and buffer goes where the plan says. One that no annotation reached is
/// replicated on the plan's mesh or, if the plan has several, stays where it is.
void shard(Module& module, const ShardingPlan& plan);

/// Splits every parameter further along this axis of its mesh, and gathers each only while it is in
/// use. One that is already split along the axis, or has no dimension, stays as it is.
void fully_shard(Module& module, std::string_view mesh_axis);

}  // namespace nn

SHARDGRAD_PRINTABLE(nn::ShardRule);

namespace nn {
using shardgrad::to_string;
}

}  // namespace shardgrad
