// Copies out of a value's shards: to the host, or to the devices of another mesh.
#pragma once

#include "framework/storage/value.h"

namespace shardgrad::detail {

/// An error if it is on meta, or has an Unknown placement.
void check_has_values(const Layout& layout);

/// The value in a layout from which this process can read any element. Every process of its mesh
/// makes this call.
ValuePtr readable(const ValuePtr& value);

/// Fills `out` with the elements of a readable value from the index `start` on.
void read_window(const Strided& out, const Shape& start, const Value& value);

/// The same, of just the elements that one shard holds.
void read_overlap(const Strided& out, const Shape& start, const Value& value, size_t shard);

/// A row-major copy on another mesh, in a mapping that is not Partial.
std::shared_ptr<Value> transfer(const ValuePtr& value, const Mapping& target);

}  // namespace shardgrad::detail
