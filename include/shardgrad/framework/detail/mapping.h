// The plain values inside DeviceMapping and TensorLayout. Not part of the API.
#pragma once

#include <shardgrad/backends/dtype.h>
#include <shardgrad/backends/shape.h>

#include <array>
#include <cstring>

namespace shardgrad::detail {

class Mesh;

inline constexpr size_t kMaxMeshAxes = 8;

/// Indices of mesh axes.
using AxisList = SmallVector<size_t, kMaxMeshAxes>;

/// What one mesh axis does to a tensor.
struct AxisUse {
  enum class Kind : uint8_t { replicated, sharded, partial, unknown };
  Kind kind = Kind::replicated;
  int8_t dim = 0;     // If sharded.
  uint8_t depth = 0;  // Among the axes that split that dimension; 0 is the outermost.

  [[nodiscard]] bool is_replicated() const { return kind == Kind::replicated; }
  [[nodiscard]] bool is_sharded() const { return kind == Kind::sharded; }
  [[nodiscard]] bool is_partial() const { return kind == Kind::partial; }
  [[nodiscard]] bool splits(int64_t tensor_dim) const { return is_sharded() && dim == tensor_dim; }
  [[nodiscard]] bool operator==(const AxisUse&) const = default;
};

/// How a tensor lies on a mesh. Four words, so it is copied and compared rather than interned.
struct Mapping {
  const Mesh* mesh = nullptr;
  std::array<AxisUse, kMaxMeshAxes> axes{};  // Replicated beyond the mesh's own.

  [[nodiscard]] bool operator==(const Mapping& other) const {
    return mesh == other.mesh && std::memcmp(axes.data(), other.axes.data(), sizeof(axes)) == 0;
  }
  [[nodiscard]] bool is_replicated() const { return *this == Mapping{mesh}; }
  /// Neither Partial nor Unknown on any axis.
  [[nodiscard]] bool is_whole_or_split() const {
    unsigned kinds = 0;
    for (const AxisUse& use : axes) kinds |= static_cast<unsigned>(use.kind);
    return kinds <= static_cast<unsigned>(AxisUse::Kind::sharded);
  }
  [[nodiscard]] bool has(AxisUse::Kind kind) const;
  /// The axes that split a dimension, outermost first.
  [[nodiscard]] AxisList axes_of(int64_t dim) const;
  /// With Replicated in place of each Partial.
  [[nodiscard]] Mapping reduced() const;

  /// Makes the axis the innermost of those that split the dimension.
  void split(size_t axis, int64_t dim);
  /// For any kind but `sharded`.
  void set(size_t axis, AxisUse::Kind kind);
};

struct Layout {
  DType dtype = DType::float32;
  Shape shape;
  Mapping mapping;

  /// The part of a dimension that a mesh position holds.
  [[nodiscard]] Range range(int64_t dim, int64_t position) const;
  [[nodiscard]] Shape local_shape(int64_t position) const;
  [[nodiscard]] Layout on(const Mapping& other) const { return {dtype, shape, other}; }
  [[nodiscard]] bool operator==(const Layout&) const = default;
};

}  // namespace shardgrad::detail
