// Picks the layouts in which an op runs. docs/sharding.md states the rules.
#pragma once

#include <span>

#include "framework/sharding/rule.h"

namespace shardgrad::detail {

/// Where an input is now, on the op's mesh.
struct InputSharding {
  Mapping mapping;
  bool is_parameter = false;
};

struct Choice {
  SmallVector<Mapping, 4> inputs;
  SmallVector<Mapping, 1> outputs;
  /// Per mesh axis, how Partial outputs combine. Only a sum may stay pending.
  std::array<Combine, kMaxMeshAxes> combine{};

  /// On the fast path no mappings are listed for the inputs, which all stay as they are.
  [[nodiscard]] bool keeps_inputs() const { return inputs.empty(); }
};

/// `inputs` has an entry for each of the rule's, those left out included.
Choice choose(const Rule& rule, const Mesh& mesh, std::span<const InputSharding> inputs);

/// For a write: the other inputs come to the layout of the first, which is not Partial.
Choice follow_first_input(const Rule& rule, const Mapping& first);

}  // namespace shardgrad::detail
