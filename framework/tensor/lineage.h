// A value's lineage is a hash of the ops and the host data that made it. Processes compare it at
// each collective, which tells `sum(a)` in one from `sum(b)` in another. It is kept only on meshes
// that span processes, and never depends on the elements of a shard, so no GPU is read for it.
#pragma once

#include <shardgrad/backends/dtype.h>

#include <bit>

#include "backends/api/hash.h"
#include "framework/tensor/value.h"

namespace shardgrad::detail {

/// A hash of the next op's arguments that are not tensors. Set it with Scoped.
inline constinit thread_local uint64_t op_arguments = 0;

inline uint64_t hash_number(uint64_t hash, Scalar number) {
  return hash_next(hash, std::bit_cast<uint64_t>(number.as<double>()));
}

/// 0 if nothing is known.
uint64_t lineage_of(const Value& value);

/// Of the results of the op of this name, from its inputs' lineages and `op_arguments`.
uint64_t lineage_after(std::string_view op, std::span<const uint64_t> inputs);

/// For a value that was made or written to. The other views of its memory change too.
void set_lineage(const Value& value, uint64_t lineage);

/// For a value that was put together from pieces, which no other process sees. They are numbered.
void set_fresh_lineage(const Value& value);

/// For a new view. Its base keeps its own.
void set_view_lineage(const ValuePtr& view, uint64_t lineage);

}  // namespace shardgrad::detail
