// A tensor on meta has no elements, but it may know how to make them: see dispatch/recorded_op.h.
#pragma once

#include "framework/storage/value.h"

namespace shardgrad::detail {

struct RecordedOp;

/// Of one array on one device. A tensor and its views share it, and each finds its own elements
/// there by `Value::offset` and `Value::strides`, whatever its layout.
struct Recipe {
  Shape shape, strides;
  std::shared_ptr<RecordedOp> record;  // The last that made or wrote to the array...
  size_t result;                       // ...and which of its results that is.
  uint64_t version;  // Of the storage then. Any other write leaves the recipe stale.

  /// Whether the value is the array itself, and not a part or a rearrangement of it.
  [[nodiscard]] bool is_whole(const Value& value) const {
    return value.offset == 0 && value.layout.shape == shape && value.strides == strides;
  }
};

inline bool has_current_recipe(const Value& value) {
  return value.recipe && value.recipe->version == value.root()->version;
}

}  // namespace shardgrad::detail
