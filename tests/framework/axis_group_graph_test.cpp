#include <doctest/doctest.h>
#include <shardgrad/backends/error.h>
#include <shardgrad/framework/axis_group_graph.h>

#include <algorithm>
#include <functional>
#include <random>

namespace shardgrad {
namespace {

using Axis = AxisGroupGraph::Axis;
using Spec = AxisGroupGraph::AxisShardingSpec;
using enum AxisGroupGraph::EdgeType;

Axis node(uint64_t tensor) { return {tensor, 0}; }
Spec on_axis(int64_t axis) { return {cpu_mesh({{"x", 2}, {"y", 1}, {"z", 1}}), axis}; }

// Everything that a caller can see of nodes 0 to count - 1.
std::string outcome(AxisGroupGraph& graph, uint64_t count) {
  try {
    graph.propagate_sharding_spec();
  } catch (const ShardingError& error) {
    return error.what();
  }
  std::string text;
  for (uint64_t i = 0; i < count; ++i) {
    const auto spec = graph.get_axis_sharding_spec(node(i));
    const auto source = graph.get_axis_source(node(i));
    text += spec && source ? to_string(*spec) + to_string(*source) : "none";
    text += std::to_string(graph.get_axis_priority(node(i)).value_or(-1));
  }
  return text;
}

TEST_SUITE("AxisGroupGraph") {
  TEST_CASE("a split of an MLP's hidden value reaches both weights") {
    enum : uint8_t { x, w1, hidden, w2, out };
    AxisGroupGraph graph;
    const auto matmul = [&](uint64_t a, uint64_t b, uint64_t product) {
      graph.join_axis({a, 0}, {product, 0}, descend);
      graph.join_axis({b, 1}, {product, 1}, descend);
      graph.join_axis({a, 1}, {b, 0}, sibling);
      for (const uint64_t input : {a, b}) graph.join_axis({input}, {product}, descend);
    };
    matmul(x, w1, hidden);
    matmul(hidden, w2, out);
    const Spec split = on_axis(0);
    graph.add_src_sharding_point({hidden, 1}, split);
    graph.add_src_sharding_point({hidden}, {split.mesh});
    CHECK(!graph.get_axis_sharding_spec({hidden, 1}));
    graph.propagate_sharding_spec();
    for (const uint64_t tensor : {x, w1, hidden, w2, out}) {
      CHECK(graph.get_axis_sharding_spec({tensor}) == Spec{split.mesh});
      CHECK((graph.get_axis_sharding_spec({tensor, 0}) == split) == (tensor == w2));
      CHECK((graph.get_axis_sharding_spec({tensor, 1}) == split) ==
            (tensor == w1 || tensor == hidden));
    }
    CHECK(graph.get_axis_source({w2, 0}) == Axis{hidden, 1});
    CHECK(!graph.get_axis_source({99, 0}));
  }

  TEST_CASE("the kinds of edge on the way give the priority") {
    AxisGroupGraph graph;
    graph.join_axis(node(0), node(1), sibling);  // Found first, but 0 -> 2 -> 1 is better.
    graph.join_axis(node(0), node(2), descend);
    graph.join_axis(node(1), node(2), ascend);
    graph.join_axis(node(3), node(0), descend);
    graph.join_axis(node(3), node(4), ascend);
    graph.join_axis(node(3), node(5), descend);
    graph.join_axis(node(2), node(6), sibling);
    graph.add_src_sharding_point(node(0), on_axis(0));
    graph.propagate_sharding_spec();
    const std::vector<int> expected{3, 2, 2, 0, 0, 1, 1};
    for (uint64_t i = 0; i < 7; ++i) CHECK(graph.get_axis_priority(node(i)) == expected[i]);
  }

  TEST_CASE("a stronger spec settles a tie between weaker ones") {
    AxisGroupGraph graph;
    graph.join_axis(node(0), node(1), descend);
    graph.join_axis(node(0), node(2), descend);
    graph.join_axis(node(0), node(3), sibling);
    for (int i = 0; i < 3; ++i) graph.add_src_sharding_point(node(i + 1), on_axis(i));
    graph.propagate_sharding_spec();
    CHECK(graph.get_axis_sharding_spec(node(0)) == on_axis(2));
  }

  TEST_CASE("a cut point stops its own spec, and a source stops the others") {
    AxisGroupGraph graph;
    for (uint64_t i = 0; i < 4; ++i) graph.join_axis(node(i), node(i + 1), descend);
    graph.add_src_sharding_point(node(0), on_axis(0));
    graph.add_propagation_cut_point(node(1), on_axis(1));
    graph.add_propagation_cut_point(node(2), on_axis(0));
    graph.add_propagation_cut_point(node(2), on_axis(2));
    graph.propagate_sharding_spec();
    CHECK(graph.get_axis_sharding_spec(node(1)) == on_axis(0));
    CHECK(!graph.get_axis_sharding_spec(node(2)));
    CHECK(!graph.get_axis_sharding_spec(node(4)));

    graph.add_src_sharding_point(node(3), on_axis(1));
    graph.add_src_sharding_point(node(4), on_axis(2));
    graph.join_axis(node(4), node(5), sibling);
    graph.propagate_sharding_spec();
    CHECK(graph.get_axis_sharding_spec(node(2)) == on_axis(1));
    CHECK(graph.get_axis_sharding_spec(node(5)) == on_axis(2));
  }

  TEST_CASE("a tie names both sources and changes nothing") {
    AxisGroupGraph graph;
    graph.join_axis(node(1), node(3), descend);
    graph.join_axis(node(2), node(3), descend);
    graph.add_src_sharding_point(node(1), on_axis(0));
    graph.propagate_sharding_spec();
    graph.add_src_sharding_point(node(2), on_axis(1));
    CHECK_THROWS_WITH_AS(graph.propagate_sharding_spec(),
                         "two specs reach Axis(tensor=3, dim=0) with priority 2: axis 0 of "
                         "DeviceMesh(x=2, y=1, z=1) from Axis(tensor=1, dim=0), and axis 1 of "
                         "DeviceMesh(x=2, y=1, z=1) from Axis(tensor=2, dim=0); add a cut point "
                         "for one",
                         ShardingError);
    CHECK(graph.get_axis_sharding_spec(node(2)) == on_axis(0));
    graph.add_propagation_cut_point(node(3), on_axis(0));
    graph.propagate_sharding_spec();
    CHECK(graph.get_axis_sharding_spec(node(3)) == on_axis(1));

    graph.add_src_sharding_point(node(2), on_axis(2));
    CHECK_THROWS_AS(graph.propagate_sharding_spec(), ShardingError);
  }

  TEST_CASE("results and messages do not depend on the order of the calls") {
    constexpr uint64_t kNodes = 9;
    std::mt19937 random(1);
    for (int trial = 0; trial < 300; ++trial) {
      std::vector<std::function<void(AxisGroupGraph&)>> calls;
      for (int i = 0; i < 15; ++i) {
        const Axis a = node(random() % kNodes), b = node(random() % kNodes);
        const auto pick = static_cast<int>(random() % 3);
        calls.emplace_back([=](AxisGroupGraph& graph) {
          if (i < 3) return graph.add_src_sharding_point(a, on_axis(pick));
          if (i < 6) return graph.add_propagation_cut_point(a, on_axis(pick));
          graph.join_axis(a, b, static_cast<AxisGroupGraph::EdgeType>(pick));
        });
      }
      AxisGroupGraph first, second;
      for (const auto& call : calls) call(first);
      std::ranges::shuffle(calls, random);
      for (const auto& call : calls) call(second);
      REQUIRE(outcome(first, kNodes) == outcome(second, kNodes));
    }
  }

  TEST_CASE("a long chain with many sources needs no deep stack") {
    constexpr uint64_t kLength = 200'000;
    const Spec spec = on_axis(0);
    AxisGroupGraph graph;
    for (uint64_t i = 0; i < kLength; ++i) graph.join_axis(node(i), node(i + 1), descend);
    for (uint64_t i = 0; i <= 20'000; i += 2) graph.add_src_sharding_point(node(i), spec);
    graph.propagate_sharding_spec();
    CHECK(graph.get_axis_source(node(kLength)) == node(20'000));
  }

  TEST_CASE("dimensions and mesh axes that cannot exist are refused") {
    AxisGroupGraph graph;
    CHECK_THROWS_AS(graph.join_axis({0, -1}, node(1), descend), IndexError);
    CHECK_THROWS_AS(graph.add_src_sharding_point(node(0), on_axis(3)), IndexError);
    CHECK_THROWS_AS(graph.add_propagation_cut_point(node(0), on_axis(-1)), IndexError);
  }
}

}  // namespace
}  // namespace shardgrad
