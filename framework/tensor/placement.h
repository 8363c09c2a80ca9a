// The middle of an op's path: choose its layouts, and bring its inputs to them.
#pragma once

#include "framework/sharding/choice.h"
#include "framework/tensor/dispatch.h"

namespace shardgrad::detail {

using Values = SmallVector<ValuePtr, 4>;

struct Placed {
  explicit Placed(const Mesh& where) : mesh(&where) {}

  const Mesh* mesh;
  Choice choice;
};

/// Replaces each of `operands`, the values of `inputs`, by the value that the kernel should see.
Placed place_operands(Rule& rule, Effect effect, Inputs inputs, Values& operands);

}  // namespace shardgrad::detail
