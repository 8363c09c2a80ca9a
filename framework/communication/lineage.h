// A value's lineage is a hash of the ops and the host data that made it. Processes compare it at
// each collective, which tells `sum(a)` in one from `sum(b)` in another. It is kept only on meshes
// that span processes, and never depends on the elements of a shard, so no GPU is read for it.
#pragma once

#include "framework/context/digest.h"
#include "framework/storage/value.h"

namespace shardgrad::detail {

/// 0 if nothing is known.
uint64_t lineage_of(const Value& value);

/// Of the results of the op of this digest, from its inputs' lineages.
uint64_t lineage_after(const Digest& op, std::span<const uint64_t> inputs);

/// For a value that was made or written to. The other views of its memory change too.
void set_lineage(const Value& value, uint64_t lineage);

/// For a value that was put together from shards, which no other process sees. They are numbered.
void set_fresh_lineage(const Value& value);

/// For a new view. Its base keeps its own.
void set_view_lineage(Value& view, uint64_t lineage);

}  // namespace shardgrad::detail
