// Values that enter a mesh from outside it must be the same in all of its processes. Each check is
// a call that they all make, and costs nothing on a mesh of one process.
#pragma once

#include <shardgrad/framework/tensor.h>

#include "backends/api/philox.h"
#include "framework/storage/value.h"

namespace shardgrad::detail {

/// ValueError in all, unless each process has the same array. Gives its hash, or 0 if unchecked.
uint64_t check_same_data(const Mesh& mesh, const Strided& array);
/// The same, of a value that lies within this process.
uint64_t check_same_data(const Mesh& mesh, const ValuePtr& value);

/// ValueError in all, unless the shards that the layout calls replicas are equal. There is one
/// shard for each local position.
void check_replicas(const Layout& layout, std::span<const Strided> shards);

/// ValueError in all, unless each process is at the same draw.
void check_same_draw(const Mesh& mesh, Draw draw);

}  // namespace shardgrad::detail
