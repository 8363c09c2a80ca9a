// The public DeviceMapping and TensorLayout, which check and wrap the values of mapping.h.
#include <shardgrad/framework/layout.h>

#include "backends/api/dtypes.h"
#include "backends/base/fail.h"
#include "backends/base/scoped.h"
#include "framework/sharding/mapping.h"

namespace shardgrad {

using namespace detail;

const Mapping& Plain::of(const DeviceMapping& mapping) { return mapping.mapping_; }
const Layout& Plain::of(const TensorLayout& layout) { return layout.layout_; }

DeviceMapping Plain::wrap(const Mapping& mapping) {
  DeviceMapping wrapped;
  wrapped.mapping_ = {&Mesh::of(mapping.mesh->handle()), mapping.axes};  // Never a dry run's twin.
  return wrapped;
}

TensorLayout Plain::wrap(const Layout& layout) {
  TensorLayout wrapped;
  wrapped.layout_ = layout.on(of(wrap(layout.mapping)));
  return wrapped;
}

DeviceMapping::DeviceMapping(Device device) : mapping_{&Mesh::of(device)} {}
DeviceMapping::DeviceMapping(DeviceMesh mesh) : mapping_{&Mesh::of(mesh)} {}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the API fixes this signature.
DeviceMapping::DeviceMapping(DeviceMesh mesh, std::vector<Placement> placements)
    : DeviceMapping(mesh) {
  if (placements.size() != mesh.shape().size()) {
    fail<ShardingError>("{} needs one placement per axis, but got [{}]", mesh, join(placements));
  }
  for (size_t axis = 0; axis < placements.size(); ++axis) {
    const Placement& placement = placements[axis];
    if (const auto* sharded = std::get_if<Sharded>(&placement)) {
      if (sharded->dim < -kMaxRank || sharded->dim >= kMaxRank) {
        fail<ShardingError>("no tensor has the dimension that {} splits", placement);
      }
      mapping_.split(axis, sharded->dim);
    } else {
      mapping_.set(axis, static_cast<Use>(placement.index()));
    }
  }
}

DeviceMapping DeviceMapping::from_spec(DeviceMesh mesh, const std::vector<AxisNames>& spec,
                                       const AxisNames& partial_axes) {
  if (std::ssize(spec) > kMaxRank) {
    fail<ShardingError>("a tensor has at most {} dimensions, not {}", kMaxRank, spec.size());
  }
  Mapping mapping{&Mesh::of(mesh)};
  const auto unused_axis = [&](const std::string& name) {
    const size_t axis = mapping.mesh->find_axis(name);
    if (!mapping.axes[axis].is_replicated()) {
      fail<ShardingError>("the mesh axis {} is used twice in [{}]", in_quotes(name), join(spec));
    }
    return axis;
  };
  for (int64_t dim = 0; dim < std::ssize(spec); ++dim) {
    for (const std::string& name : spec[dim]) mapping.split(unused_axis(name), dim);
  }
  for (const std::string& name : partial_axes) mapping.set(unused_axis(name), Use::partial);
  return Plain::wrap(mapping);
}

std::vector<AxisNames> DeviceMapping::spec(int64_t rank) const {
  if (rank < 0 || rank > kMaxRank) fail<ValueError>("no tensor has {} dimensions", rank);
  const Mapping mapping = fitted(mapping_, filled(rank, 1));
  std::vector<AxisNames> spec(rank);
  for (int64_t dim = 0; dim < rank; ++dim) {
    for (const size_t axis : mapping.axes_of(dim)) spec[dim].push_back(mapping.mesh->names[axis]);
  }
  return spec;
}

const DeviceMesh& DeviceMapping::mesh() const { return mapping_.mesh->handle(); }

std::vector<Placement> DeviceMapping::placements() const {
  std::vector<Placement> placements;
  for (size_t axis = 0; axis < mapping_.mesh->axis_count(); ++axis) {
    const AxisUse& use = mapping_.axes[axis];
    const std::array<Placement, 4> kinds{Replicated{}, Sharded{use.dim}, Partial{}, Unknown{}};
    placements.push_back(kinds[static_cast<size_t>(use.kind)]);
  }
  return placements;
}

TensorLayout::TensorLayout(DType dtype, Shape global_shape, DeviceMapping mapping) {
  const Scoped op(current_op, current_op.empty() ? "TensorLayout" : current_op);
  check_valid(dtype);
  check_shape(global_shape);
  const Mapping fit = fitted(Plain::of(mapping), global_shape);
  layout_ = {dtype, std::move(global_shape), fit};
}

std::vector<Range> TensorLayout::ranges(int64_t position) const {
  layout_.mapping.mesh->check_position(position);
  std::vector<Range> ranges(layout_.shape.size());
  for (int64_t dim = 0; dim < std::ssize(ranges); ++dim) ranges[dim] = layout_.range(dim, position);
  return ranges;
}

std::string to_string(const Replicated& /*placement*/) { return "Replicated()"; }
std::string to_string(const Sharded& placement) {
  return detail::format("Sharded(axis={})", placement.dim);
}
std::string to_string(const Partial& /*placement*/) { return "Partial()"; }
std::string to_string(const Unknown& /*placement*/) { return "Unknown()"; }
std::string to_string(const Placement& placement) {
  return std::visit([](const auto& kind) { return to_string(kind); }, placement);
}

std::string to_string(const AxisNames& names) {
  std::vector<std::string> quoted;
  for (const std::string& name : names) quoted.push_back('"' + escaped(name) + '"');
  return "{" + join(quoted) + "}";
}

std::string to_string(const DeviceMapping& mapping) {
  const Mapping& plain = Plain::of(mapping);
  if (plain.mesh->is_bare_device() && plain.is_replicated()) {
    return detail::format("DeviceMapping({})", plain.mesh->devices[0]);
  }
  std::vector<std::string> placements;
  for (const Placement& placement : mapping.placements()) {
    const AxisUse& use = plain.axes[placements.size()];
    placements.push_back(
        use.is_sharded() && !has_default_order(plain)
            ? detail::format("Sharded(axis={}, order={})", int{use.dim}, int{use.depth})
            : to_string(placement));
  }
  return detail::format("DeviceMapping({}, [{}])", mapping.mesh(), join(placements));
}

std::string to_string(const TensorLayout& layout) {
  return detail::format("{} {} with {}", layout.dtype(), layout.shape(), layout.mapping());
}

}  // namespace shardgrad
