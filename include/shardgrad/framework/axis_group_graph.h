#pragma once

#include <shardgrad/framework/mesh.h>

#include <optional>
#include <unordered_map>
#include <vector>

namespace shardgrad {

/// Spreads sharding specs from a few tensor dimensions to all that are joined to them. No result
/// depends on the order in which edges and points were added.
class AxisGroupGraph {
 public:
  /// From a consumer to its producer, from a producer to its consumer, or neither.
  enum class EdgeType { ascend, descend, sibling };

  struct Axis {
    uint64_t tensor;
    /// Counted from the front. None: the tensor itself, which carries only a mesh.
    std::optional<int64_t> dim = {};
    bool operator==(const Axis&) const = default;
  };

  struct AxisShardingSpec {
    DeviceMesh mesh;
    std::optional<int64_t> mesh_axis = {};
    bool operator==(const AxisShardingSpec&) const = default;
  };

  /// Adds the edge and its reverse.
  void join_axis(Axis from, Axis to, EdgeType type);
  /// The spec spreads from this axis, and no spec from elsewhere passes through it.
  void add_src_sharding_point(Axis axis, AxisShardingSpec spec);
  /// Keeps that spec, and no other, off this axis, even if the axis is its source.
  void add_propagation_cut_point(Axis axis, AxisShardingSpec spec);

  /// Gives each axis the spec that reaches it with the highest priority: 3 at the spec's own
  /// source; 2 if it arrives by descend edges alone; else 0 if by ascend edges alone; else 1. A tie
  /// between specs is a ShardingError, which leaves the earlier results as they were.
  void propagate_sharding_spec();

  /// The results of the last propagation; none for an axis that no spec reached.
  [[nodiscard]] std::optional<AxisShardingSpec> get_axis_sharding_spec(Axis axis) const;
  /// Where the spec came from: the nearest source that gives it its priority, then the lowest.
  [[nodiscard]] std::optional<Axis> get_axis_source(Axis axis) const;
  [[nodiscard]] std::optional<int> get_axis_priority(Axis axis) const;

 private:
  class Propagation;

  struct Edge {
    size_t to;
    EdgeType type;
  };
  struct Node {
    Axis axis;
    std::vector<Edge> edges;
  };
  struct Point {
    size_t node;
    AxisShardingSpec spec;
  };
  struct Claim {
    AxisShardingSpec spec;
    Axis source;
    int priority;
  };
  struct AxisHash {
    size_t operator()(const Axis& axis) const;
  };

  size_t node_of(const Axis& axis);
  [[nodiscard]] std::optional<Claim> claim_on(const Axis& axis) const;

  std::unordered_map<Axis, size_t, AxisHash> node_index_;
  std::vector<Node> nodes_;
  std::vector<Point> sources_, cuts_;
  std::vector<std::optional<Claim>> claims_;  // By node.
};
SHARDGRAD_PRINTABLE(AxisGroupGraph::EdgeType);
SHARDGRAD_PRINTABLE(AxisGroupGraph::Axis);
SHARDGRAD_PRINTABLE(AxisGroupGraph::AxisShardingSpec);

}  // namespace shardgrad
