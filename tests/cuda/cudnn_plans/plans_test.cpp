// The real cuDNN takes the graphs that the stand-in takes, and asks for the same workspaces.
#include <cudnn_version.h>
#include <doctest/doctest.h>

#include <fstream>
#include <iterator>

#include "tests/cuda/stand_in/cudnn_model.h"

using namespace shardgrad::detail::cuda::cudnn;
using shardgrad::DType;
using Op = Graph::Op;

namespace {

constexpr int64_t kRefused = -1;
// Another release must take what the stand-in takes, but may take more, and in other workspaces.
constexpr bool kIsModelled = CUDNN_MAJOR == 9 && CUDNN_MINOR == 19;

int64_t planned(const Graph& graph) {
  std::ifstream file(DEVICE);
  const std::string device(std::istreambuf_iterator<char>(file), {});
  return plan_ahead(graph, device, 90).value_or(kRefused);
}

// The stand-in may ask for up to `spare` bytes too many.
void check_taken(const Graph& graph, int64_t spare = 0) {
  INFO("op ", static_cast<int>(graph.op), ", deterministic: ", graph.deterministic);
  const int64_t real = planned(graph);
  const int64_t modelled = stand_in::cudnn_workspace(graph).value_or(kRefused);
  CHECK_NE(real, kRefused);
  if (!kIsModelled) return;
  CHECK_LE(real, modelled);
  CHECK_GE(real + spare, modelled);
}

void check_refused(const Graph& graph) {
  CHECK_FALSE(stand_in::cudnn_workspace(graph).has_value());
  if (kIsModelled) CHECK_EQ(planned(graph), kRefused);
}

// A transposed view of (batch, position, heads * width).
Operand by_position(int64_t batch, int64_t heads, int64_t positions, int64_t width) {
  return {{batch, heads, positions, width}, {positions * heads * width, width, heads * width, 1}};
}

Operand row_major(int64_t batch, int64_t heads, int64_t rows, int64_t width, int64_t pitch) {
  return {{batch, heads, rows, width}, {heads * rows * pitch, rows * pitch, pitch, 1}};
}

struct Attention {
  int64_t batch = 2, heads = 4, key_heads = heads, queries = 77, keys = queries;
  int64_t width = 64, value_width = width;
  bool causal = true;
  Operand bias;
  DType dtype = DType::bfloat16;

  [[nodiscard]] Graph forward() const {
    Graph graph{.op = Op::attention, .dtype = dtype, .scale = 0.125, .causal = causal};
    graph.operands[kQ] = by_position(batch, heads, queries, width);
    graph.operands[kK] = by_position(batch, key_heads, keys, width);
    graph.operands[kV] = by_position(batch, key_heads, keys, value_width);
    graph.operands[kOut] = by_position(batch, heads, queries, value_width);
    graph.operands[kLogSum] = row_major(batch, heads, queries, 1, 1);
    graph.operands[kBias] = bias;
    return graph;
  }

  [[nodiscard]] Graph backward(bool deterministic = true) const {
    Graph graph = forward();
    graph.op = Op::attention_backward;
    graph.deterministic = deterministic;
    for (const auto& [grad, role] :
         {std::pair(kQGrad, kQ), {kKGrad, kK}, {kVGrad, kV}, {kOutGrad, kOut}}) {
      graph.operands[grad] = graph.operands[role];
    }
    return graph;
  }

  void check() const {
    check_taken(forward());
    check_taken(backward());
  }
};

Operand channels_last(int64_t count, int64_t channels, int64_t side) {
  return {{count, channels, side, side}, {side * side * channels, 1, side * channels, channels}};
}

struct Layer {
  int64_t channels, filters, side, kernel, stride = 1, groups = 1;

  void check(bool deterministic = true) const {
    INFO(channels, " to ", filters, ", kernel ", kernel, ", stride ", stride, ", on ", side);
    constexpr int64_t kBatch = 64;
    Graph graph{.dtype = DType::bfloat16,
                .deterministic = deterministic,
                .stride = {stride, stride},
                .padding = {kernel / 2, kernel / 2},
                .dilation = {1, 1}};
    graph.operands[kX] = channels_last(kBatch, channels, side);
    graph.operands[kWeight] = channels_last(filters, channels / groups, kernel);
    graph.operands[kY] = channels_last(kBatch, filters, (side - 1) / stride + 1);
    for (const Op op : {Op::dgrad, Op::wgrad, Op::fprop}) {
      graph.op = op;
      check_taken(graph, stand_in::spare_workspace(graph));
    }
    graph.operands[kBias] = channels_last(1, filters, 1);
    check_taken(graph, stand_in::spare_workspace(graph));
  }
};

}  // namespace

TEST_CASE("GPT-2 small") {
  const Attention gpt2{.batch = 8, .heads = 12, .queries = 1024};
  gpt2.check();
  check_taken(gpt2.backward(false));
}

TEST_CASE("Llama 1B, whose deterministic backward takes one sequence at a time") {
  Attention llama{.batch = 2, .heads = 32, .key_heads = 8, .queries = 2048};
  check_taken(llama.forward());
  check_taken(llama.backward(false));
  llama.batch = 1;
  check_taken(llama.backward());
}

TEST_CASE("cached keys, in float16, with narrower values") {
  Attention{.key_heads = 1, .keys = 200, .width = 80, .value_width = 32, .dtype = DType::float16}
      .check();
}

TEST_CASE("more queries than keys, and the narrowest heads") {
  Attention{.queries = 130, .keys = 3, .width = 8}.check();
}

TEST_CASE("a causal mask, and a bias for each key whose rows are padded") {
  Attention{.bias = row_major(2, 1, 1, 77, 80)}.check();
}

TEST_CASE("a bias for each score, and the widest heads") {
  Attention{.width = 256, .causal = false, .bias = row_major(1, 4, 77, 77, 80)}.check();
}

TEST_CASE("attention that cuDNN refuses") {
  for (const Attention& refused :
       {Attention{.width = 60}, Attention{.keys = 80, .bias = row_major(2, 1, 1, 80, 80)}}) {
    check_refused(refused.forward());
    check_refused(refused.backward());
  }
}

TEST_CASE("every layer of ResNet-50") {
  for (const bool deterministic : {true, false}) {
    Layer{3, 64, 224, 7, 2}.check(deterministic);
    Layer{64, 64, 56, 1}.check(deterministic);
    for (int64_t width = 64, side = 56; width <= 512; width *= 2, side /= 2) {
      Layer{width, width, side, 3}.check(deterministic);
      Layer{width, 4 * width, side, 1}.check(deterministic);
      Layer{4 * width, width, side, 1}.check(deterministic);
      if (width == 512) break;
      Layer{4 * width, 2 * width, side, 1}.check(deterministic);
      Layer{2 * width, 2 * width, side, 3, 2}.check(deterministic);
      Layer{4 * width, 8 * width, side, 1, 2}.check(deterministic);
    }
  }
}

TEST_CASE("convolutions with an odd number of filters, and with groups") {
  Layer{32, 10, 14, 3}.check();
  Layer{128, 128, 28, 3, 1, 32}.check();
}
