#pragma once

#include <shardgrad/framework/detail/mapping.h>
#include <shardgrad/framework/mesh.h>

#include <variant>

namespace shardgrad {

/// Every device along the mesh axis holds the same values.
struct Replicated {
  bool operator==(const Replicated&) const = default;
};
/// The mesh axis cuts this dimension into shards of ceil(n / k); the last may be short or empty.
struct Sharded {
  int64_t dim;
  bool operator==(const Sharded&) const = default;
};
/// The value is the sum of the devices' parts.
struct Partial {
  bool operator==(const Partial&) const = default;
};
/// The devices hold unrelated values. Only `local_map`, `local` and the pictures accept this.
struct Unknown {
  bool operator==(const Unknown&) const = default;
};
using Placement = std::variant<Replicated, Sharded, Partial, Unknown>;
SHARDGRAD_PRINTABLE(Replicated);
SHARDGRAD_PRINTABLE(Sharded);
SHARDGRAD_PRINTABLE(Partial);
SHARDGRAD_PRINTABLE(Unknown);
SHARDGRAD_PRINTABLE(Placement);

/// {}, "dp" or {"dp", "tp"}. A plain vector would read that last one as a pair of iterators.
struct AxisNames : std::vector<std::string> {
  AxisNames() = default;
  AxisNames(const char* name) { emplace_back(name); }
  AxisNames(std::initializer_list<std::string_view> names) : vector(names.begin(), names.end()) {}
  AxisNames(std::vector<std::string> names) : vector(std::move(names)) {}
};
SHARDGRAD_PRINTABLE(AxisNames);

class DeviceMapping;
class TensorLayout;

namespace detail {
/// Between the public classes and the plain values that the library works with.
struct Plain {
  static const Mapping& of(const DeviceMapping& mapping);
  static const Layout& of(const TensorLayout& layout);
  static DeviceMapping wrap(const Mapping& mapping);
  static TensorLayout wrap(const Layout& layout);
};
}  // namespace detail

/// Where a tensor lives: a mesh, and a placement for each of its axes.
class DeviceMapping {
 public:
  DeviceMapping(Device device);
  /// Replicated on every axis.
  DeviceMapping(DeviceMesh mesh);
  /// One placement per mesh axis. Where two split one dimension, the earlier axis is the outer. A
  /// negative dimension counts from the end of whichever tensor is given this mapping.
  DeviceMapping(DeviceMesh mesh, std::vector<Placement> placements);
  /// Per tensor dimension, the mesh axes that split it, outermost first.
  [[nodiscard]] static DeviceMapping from_spec(DeviceMesh mesh, const std::vector<AxisNames>& spec,
                                               const AxisNames& partial_axes = {});

  [[nodiscard]] std::vector<AxisNames> spec(int64_t rank) const;
  /// Meshes are interned, so references to and into one stay valid.
  [[nodiscard]] const DeviceMesh& mesh() const;
  [[nodiscard]] std::vector<Placement> placements() const;
  [[nodiscard]] bool operator==(const DeviceMapping&) const = default;

 private:
  friend struct detail::Plain;
  DeviceMapping() = default;

  detail::Mapping mapping_;
};
SHARDGRAD_PRINTABLE(DeviceMapping);

/// All that describes a tensor but its values.
class TensorLayout {
 public:
  TensorLayout(DType dtype, Shape global_shape, DeviceMapping mapping);

  [[nodiscard]] DType dtype() const { return layout_.dtype; }
  [[nodiscard]] Shape shape() const { return layout_.shape; }
  [[nodiscard]] DeviceMapping mapping() const { return detail::Plain::wrap(layout_.mapping); }
  /// What that mesh position holds of each dimension.
  [[nodiscard]] std::vector<Range> ranges(int64_t position) const;
  [[nodiscard]] bool operator==(const TensorLayout&) const = default;

 private:
  friend struct detail::Plain;
  TensorLayout() = default;

  detail::Layout layout_;
};
SHARDGRAD_PRINTABLE(TensorLayout);

}  // namespace shardgrad
