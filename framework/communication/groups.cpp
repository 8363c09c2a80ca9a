#include "framework/communication/groups.h"

#include <map>

#include "backends/api/backend.h"
#include "backends/api/process_group.h"
#include "backends/queue/front.h"

namespace shardgrad::detail {
namespace {

struct Groups {
  ProcessLock lock;
  std::optional<std::vector<DeviceGroup>> made;
};

Groups& entry_for(const Mesh& mesh, size_t axis) {
  static constinit ProcessLock lock;
  const ProcessLock::Hold hold(lock);
  static auto* const all = new std::map<std::pair<const Mesh*, size_t>, Groups>;  // As meshes last.
  return (*all)[{&mesh, axis}];
}

std::vector<DeviceGroup> make_groups(const Mesh& mesh, size_t axis) {
  std::vector<DeviceGroup> groups;
  for (int64_t first = 0; !mesh.is_meta() && first < mesh.size(); ++first) {
    if (mesh.coordinate(first, axis) != 0) continue;
    DeviceGroup group;
    std::vector<Device> members;
    for (int64_t i = 0; i < mesh.axis_size(axis); ++i) {
      const int64_t position = mesh.with_coordinate(first, axis, i);
      members.push_back(mesh.devices[position]);
      if (ProcessGroup::is_local(members.back())) group.shards.push_back(mesh.shard_at(position));
    }
    if (group.shards.empty()) continue;
    group.communicator = front_for(mesh.backend().make_communicator(members), members);
    groups.push_back(std::move(group));
  }
  return groups;
}

}  // namespace

const std::vector<DeviceGroup>& groups_along(const Mesh& mesh, size_t axis) {
  Groups& groups = entry_for(mesh, axis);
  const ProcessLock::Hold hold(groups.lock);
  if (!groups.made) groups.made = make_groups(mesh, axis);
  return *groups.made;
}

}  // namespace shardgrad::detail
