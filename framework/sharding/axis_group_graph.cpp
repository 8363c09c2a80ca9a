// Spreads annotations along a graph of tensors' dimensions, for plan_sharding.
#include <shardgrad/framework/axis_group_graph.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "backends/base/fail.h"
#include "framework/sharding/mesh.h"

namespace shardgrad {

using namespace detail;

namespace {

using Axis = AxisGroupGraph::Axis;
using Spec = AxisGroupGraph::AxisShardingSpec;
using EdgeType = AxisGroupGraph::EdgeType;

constexpr int kOwnSource = 3, kDescending = 2, kMixed = 1, kAscending = 0;

EdgeType reversed(EdgeType type) {
  if (type == EdgeType::sibling) return type;
  return type == EdgeType::ascend ? EdgeType::descend : EdgeType::ascend;
}

auto sort_key(const Axis& axis) { return std::pair(axis.tensor, axis.dim); }

void check_spec(const Spec& spec) {
  if (spec.mesh_axis && (*spec.mesh_axis < 0 || *spec.mesh_axis >= std::ssize(spec.mesh.shape()))) {
    fail<IndexError>("{} has no axis {}", spec.mesh, *spec.mesh_axis);
  }
}

}  // namespace

// One run. Each spec takes three breadth-first walks from all of its sources at once: along descend
// edges, along ascend edges, and along any. The first walk to reach a node sets its priority there.
class AxisGroupGraph::Propagation {
 public:
  explicit Propagation(const AxisGroupGraph& graph)
      : graph_(graph), states_(graph.nodes_.size()), claims_(graph.nodes_.size()) {
    for (const Point& source : graph.sources_) states_[source.node].is_source = true;
  }

  std::vector<std::optional<Claim>> run() && {
    for (const Front& front : fronts()) spread(front);
    check_ties();
    return std::move(claims_);
  }

 private:
  // The points that share a spec.
  struct Front {
    Spec spec;
    std::vector<size_t> sources, cuts;
  };
  // The marks hold the last front or walk that they were true of, so none needs clearing.
  struct State {
    bool is_source = false;
    const Front* cut_for = nullptr;
    const Front* offered_by = nullptr;
    size_t seen_in_walk = 0;
    std::optional<Claim> rival;  // As strong as the node's claim.
  };

  [[nodiscard]] const Axis& axis_of(size_t node) const { return graph_.nodes_[node].axis; }

  // In the order of their sources, which makes attributions and messages repeatable.
  [[nodiscard]] std::vector<Front> fronts() const {
    std::vector<Point> sources = graph_.sources_;
    std::ranges::sort(sources, [&](const Point& a, const Point& b) {
      if (a.node != b.node) return sort_key(axis_of(a.node)) < sort_key(axis_of(b.node));
      return a.spec != b.spec && to_string(a.spec) < to_string(b.spec);
    });
    const auto key = [](const Spec& s) { return std::pair(&Mesh::of(s.mesh), s.mesh_axis); };
    std::map<std::pair<const Mesh*, std::optional<int64_t>>, size_t> index;
    std::vector<Front> fronts;
    for (const Point& source : sources) {
      const auto [entry, is_new] = index.try_emplace(key(source.spec), fronts.size());
      if (is_new) fronts.push_back({source.spec});
      fronts[entry->second].sources.push_back(source.node);
    }
    for (const Point& cut : graph_.cuts_) {
      const auto entry = index.find(key(cut.spec));
      if (entry != index.end()) fronts[entry->second].cuts.push_back(cut.node);
    }
    return fronts;
  }

  void spread(const Front& front) {
    for (const size_t node : front.cuts) states_[node].cut_for = &front;
    walk(front, EdgeType::descend, kDescending);
    walk(front, EdgeType::ascend, kAscending);
    walk(front, std::nullopt, kMixed);
  }

  void walk(const Front& front, std::optional<EdgeType> only, int priority) {
    ++walk_;
    std::vector<std::pair<size_t, size_t>> queue;  // A node, and the source that reached it.
    const auto enter = [&](size_t node, size_t source) {
      State& state = states_[node];
      if (state.cut_for == &front || std::exchange(state.seen_in_walk, walk_) == walk_) return;
      queue.emplace_back(node, source);
      if (std::exchange(state.offered_by, &front) == &front) return;
      offer(node, {front.spec, axis_of(source), node == source ? kOwnSource : priority});
    };
    for (const size_t source : front.sources) enter(source, source);
    for (size_t next = 0; next < queue.size();) {
      const auto [node, source] = queue[next++];
      for (const Edge& edge : graph_.nodes_[node].edges) {
        if ((!only || edge.type == *only) && !states_[edge.to].is_source) enter(edge.to, source);
      }
    }
  }

  void offer(size_t node, const Claim& claim) {
    std::optional<Claim>& best = claims_[node];
    std::optional<Claim>& rival = states_[node].rival;
    if (!best || claim.priority > best->priority) {
      best = claim;
      rival.reset();
    } else if (claim.priority == best->priority && !rival) {
      rival = claim;
    }
  }

  void check_ties() const {
    std::optional<std::tuple<Axis, Claim, Claim>> lowest;
    for (size_t node = 0; node < claims_.size(); ++node) {
      const std::optional<Claim>& best = claims_[node];
      const std::optional<Claim>& rival = states_[node].rival;
      if (best && rival && (!lowest || sort_key(axis_of(node)) < sort_key(get<0>(*lowest)))) {
        lowest.emplace(axis_of(node), *best, *rival);
      }
    }
    if (!lowest) return;
    const auto& [axis, a, b] = *lowest;
    fail<ShardingError>(
        "two specs reach {} with priority {}: {} from {}, and {} from {}; add a cut point for one",
        axis, a.priority, a.spec, a.source, b.spec, b.source);
  }

  const AxisGroupGraph& graph_;
  std::vector<State> states_;
  std::vector<std::optional<Claim>> claims_;
  size_t walk_ = 0;
};

size_t AxisGroupGraph::AxisHash::operator()(const Axis& axis) const {
  return axis.tensor * 0x9E3779B97F4A7C15U + static_cast<size_t>(axis.dim.value_or(-1));
}

size_t AxisGroupGraph::node_of(const Axis& axis) {
  if (axis.dim && *axis.dim < 0) {
    fail<IndexError>("{} is negative: the graph knows no ranks, so count from the front", axis);
  }
  if (const auto found = node_index_.find(axis); found != node_index_.end()) return found->second;
  nodes_.push_back({axis});
  return node_index_[axis] = nodes_.size() - 1;
}

void AxisGroupGraph::join_axis(Axis from, Axis to, EdgeType type) {
  const size_t a = node_of(from);
  const size_t b = node_of(to);
  nodes_[a].edges.push_back({b, type});
  nodes_[b].edges.push_back({a, reversed(type)});
}

void AxisGroupGraph::add_src_sharding_point(Axis axis, AxisShardingSpec spec) {
  check_spec(spec);
  sources_.push_back({node_of(axis), spec});
}

void AxisGroupGraph::add_propagation_cut_point(Axis axis, AxisShardingSpec spec) {
  check_spec(spec);
  cuts_.push_back({node_of(axis), spec});
}

void AxisGroupGraph::propagate_sharding_spec() { claims_ = Propagation(*this).run(); }

std::optional<AxisGroupGraph::Claim> AxisGroupGraph::claim_on(const Axis& axis) const {
  const auto found = node_index_.find(axis);
  if (found == node_index_.end() || found->second >= claims_.size()) return std::nullopt;
  return claims_[found->second];
}

std::optional<Spec> AxisGroupGraph::get_axis_sharding_spec(Axis axis) const {
  const std::optional<Claim> claim = claim_on(axis);
  return claim ? std::optional(claim->spec) : std::nullopt;
}

std::optional<Axis> AxisGroupGraph::get_axis_source(Axis axis) const {
  const std::optional<Claim> claim = claim_on(axis);
  return claim ? std::optional(claim->source) : std::nullopt;
}

std::optional<int> AxisGroupGraph::get_axis_priority(Axis axis) const {
  const std::optional<Claim> claim = claim_on(axis);
  return claim ? std::optional(claim->priority) : std::nullopt;
}

std::string to_string(const EdgeType& type) {
  if (type == EdgeType::sibling) return "sibling";
  return type == EdgeType::ascend ? "ascend" : "descend";
}

std::string to_string(const Axis& axis) {
  return axis.dim ? detail::format("Axis(tensor={}, dim={})", axis.tensor, *axis.dim)
                  : detail::format("Axis(tensor={})", axis.tensor);
}

std::string to_string(const Spec& spec) {
  return spec.mesh_axis ? detail::format("axis {} of {}", *spec.mesh_axis, spec.mesh)
                        : to_string(spec.mesh);
}

}  // namespace shardgrad
