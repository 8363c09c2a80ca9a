// Commands can share a kernel if they visit the same elements in the same order, whatever shapes
// they give them: (8, 128, 256) and (1024, 256) are both the walk (262144).
#pragma once

#include <optional>

#include "backends/queue/command.h"

namespace shardgrad::detail {

/// The order in which a command visits its elements, in as few dimensions as strides allow.
struct Walk {
  /// At least two dimensions, and only the first two may have size 1. A norm or a product has rows
  /// and columns.
  Shape shape;
  /// The command's, each broadcast to `shape`. A product's factors, and absent arrays, stay as they
  /// are.
  std::vector<Strided> arrays;
};

/// Nothing for a command that cannot be part of a fused kernel.
std::optional<Walk> walk_of(const Command& command);

/// The shape that divides the elements wherever either of these does: (6, 4) and (2, 12) give
/// (2, 3, 4), but (6, 4) and (4, 6) give nothing.
std::optional<Shape> common_shape(const Shape& a, const Shape& b);

/// An array of a walk, in a shape from `common_shape`.
Strided refined(const Strided& array, const Shape& shape);

}  // namespace shardgrad::detail
