#pragma once

#include "framework/primitives/elementwise.h"
#include "ops/common.h"

namespace shardgrad::detail {

/// For the ops that autocast keeps out of 16 bits.
inline Tensor map_in_float32(const Elementwise& op, const Tensor& x) {
  const OpScope scope(op.name);
  return map(op, autocast_wide(x));
}

}  // namespace shardgrad::detail
