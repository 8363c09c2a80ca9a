// A grid of devices with named axes.
#pragma once

#include <shardgrad/framework/detail/mapping.h>
#include <shardgrad/framework/mesh.h>

#include <atomic>

#include "backends/api/local_device.h"
#include "backends/api/shapes.h"

namespace shardgrad::detail {

inline constexpr int64_t kMaxMeshSize = 65536;

/// What a DeviceMesh points to. Equal meshes are one object, which is never destroyed.
class Mesh {
 public:
  static const Mesh& intern(std::vector<Device> devices, Shape shape,
                            std::vector<std::string> names);
  static const Mesh& of(const DeviceMesh& mesh) { return *mesh.mesh_; }
  /// The mesh of a *bare* device, which the program has named without making a mesh of it.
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
  /// The position that has this coordinate along the axis, and the other's along the rest.
  [[nodiscard]] int64_t with_coordinate(int64_t other, size_t axis, int64_t index) const {
    return other + (index - coordinate(other, axis)) * strides_[static_cast<int64_t>(axis)];
  }
  [[nodiscard]] bool is_bare_device() const { return is_bare_device_; }
  [[nodiscard]] bool is_bare_cpu() const { return is_bare_device_ && devices[0].is_cpu(); }
  /// Whether a tensor here may meet one on that other mesh, where it counts as replicated. A bare
  /// meta device stands for the CPU in a program that has made it the default.
  [[nodiscard]] bool may_join(const Mesh& other) const {
    if (is_bare_cpu()) return !other.is_bare_cpu();
    return is_bare_device_ && is_meta_ && other.is_meta_ && !other.is_bare_device_;
  }
  /// Whether no other process owns any of its devices.
  [[nodiscard]] bool is_all_local() const { return is_all_local_; }
  [[nodiscard]] bool is_meta() const { return is_meta_; }
  /// The index in `local_positions`; an error if the position is not in this process.
  [[nodiscard]] size_t shard_at(int64_t position) const;
  [[nodiscard]] LocalDevice& device_of(size_t shard) const { return *local_devices_[shard]; }
  [[nodiscard]] Backend& backend() const {
    return (is_dry_run() ? dry_run_device() : LocalDevice::of(devices[0])).backend();
  }
  void check_position(int64_t position) const;

  /// A twin of this mesh for plan_sharding. It runs on a hidden meta device, so that a plan touches
  /// neither real memory nor the program's own meta devices. Its handle is this one's.
  [[nodiscard]] const Mesh& for_dry_run() const;
  [[nodiscard]] bool is_dry_run() const { return handle_.mesh_ != this; }

  const std::vector<Device> devices;
  const Shape shape;
  const std::vector<std::string> names;
  /// Those whose shards this process holds, which may be none. On meta, just the first.
  const std::vector<int64_t> local_positions;

 private:
  Mesh(std::vector<Device> members, Shape sizes, std::vector<std::string> axis_names,
       const Mesh* twin_of);

  DeviceMesh handle_;
  Shape strides_;
  bool is_bare_device_, is_all_local_, is_meta_;
  SmallVector<LocalDevice*, 2> local_devices_;
  mutable std::atomic<const Mesh*> twin_ = nullptr;
};

/// The number of positions on these axes; ValueError if no mesh can have them.
int64_t checked_mesh_size(const Shape& shape);

}  // namespace shardgrad::detail
