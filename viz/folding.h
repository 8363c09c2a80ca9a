// The ways to make a chart smaller, and what they share.
#pragma once

#include <span>

#include "viz/chart.h"

namespace shardgrad::detail {

/// A list of boxes for each box, in one array.
class BoxLists {
 public:
  /// Lists the `listed` end of each edge under its `owner` end. Carried edges are left out.
  BoxLists(const Chart& chart, size_t Edge::* owner, size_t Edge::* listed);

  [[nodiscard]] std::span<const size_t> operator[](size_t box) const {
    return {items_.data() + starts_[box], items_.data() + starts_[box + 1]};
  }

 private:
  std::vector<size_t> starts_, items_;
};

/// A chart read as a program.
struct Flow {
  explicit Flow(const Chart& source);

  [[nodiscard]] bool is_tensor(size_t box) const {
    return chart.boxes[box].kind == Box::Kind::tensor;
  }
  [[nodiscard]] bool is_leaf(size_t box) const { return is_tensor(box) && inputs[box].empty(); }

  const Chart& chart;
  BoxLists inputs, outputs;
  /// Every box, after its inputs. The deepest input comes first, which lays a model out layer by
  /// layer whichever way round its operands are. An op's results follow it at once.
  std::vector<size_t> order;
};

/// The chart of the boxes that are their own `target`, as `box_at` gives them. The others' edges
/// go to their targets.
Chart merged(const Flow& flow, std::span<const size_t> target, std::span<const Edge> edges,
             FunctionRef<Box(size_t)> box_at);

/// Draws the blocks that repeat the most just once; or nothing, if none is worth it.
std::optional<Chart> with_repeats_folded(const Chart& chart);

struct ChainOptions {
  size_t length;  // About how many boxes become one.
  bool keep_collectives;
  bool keep_results;  // The tensor at the end of each chain.
};

/// Draws each stretch of the flow as one box. The root and the start stay as they are.
Chart with_chains_folded(const Flow& flow, const ChainOptions& options);

}  // namespace shardgrad::detail
