// Whole-graph propagation: from the rules of a program's ops and a few fixed layouts, a layout for
// every tensor. Tensors are known by their ids.
#pragma once

#include <shardgrad/framework/axis_group_graph.h>

#include <map>

#include "framework/sharding/rule.h"

namespace shardgrad::detail {

class Propagation {
 public:
  struct Result {
    Layout layout;
    /// The annotations that it came from, counted from 0. None if it keeps the layout it had.
    std::vector<size_t> annotations;
  };

  /// A tensor, in the layout that it has now. Known ones are passed over.
  void add_tensor(uint64_t id, const Layout& layout);
  /// The ids are those of the rule's inputs and outputs; any for an input that was left out.
  void add_op(const Rule& rule, std::span<const uint64_t> inputs,
              std::span<const uint64_t> outputs);
  /// `result` must keep its layout, and passes it on to `given`, which has the same shape.
  void add_annotation(uint64_t given, uint64_t result);

  [[nodiscard]] std::map<uint64_t, Result> solve() const;

 private:
  using Axis = AxisGroupGraph::Axis;

  struct Edge {
    Axis from, to;
    AxisGroupGraph::EdgeType type;
    int64_t factor_size;
  };

  [[nodiscard]] int64_t size_of(const Axis& axis) const;
  [[nodiscard]] AxisGroupGraph spread_meshes() const;
  [[nodiscard]] AxisGroupGraph spread_splits(const Mesh& mesh, size_t axis) const;

  std::map<uint64_t, Layout> tensors_;
  std::vector<Edge> tensor_edges_, dim_edges_;
  std::vector<uint64_t> annotations_;
};

}  // namespace shardgrad::detail
