// The middle of an op's path: choose its layouts, and bring its inputs to them.
#pragma once

#include "framework/dispatch/dispatch.h"
#include "framework/sharding/choice.h"

namespace shardgrad::detail {

/// What the kernel reads, borrowed from the inputs or from `Placed`. Null for one that is left out.
using Operands = SmallVector<const Value*, 4>;
using Values = SmallVector<ValuePtr, 4>;

struct Placed {
  explicit Placed(const Mesh& where) : mesh(&where) {}

  const Mesh* mesh;
  Choice choice;
  /// Owns the operands, unless they were all in place, which spares a small op the counting.
  Values operands;
};

/// Points each of `operands`, the values of `inputs`, to the value that the kernel should see.
Placed place_operands(Rule& rule, Effect effect, Inputs inputs, Operands& operands);

}  // namespace shardgrad::detail
