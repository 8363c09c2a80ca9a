#include "framework/sharding/mesh.h"

#include <algorithm>
#include <unordered_map>

#include "backends/api/process_group.h"
#include "backends/base/fail.h"

namespace shardgrad {
namespace detail {
namespace {

constexpr std::string_view kBareAxis = "_";

std::vector<int64_t> positions_here(const std::vector<Device>& devices) {
  std::vector<int64_t> positions;
  for (int64_t position = 0; position < std::ssize(devices); ++position) {
    if (ProcessGroup::is_local(devices[position])) positions.push_back(position);
  }
  return positions;
}

void check_mesh(const std::vector<Device>& devices, const Shape& shape,
                const std::vector<std::string>& names) {
  if (const int64_t size = checked_mesh_size(shape); size != std::ssize(devices)) {
    fail<ValueError>("a mesh of shape {} needs {} devices, not {}", shape, size, devices.size());
  }
  if (names.size() != shape.size()) {
    fail<ValueError>("a mesh of shape {} needs {} axis names, not {}", shape, shape.size(),
                     names.size());
  }
  for (const std::string& name : names) {
    if (name.empty()) fail<ValueError>("a mesh axis needs a name");
    if (std::ranges::count(names, name) > 1) {
      fail<ValueError>("a mesh cannot have two axes named {}", in_quotes(name));
    }
  }
  for (const Device device : devices) {
    if (&LocalDevice::of(device).kernels() != &LocalDevice::of(devices[0]).kernels() ||
        ProcessGroup::of(device) != ProcessGroup::of(devices[0])) {
      fail<ValueError>("a mesh cannot mix the devices {} and {}", devices[0], device);
    }
  }
}

}  // namespace

int64_t checked_mesh_size(const Shape& shape) {
  if (shape.empty() || shape.size() > kMaxMeshAxes) {
    fail<ValueError>("a mesh has 1 to {} axes, not {}", kMaxMeshAxes, shape.size());
  }
  int64_t size = 1;
  for (const int64_t length : shape) {
    if (length < 1) fail<ValueError>("a mesh cannot have the shape {}: sizes start at 1", shape);
    if (length > kMaxMeshSize / size) {
      fail<ValueError>("a mesh of shape {} passes the limit of {} devices", shape, kMaxMeshSize);
    }
    size *= length;
  }
  return size;
}

Mesh::Mesh(std::vector<Device> members, Shape sizes, std::vector<std::string> axis_names,
           const Mesh* twin_of)
    : devices(std::move(members)),
      shape(std::move(sizes)),
      names(std::move(axis_names)),
      local_positions(twin_of != nullptr || devices[0].is_meta() ? std::vector<int64_t>{0}
                                                                 : positions_here(devices)),
      handle_(twin_of != nullptr ? twin_of : this),
      strides_(row_major_strides(shape)),
      is_bare_device_(size() == 1 && names.size() == 1 && names[0] == kBareAxis),
      is_all_local_(twin_of != nullptr || std::ranges::all_of(devices, ProcessGroup::is_local)),
      is_meta_(twin_of != nullptr || devices[0].is_meta()) {
  for (const int64_t position : local_positions) {
    local_devices_.push_back(is_dry_run() ? &dry_run_device()
                                          : &LocalDevice::of(devices[position]));
  }
}

const Mesh& Mesh::for_dry_run() const {
  if (is_dry_run()) return *this;
  const Mesh* existing = twin_;
  if (existing != nullptr) return *existing;
  std::unique_ptr<const Mesh> made(new Mesh(devices, shape, names, this));
  return twin_.compare_exchange_strong(existing, made.get()) ? *made.release() : *existing;
}

const Mesh& Mesh::intern(std::vector<Device> devices, Shape shape, std::vector<std::string> names) {
  check_mesh(devices, shape, names);
  size_t hash = std::hash<std::string>()(names[0]);
  for (const Device device : devices) hash = hash * 31 + device.index();

  static constinit ProcessLock lock;
  const ProcessLock::Hold hold(lock);
  static auto* const meshes = new std::unordered_multimap<size_t, const Mesh*>;
  for (auto [entry, end] = meshes->equal_range(hash); entry != end; ++entry) {
    const Mesh& mesh = *entry->second;
    if (mesh.devices == devices && mesh.shape == shape && mesh.names == names) return mesh;
  }
  const auto* mesh = new Mesh(std::move(devices), std::move(shape), std::move(names), nullptr);
  return *meshes->emplace(hash, mesh)->second;
}

const Mesh& Mesh::of(Device device) {
  static constinit thread_local const Mesh* last = nullptr;
  if (last == nullptr || last->devices[0] != device) {
    last = &intern({device}, {1}, {std::string(kBareAxis)});
  }
  return *last;
}

size_t Mesh::find_axis(std::string_view name) const {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) fail<ValueError>("{} has no axis {}", handle_, in_quotes(name));
  return found - names.begin();
}

void Mesh::check_position(int64_t position) const {
  if (position < 0 || position >= size()) {
    fail<IndexError>("position {} is out of range for {}", position, handle_);
  }
}

size_t Mesh::shard_at(int64_t position) const {
  check_position(position);
  const auto found = std::ranges::lower_bound(local_positions, position);
  if (found == local_positions.end() || *found != position) {
    fail<ShardingError>("position {} of {} is in another process", position, handle_);
  }
  return found - local_positions.begin();
}

DeviceMesh make_mesh(const std::vector<MeshAxis>& axes, Device (*device)(int)) {
  Shape shape;
  std::vector<std::string> names;
  for (const MeshAxis& axis : axes) {
    shape.push_back(axis.size);
    names.push_back(axis.name);
  }
  std::vector<Device> devices;
  const int64_t size = checked_mesh_size(shape);
  devices.reserve(size);
  for (int i = 0; i < size; ++i) devices.push_back(device(i));
  return {std::move(devices), shape, std::move(names)};
}

}  // namespace detail

DeviceMesh::DeviceMesh(std::vector<Device> devices, Shape shape,
                       std::vector<std::string> axis_names)
    : mesh_(&detail::Mesh::intern(std::move(devices), std::move(shape), std::move(axis_names))) {}

const Shape& DeviceMesh::shape() const { return mesh_->shape; }
const std::vector<std::string>& DeviceMesh::axis_names() const { return mesh_->names; }
const std::vector<Device>& DeviceMesh::devices() const { return mesh_->devices; }
int64_t DeviceMesh::size() const { return mesh_->size(); }
int64_t DeviceMesh::axis_size(std::string_view name) const {
  return mesh_->axis_size(mesh_->find_axis(name));
}
std::vector<int64_t> DeviceMesh::local_positions() const { return mesh_->local_positions; }

DeviceMesh submesh(const DeviceMesh& mesh, std::string_view axis, int64_t index) {
  const detail::Mesh& whole = detail::Mesh::of(mesh);
  const size_t cut = whole.find_axis(axis);
  if (index < 0 || index >= whole.axis_size(cut)) {
    detail::fail<IndexError>("submesh: index {} is out of range for the axis {} of {}", index,
                             detail::in_quotes(axis), mesh);
  }
  Shape shape;
  std::vector<std::string> names;
  for (size_t each = 0; each < whole.axis_count(); ++each) {
    if (each == cut && whole.axis_count() > 1) continue;
    shape.push_back(each == cut ? 1 : whole.axis_size(each));
    names.push_back(whole.names[each]);
  }
  const int64_t run =
      whole.with_coordinate(0, cut, 1);  // So many positions in a row share an index.
  std::vector<Device> devices;
  for (int64_t first = index * run; first < whole.size(); first += run * whole.axis_size(cut)) {
    devices.insert(devices.end(), whole.devices.begin() + first,
                   whole.devices.begin() + first + run);
  }
  return {std::move(devices), shape, std::move(names)};
}

std::string to_string(const MeshAxis& axis) {
  return detail::format("{}={}", detail::escaped(axis.name), axis.size);
}

std::string to_string(const DeviceMesh& mesh) {
  if (detail::Mesh::of(mesh).is_bare_device()) {
    return detail::format("DeviceMesh({})", mesh.devices()[0]);
  }
  std::vector<MeshAxis> axes;
  for (const std::string& name : mesh.axis_names()) axes.push_back({name, mesh.axis_size(name)});
  return "DeviceMesh(" + detail::join(axes) + ")";
}

}  // namespace shardgrad
