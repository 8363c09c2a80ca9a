// What cuDNN 9.19 answers on an H100. The test cudnn_plans holds this against the real library.
#pragma once

#include "backends/api/shapes.h"
#include "backends/cuda/cudnn_graph.h"

namespace stand_in {

namespace cudnn = shardgrad::detail::cuda::cudnn;

/// A convolution's engine takes up to this much more than its padded copies, mostly for partial
/// sums. No formula gives the amount, so the stand-in asks for the most that ResNet-50's take.
inline int64_t spare_workspace(const cudnn::Graph& graph) {
  return int64_t{graph.op == cudnn::Graph::Op::wgrad ? 6400 : 256} << 10;
}

inline int64_t convolution_workspace(const cudnn::Graph& graph) {
  using shardgrad::detail::round_up;
  const auto& x = graph.operands[cudnn::kX].shape;
  const auto& weight = graph.operands[cudnn::kWeight].shape;
  const auto& y = graph.operands[cudnn::kY].shape;
  const int64_t channels = round_up(x[1], 8), filters = round_up(y[1], 8);
  int64_t padded = 0;
  if (channels != x[1]) padded += x[0] * channels * x[2] * x[3];
  if (filters != y[1]) padded += y[0] * filters * y[2] * y[3];
  if (padded > 0) padded += filters * round_up(weight[1], 8) * weight[2] * weight[3];
  return 2 * padded + spare_workspace(graph);
}

inline std::optional<int64_t> attention_workspace(const cudnn::Graph& graph) {
  using shardgrad::detail::round_up;
  const auto [batch, heads, queries, width] = graph.operands[cudnn::kQ].shape;
  const auto [same_batch, key_heads, keys, value_width] = graph.operands[cudnn::kV].shape;
  if (width % 8 != 0 || value_width % 8 != 0) return {};
  if (graph.causal && keys > queries && graph.operands[cudnn::kBias].exists()) return {};
  constexpr int64_t kEngineBytes = 256;
  if (graph.op == cudnn::Graph::Op::attention) return kEngineBytes;
  // For each head: a float for each row; the scores' gradient, or q's in float32; and the
  // gradients of shared keys and values, before they are summed.
  const int64_t rows = 4 * queries;
  const int64_t sums =
      graph.deterministic ? 2 * round_up(queries, 64) * round_up(keys, 128) : 4 * queries * width;
  const int64_t shared = heads == key_heads ? 0 : 2 * keys * (width + value_width);
  return kEngineBytes + batch * heads * (rows + sums + shared);
}

/// Nothing if cuDNN refuses the graph.
inline std::optional<int64_t> cudnn_workspace(const cudnn::Graph& graph) {
  if (graph.operands[cudnn::kQ].exists()) return attention_workspace(graph);
  const int64_t bytes = convolution_workspace(graph);
  return bytes <= cudnn::kMostConvolutionWorkspace ? std::optional(bytes) : std::nullopt;
}

}  // namespace stand_in
