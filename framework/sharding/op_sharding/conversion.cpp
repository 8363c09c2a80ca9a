// Between OpSharding and our layouts.
#include <algorithm>

#include "backends/base/fail.h"
#include "backends/base/function_ref.h"
#include "framework/sharding/mapping.h"
#include "framework/sharding/op_sharding/tiling.h"

namespace shardgrad {

using namespace detail;

namespace {

using Type = OpSharding::Type;

struct Subgroup {
  Type type;
  Use use;
};
// In XLA's order, which is also that of Tiling's roles.
constexpr std::array<Subgroup, 3> kSubgroups{{{Type::manual, Use::unknown},
                                              {Type::unreduced, Use::partial},
                                              {Type::replicated, Use::replicated}}};

// ---- To XLA

// XLA cuts a dimension once, and we cut it axis by axis.
void check_same_boundaries(const Layout& layout, int64_t dim) {
  const Mesh& mesh = *layout.mapping.mesh;
  const AxisList axes = layout.mapping.axes_of(dim);
  if (axes.size() < 2 || numel(layout.shape) == 0) return;
  for (int64_t position = 0; position < mesh.size(); ++position) {
    int64_t count = 1, index = 0;
    for (const size_t axis : axes) {
      count *= mesh.axis_size(axis);
      index = index * mesh.axis_size(axis) + mesh.coordinate(position, axis);
    }
    const Range ours = layout.range(dim, position);
    const Range theirs = cut({0, layout.shape[dim]}, count, index);
    if (ours == theirs || length(ours) + length(theirs) == 0) continue;
    fail<ShardingError>(
        "XLA cannot describe {}: of dimension {}, position {} holds {}, where XLA would put {}; "
        "pad that dimension to a multiple of {}",
        describe(layout), dim, position, ours, theirs, count);
  }
}

// The mesh transposed to this order of axes, in XLA's shortest spelling: with no axes of size 1,
// and with those that stay neighbours merged.
void set_iota(OpSharding& sharding, const Mesh& mesh, const AxisList& order) {
  struct Run {
    int64_t size, stride;
  };
  const Shape strides = row_major_strides(mesh.shape);
  std::vector<Run> runs;
  for (const size_t axis : order) {
    const Run next{mesh.axis_size(axis), strides[static_cast<int64_t>(axis)]};
    if (next.size == 1) continue;
    if (!runs.empty() && runs.back().stride == next.size * next.stride) {
      runs.back() = {runs.back().size * next.size, next.stride};
    } else {
      runs.push_back(next);
    }
  }
  sharding.iota_reshape_dims.resize(runs.size());
  for (const Run& run : runs) {
    const auto dim = std::ranges::count_if(runs, [&](Run r) { return r.stride > run.stride; });
    sharding.iota_reshape_dims[dim] = run.size;
    sharding.iota_transpose_perm.push_back(static_cast<int32_t>(dim));
  }
}

// ---- From XLA

void give_role(Mapping& mapping, size_t axis, int64_t role, const Tiling& tiling) {
  if (role < tiling.rank()) return mapping.split(axis, role);
  mapping.set(axis, kSubgroups[role - tiling.rank()].use);
}

// Checks the sharding, and gives nothing if it has tiles.
std::optional<DeviceMapping> untiled_mapping(const OpSharding& sharding,
                                             const std::vector<Device>& devices,
                                             FunctionRef<DeviceMesh()> mesh) {
  check_devices(sharding, std::ssize(devices));
  if (sharding.type == Type::unknown) {
    fail<ShardingError>("{} is a placeholder, which does not say where an array lives", sharding);
  }
  if (sharding.type == Type::maximal) return devices[sharding.tile_assignment_devices[0]];
  if (sharding.type == Type::other) {
    const int64_t rank = Tiling(sharding).rank();
    if (rank > kMaxRank) {
      fail<ShardingError>("a tensor has at most {} dimensions, not {}", kMaxRank, rank);
    }
    if (devices.size() > 1) return std::nullopt;
  }
  Mapping mapping{&Mesh::of(mesh())};
  for (const auto& [type, use] : kSubgroups) {
    if (type != sharding.type) continue;
    for (size_t axis = 0; axis < mapping.mesh->axis_count(); ++axis) mapping.set(axis, use);
  }
  return Plain::wrap(mapping);
}

// Finds the role of each mesh axis from one step along it, and then checks that on every device.
class MeshFit {
 public:
  MeshFit(const Tiling& tiling, const Mesh& mesh)
      : tiling_(tiling),
        mesh_(mesh),
        strides_(row_major_strides(mesh.shape)),
        places_(mesh.size()),
        axes_(tiling.role_sizes().size()) {
    int64_t index = 0;
    for (const int64_t device : tiling.devices()) places_[device] = tiling.place_at(index++);
    for (size_t axis = 0; axis < mesh.axis_count(); ++axis) {
      if (mesh.axis_size(axis) == 1) continue;
      int64_t role = 0;
      while (step(axis)[role] == places_[0][role]) ++role;
      axes_[role].push_back(axis);
    }
    for (int64_t dim = 0; dim < tiling.rank(); ++dim) {
      std::ranges::sort(axes_[dim], std::greater(), [&](size_t axis) { return step(axis)[dim]; });
    }
  }

  [[nodiscard]] Mapping mapping() const {
    Mapping mapping{&mesh_};
    for (int64_t role = 0; role < std::ssize(axes_); ++role) {
      int64_t size = 1;
      for (const size_t axis : axes_[role]) {
        give_role(mapping, axis, role, tiling_);
        size *= mesh_.axis_size(axis);
      }
      if (size != tiling_.role_sizes()[role]) misfit();
    }
    for (int64_t position = 0; position < mesh_.size(); ++position) check(position);
    return mapping;
  }

 private:
  [[nodiscard]] int64_t stride(size_t axis) const { return strides_[static_cast<int64_t>(axis)]; }
  [[nodiscard]] const Shape& step(size_t axis) const { return places_[stride(axis)]; }

  // The part of the position that is due to the axes of one role.
  [[nodiscard]] int64_t share(int64_t position, int64_t role) const {
    int64_t sum = 0;
    for (const size_t axis : axes_[role]) sum += mesh_.coordinate(position, axis) * stride(axis);
    return sum;
  }

  void check(int64_t position) const {
    const Shape& place = places_[position];
    for (int64_t dim = 0; dim < tiling_.rank(); ++dim) {
      int64_t tile = 0;
      for (const size_t axis : axes_[dim]) {
        tile = tile * mesh_.axis_size(axis) + mesh_.coordinate(position, axis);
      }
      if (tile != place[dim]) misfit();
    }
    // Subgroups may be numbered in any way, so long as the same devices belong together.
    const int64_t manual = tiling_.role_of(Type::manual);
    const int64_t part = tiling_.role_of(Type::unreduced);
    const int64_t first_replica = position - share(position, tiling_.role_of(Type::replicated));
    if (place[manual] != places_[share(position, manual)][manual]) misfit();
    if (place[part] != places_[first_replica][part]) misfit();
  }

  [[noreturn]] void misfit() const {
    fail<ShardingError>(
        "the OpSharding's tiles do not follow the axes of {}; pass mesh.devices() to derive a mesh "
        "that they do follow",
        mesh_.handle());
  }

  const Tiling& tiling_;
  const Mesh& mesh_;
  Shape strides_;
  std::vector<Shape> places_;              // By position.
  std::vector<std::vector<size_t>> axes_;  // By role, outermost first.
};

}  // namespace

OpSharding to_op_sharding(const TensorLayout& tensor_layout) {
  const Layout& layout = Plain::of(tensor_layout);
  const Mesh& mesh = *layout.mapping.mesh;
  OpSharding sharding{.type = Type::other};
  AxisList order;
  const auto size_of = [&](const AxisList& axes) {
    int64_t size = 1;
    for (const size_t axis : axes) size *= mesh.axis_size(axis);
    return size;
  };
  for (int64_t dim = 0; dim < rank(layout.shape); ++dim) {
    check_same_boundaries(layout, dim);
    const AxisList axes = layout.mapping.axes_of(dim);
    sharding.tile_assignment_dimensions.push_back(size_of(axes));
    order.append(axes);
  }
  if (mesh.size() == 1) return {};
  for (const auto& [type, use] : kSubgroups) {
    AxisList axes;
    for (size_t axis = 0; axis < mesh.axis_count(); ++axis) {
      if (layout.mapping.axes[axis].kind == use) axes.push_back(axis);
    }
    if (size_of(axes) == mesh.size()) return {.type = type};
    if (size_of(axes) == 1) continue;
    sharding.tile_assignment_dimensions.push_back(size_of(axes));
    sharding.last_tile_dims.push_back(type);
    order.append(axes);
  }
  if (sharding.last_tile_dims == std::vector{Type::replicated}) {
    sharding.last_tile_dims.clear();
    sharding.replicate_on_last_tile_dim = true;
  }
  set_iota(sharding, mesh, order);
  return sharding;
}

DeviceMapping to_mapping(const OpSharding& sharding, const DeviceMesh& mesh) {
  if (auto mapping = untiled_mapping(sharding, mesh.devices(), [&] { return mesh; })) {
    return *mapping;
  }
  const Tiling tiling(sharding);
  return Plain::wrap(MeshFit(tiling, Mesh::of(mesh)).mapping());
}

DeviceMapping to_mapping(const OpSharding& sharding, const std::vector<Device>& devices) {
  if (std::ssize(devices) > kMaxMeshSize && sharding.type != Type::maximal) {
    fail<ShardingError>("a mesh has at most {} devices, not {}", kMaxMeshSize, devices.size());
  }
  const auto line = [&] { return DeviceMesh(devices, {std::ssize(devices)}, {"devices"}); };
  if (auto mapping = untiled_mapping(sharding, devices, line)) return *mapping;

  // One axis for each role that has several coordinates, so that each dimension is cut once.
  const Tiling tiling(sharding);
  Shape roles, shape;
  std::vector<std::string> names;
  for (int64_t role = 0; role < rank(tiling.role_sizes()); ++role) {
    if (tiling.role_sizes()[role] == 1) continue;
    roles.push_back(role);
    shape.push_back(tiling.role_sizes()[role]);
    names.push_back(role < tiling.rank() ? detail::format("dim{}", role)
                                         : to_string(kSubgroups[role - tiling.rank()].type));
  }
  if (roles.size() > kMaxMeshAxes) {
    fail<ShardingError>("the OpSharding needs {} mesh axes, and the limit is {}", roles.size(),
                        kMaxMeshAxes);
  }
  std::vector<Device> arranged = devices;
  int64_t index = 0;
  for (const int64_t id : tiling.devices()) {
    const Shape place = tiling.place_at(index++);
    int64_t position = 0;
    for (const int64_t role : roles) position = position * tiling.role_sizes()[role] + place[role];
    arranged[position] = devices[id];
  }
  Mapping mapping{&Mesh::intern(std::move(arranged), shape, std::move(names))};
  size_t axis = 0;
  for (const int64_t role : roles) give_role(mapping, axis++, role, tiling);
  return Plain::wrap(mapping);
}

}  // namespace shardgrad
