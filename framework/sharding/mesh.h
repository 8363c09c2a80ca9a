#pragma once

#include <shardgrad/framework/detail/mapping.h>
#include <shardgrad/framework/mesh.h>

#include <memory>

#include "backends/api/communicator.h"
#include "backends/base/spin_lock.h"

namespace shardgrad::detail {

inline constexpr int64_t kMaxMeshSize = 65536;

/// What a DeviceMesh points to. Equal meshes are one object, which is never destroyed.
class Mesh {
 public:
  /// The positions that differ along one axis only.
  struct Group {
    std::vector<size_t> shards;  // Its members in this process, as indices of `local_positions`.
    std::unique_ptr<Communicator> communicator;
  };

  static const Mesh& intern(std::vector<Device> devices, Shape shape,
                            std::vector<std::string> names);
  static const Mesh& of(const DeviceMesh& mesh) { return *mesh.mesh_; }
  /// The mesh that a bare device stands for.
  static const Mesh& of(Device device);

  [[nodiscard]] const DeviceMesh& handle() const { return handle_; }
  [[nodiscard]] size_t axis_count() const { return names.size(); }
  [[nodiscard]] int64_t axis_size(size_t axis) const { return shape[static_cast<int64_t>(axis)]; }
  /// ValueError if there is none of that name.
  [[nodiscard]] size_t find_axis(std::string_view name) const;
  [[nodiscard]] int64_t size() const { return std::ssize(devices); }
  [[nodiscard]] int64_t coordinate(int64_t position, size_t axis) const {
    return position / strides_[static_cast<int64_t>(axis)] % axis_size(axis);
  }
  [[nodiscard]] bool is_bare_device() const { return is_bare_device_; }
  /// A tensor here may meet one on any mesh, where it counts as replicated.
  [[nodiscard]] bool is_bare_cpu() const { return is_bare_device_ && devices[0].is_cpu(); }
  [[nodiscard]] bool is_all_local() const { return local_positions.size() == devices.size(); }
  /// The index in `local_positions`; an error if the position is not in this process.
  [[nodiscard]] size_t shard_at(int64_t position) const;
  [[nodiscard]] LocalDevice& device_of(size_t shard) const {
    return LocalDevice::of(devices[local_positions[shard]]);
  }
  void check_position(int64_t position) const;

  /// The groups along an axis that have a member here, in an order that all processes share.
  [[nodiscard]] const std::vector<Group>& groups(size_t axis) const;

  const std::vector<Device> devices;
  const Shape shape;
  const std::vector<std::string> names;
  const std::vector<int64_t> local_positions;

 private:
  Mesh(std::vector<Device> members, Shape sizes, std::vector<std::string> axis_names);

  DeviceMesh handle_{this};
  Shape strides_;
  bool is_bare_device_;
  mutable ProcessLock groups_lock_;
  mutable std::array<std::vector<Group>, kMaxMeshAxes> groups_;
};

/// The number of positions on these axes; ValueError if no mesh can have them.
int64_t checked_mesh_size(const Shape& shape);

}  // namespace shardgrad::detail
