#include "framework/sharding/mapping.h"

#include <algorithm>

#include "backends/base/fail.h"

namespace shardgrad::detail {
namespace {

std::string_view name_of(Use kind) {
  constexpr std::array names{"Replicated", "Sharded", "Partial", "Unknown"};
  return names[static_cast<size_t>(kind)];
}

}  // namespace

bool Mapping::has(Use kind) const {
  return std::any_of(axes.begin(), axes.begin() + mesh->axis_count(),
                     [&](const AxisUse& use) { return use.kind == kind; });
}

AxisList Mapping::axes_of(int64_t dim) const {
  AxisList list;
  for (size_t axis = 0; axis < mesh->axis_count(); ++axis) {
    if (!axes[axis].splits(dim)) continue;
    while (list.size() <= axes[axis].depth) list.push_back(0);
    list[axes[axis].depth] = axis;
  }
  return list;
}

Mapping Mapping::reduced() const {
  Mapping result = *this;
  if (is_whole_or_split()) return result;
  for (AxisUse& use : result.axes) {
    if (use.is_partial()) use = {};
  }
  return result;
}

void Mapping::split(size_t axis, int64_t dim) {
  set(axis, Use::replicated);
  axes[axis] = {Use::sharded, static_cast<int8_t>(dim), static_cast<uint8_t>(axes_of(dim).size())};
}

void Mapping::set(size_t axis, Use kind) {
  const AxisUse old = std::exchange(axes[axis], {kind});
  if (!old.is_sharded()) return;
  for (AxisUse& use : axes) {
    if (use.splits(old.dim) && use.depth > old.depth) --use.depth;
  }
}

Range Layout::range(int64_t dim, int64_t position) const {
  Range held{0, shape[dim]};
  for (const size_t axis : mapping.axes_of(dim)) {
    held = cut(held, mapping.mesh->axis_size(axis), mapping.mesh->coordinate(position, axis));
  }
  return held;
}

Shape Layout::local_shape(int64_t position) const {
  Shape local = shape;
  if (!mapping.is_replicated()) cut_to_shard(local, mapping, position);
  return local;
}

void cut_to_shard(Shape& shape, const Mapping& mapping, int64_t position) {
  const Mesh& mesh = *mapping.mesh;
  const size_t axes = mesh.axis_count();
  // Outer axes cut first.
  for (size_t depth = 0, deepest = 0; depth <= deepest; ++depth) {
    for (size_t axis = 0; axis < axes; ++axis) {
      const AxisUse& use = mapping.axes[axis];
      deepest = std::max<size_t>(deepest, use.depth);
      if (!use.is_sharded() || use.depth != depth) continue;
      int64_t& size = shape[use.dim];
      const int64_t count = mesh.axis_size(axis);
      size = size % count == 0 ? size / count
                               : length(cut({0, size}, count, mesh.coordinate(position, axis)));
    }
  }
}

bool cuts_agree(int64_t a, int64_t b, const Mesh& mesh, std::span<const size_t> axes) {
  if (a == b || axes.empty()) return true;
  if (a == 0 || b == 0) return false;
  const int64_t count = mesh.axis_size(axes[0]);
  const int64_t shard_a = ceil_div(a, count);
  const int64_t shard_b = ceil_div(b, count);
  __extension__ using Wide = __int128;
  return Wide{shard_a} * b == Wide{shard_b} * a &&
         cuts_agree(shard_a, shard_b, mesh, axes.subspan(1)) &&
         cuts_agree(a % shard_a, b % shard_b, mesh, axes.subspan(1));
}

Mapping fitted(const Mapping& mapping, const Shape& shape) {
  Mapping result = mapping;
  bool from_the_end = false;
  for (const AxisUse& use : mapping.axes) {
    if (use.is_sharded() && (use.dim < -rank(shape) || use.dim >= rank(shape))) {
      fail<ShardingError>("{} splits dimension {}, which shape {} does not have",
                          Plain::wrap(mapping), int{use.dim}, shape);
    }
    from_the_end = from_the_end || use.dim < 0;
  }
  // Only a list of placements can hold a negative dimension, and its order is the mesh's.
  for (size_t axis = 0; from_the_end && axis < kMaxMeshAxes; ++axis) {
    const AxisUse& use = mapping.axes[axis];
    if (use.is_sharded()) result.split(axis, wrap_dim(use.dim, shape));
  }
  return result;
}

bool has_default_order(const Mapping& mapping) {
  return std::ranges::all_of(mapping.axes, [&](const AxisUse& use) {
    return !use.is_sharded() || std::ranges::is_sorted(mapping.axes_of(use.dim));
  });
}

std::string describe(const Layout& layout) {
  const Mesh& mesh = *layout.mapping.mesh;
  if (mesh.is_bare_device()) {
    return format("{} {} on {}", layout.dtype, layout.shape, mesh.devices[0]);
  }
  std::vector<std::string> uses;
  for (size_t axis = 0; axis < mesh.axis_count(); ++axis) {
    const AxisUse& use = layout.mapping.axes[axis];
    uses.push_back(format("{}: {}", escaped(mesh.names[axis]), name_of(use.kind)));
    if (!use.is_sharded()) continue;
    uses.back() += has_default_order(layout.mapping)
                       ? format("({})", int{use.dim})
                       : format("({}, order={})", int{use.dim}, int{use.depth});
  }
  return format("{} {} on {{{}}}", layout.dtype, layout.shape, join(uses));
}

std::string spelled_in_cpp(const Mapping& mapping, int64_t rank) {
  const Mesh& mesh = *mapping.mesh;
  std::vector<std::string> placements;
  AxisNames partial;
  for (size_t axis = 0; axis < mesh.axis_count(); ++axis) {
    const AxisUse& use = mapping.axes[axis];
    const std::string dim = use.is_sharded() ? format("{}", int{use.dim}) : "";
    placements.push_back(format("{}{{{}}}", name_of(use.kind), dim));
    if (use.is_partial()) partial.push_back(mesh.names[axis]);
  }
  if (has_default_order(mapping)) return format("DeviceMapping(mesh, {{{}}})", join(placements));
  return format("DeviceMapping::from_spec(mesh, {{{}}}, {})", join(Plain::wrap(mapping).spec(rank)),
                partial);
}

}  // namespace shardgrad::detail
