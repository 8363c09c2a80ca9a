// The groups of devices that a collective runs among, with their communicators.
#pragma once

#include "backends/api/communicator.h"
#include "framework/sharding/mesh.h"

namespace shardgrad::detail {

/// The positions of a mesh that differ along one axis only.
struct DeviceGroup {
  std::vector<size_t> shards;  // Its members in this process, as indices of `local_positions`.
  std::unique_ptr<Communicator> communicator;
};

/// Those that have a member here, in an order that all processes share. The first call for an axis
/// makes its communicators, and waits for the other processes to. A mesh on meta has none.
const std::vector<DeviceGroup>& groups_along(const Mesh& mesh, size_t axis);

}  // namespace shardgrad::detail
