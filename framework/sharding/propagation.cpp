// One graph spreads the meshes. Then each mesh axis gets a graph of its own, so several can split
// one tensor, or even one dimension.
#include "framework/sharding/propagation.h"

#include <algorithm>
#include <tuple>

namespace shardgrad::detail {
namespace {

using EdgeType = AxisGroupGraph::EdgeType;

// How strongly a mesh axis asks to split a dimension of some tensor.
struct Claim {
  size_t axis;
  int64_t dim;
  int priority;
  size_t annotation;
  uint8_t depth;  // In that annotation.

  // Unlike a tie between meshes, one between dimensions costs only a reshard: the earlier wins.
  [[nodiscard]] bool beats(const Claim& other) const {
    return std::tie(other.priority, annotation) < std::tie(priority, other.annotation);
  }
};

}  // namespace

void Propagation::add_tensor(uint64_t id, const Layout& layout) {
  tensors_.try_emplace(id, layout);
}

void Propagation::add_op(const Rule& rule, std::span<const uint64_t> inputs,
                         std::span<const uint64_t> outputs) {
  struct Members {
    std::vector<Axis> inputs, outputs;
  };
  std::vector<Members> by_factor(rule.factors.size());
  Members whole;
  const auto list = [&](uint64_t id, const Factors& dims, std::vector<Axis> Members::* side) {
    (whole.*side).push_back({id});
    for (int64_t dim = 0; dim < std::ssize(dims); ++dim) {
      if (dims[dim] != kWhole) (by_factor[dims[dim]].*side).push_back({id, dim});
    }
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (rule.has(i)) list(inputs[i], rule.inputs[i].factors, &Members::inputs);
  }
  for (size_t i = 0; i < outputs.size(); ++i)
    list(outputs[i], rule.outputs[i].factors, &Members::outputs);

  const auto join = [](const Members& members, int64_t size, std::vector<Edge>& edges) {
    for (const Axis& from : members.inputs) {
      for (const Axis& to : members.outputs) edges.push_back({from, to, EdgeType::descend, size});
      if (members.outputs.empty() && from != members.inputs[0]) {
        edges.push_back({members.inputs[0], from, EdgeType::sibling, size});
      }
    }
  };
  join(whole, 0, tensor_edges_);
  for (size_t f = 0; f < by_factor.size(); ++f)
    join(by_factor[f], rule.factors[f].size, dim_edges_);
}

void Propagation::add_annotation(uint64_t given, uint64_t result) {
  annotations_.push_back(result);
  tensor_edges_.push_back({{given}, {result}, EdgeType::descend, 0});
  const Shape& shape = tensors_.at(result).shape;
  for (int64_t dim = 0; dim < rank(shape); ++dim) {
    dim_edges_.push_back({{given, dim}, {result, dim}, EdgeType::descend, shape[dim]});
  }
}

int64_t Propagation::size_of(const Axis& axis) const {
  return tensors_.at(axis.tensor).shape[axis.dim.value_or(0)];
}

AxisGroupGraph Propagation::spread_meshes() const {
  AxisGroupGraph graph;
  for (const Edge& edge : tensor_edges_) graph.join_axis(edge.from, edge.to, edge.type);
  for (const uint64_t id : annotations_) {
    graph.add_src_sharding_point({id}, {tensors_.at(id).mapping.mesh->handle()});
  }
  graph.propagate_sharding_spec();
  return graph;
}

AxisGroupGraph Propagation::spread_splits(const Mesh& mesh, size_t axis) const {
  const AxisGroupGraph::AxisShardingSpec spec{mesh.handle(), static_cast<int64_t>(axis)};
  AxisGroupGraph graph;
  for (const Edge& edge : dim_edges_) {
    // A split goes no further than it could at run time, nor where it would leave devices idle.
    const auto can_split = [&](const Axis& end) {
      return size_of(end) >= mesh.axis_size(axis) &&
             cuts_agree(edge.factor_size, size_of(end), mesh, {&axis, 1});
    };
    if (can_split(edge.from) && can_split(edge.to)) graph.join_axis(edge.from, edge.to, edge.type);
  }
  for (const uint64_t id : annotations_) {
    const Layout& layout = tensors_.at(id);
    for (int64_t dim = 0; dim < rank(layout.shape); ++dim) {
      if (layout.mapping.mesh == &mesh && layout.mapping.axes[axis].splits(dim)) {
        graph.add_src_sharding_point({id, dim}, spec);
      } else {
        graph.add_propagation_cut_point({id, dim}, spec);
      }
    }
  }
  graph.propagate_sharding_spec();
  return graph;
}

std::map<uint64_t, Propagation::Result> Propagation::solve() const {
  std::map<uint64_t, size_t> number_of;
  std::map<const Mesh*, std::vector<AxisGroupGraph>> splits;
  for (const uint64_t id : annotations_) {
    number_of.emplace(id, number_of.size());
    const Mesh& mesh = *tensors_.at(id).mapping.mesh;
    std::vector<AxisGroupGraph>& graphs = splits[&mesh];
    while (graphs.size() < mesh.axis_count()) graphs.push_back(spread_splits(mesh, graphs.size()));
  }
  const AxisGroupGraph meshes = spread_meshes();

  const auto best_claim = [&](uint64_t id, const Mesh& mesh, size_t axis) {
    const AxisGroupGraph& graph = splits.at(&mesh)[axis];
    std::optional<Claim> best;
    for (int64_t dim = 0; dim < rank(tensors_.at(id).shape); ++dim) {
      const std::optional<Axis> source = graph.get_axis_source({id, dim});
      if (!source) continue;
      const Claim claim{axis, dim, graph.get_axis_priority({id, dim}).value_or(0),
                        number_of.at(source->tensor),
                        tensors_.at(source->tensor).mapping.axes[axis].depth};
      if (!best || claim.beats(*best)) best = claim;
    }
    return best;
  };

  std::map<uint64_t, Result> results;
  for (const auto& [id, layout] : tensors_) {
    Result& result = results[id] = {layout, {}};
    const std::optional<Axis> source = meshes.get_axis_source({id});
    if (!source) continue;
    const Mesh& mesh = *tensors_.at(source->tensor).mapping.mesh;
    std::vector<Claim> claims;
    for (size_t axis = 0; source->tensor != id && axis < mesh.axis_count(); ++axis) {
      if (const std::optional<Claim> claim = best_claim(id, mesh, axis)) claims.push_back(*claim);
    }
    std::ranges::stable_sort(claims, {}, &Claim::depth);
    if (source->tensor != id) result.layout.mapping = {&mesh};
    for (const Claim& claim : claims) {
      result.layout.mapping.split(claim.axis, claim.dim);
      if (std::ranges::count(result.annotations, claim.annotation) == 0) {
        result.annotations.push_back(claim.annotation);
      }
    }
    if (claims.empty()) result.annotations.push_back(number_of.at(source->tensor));
  }
  return results;
}

}  // namespace shardgrad::detail
