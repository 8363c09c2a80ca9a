// What stands for backends/cuda/cudnn_graph.cpp, and for cuDNN under it. It takes the graphs that
// cuDNN takes, asks for its workspaces, and holds the caller to its rules.
#include <shardgrad/backends/error.h>

#include <cstring>

#include "tests/cuda/stand_in/cudnn_maths.h"
#include "tests/cuda/stand_in/machine.h"

namespace stand_in {
namespace {

using namespace cudnn;
using Op = Graph::Op;
using Sizes = std::array<int64_t, 4>;

int64_t element_bytes(size_t role) { return role == kLogSum ? 4 : 2; }

void check_attention(const Graph& graph) {
  const auto& operands = graph.operands;
  const auto [batch, heads, queries, width] = operands[kQ].shape;
  const auto [same_batch, key_heads, keys, value_width] = operands[kV].shape;
  const auto has_shape = [&](Role role, const Sizes& shape) {
    require(operands[role].shape == shape, "the operands' sizes do not agree");
  };
  require(same_batch == batch && heads % key_heads == 0, "the batches or the heads do not agree");
  require(std::max(width, value_width) <= 256, "a head is wider than 256");
  has_shape(kK, {batch, key_heads, keys, width});
  has_shape(kOut, {batch, heads, queries, value_width});
  has_shape(kLogSum, {batch, heads, queries, 1});
  if (graph.op == Op::attention_backward) {
    for (const auto& [grad, role] :
         {std::pair(kQGrad, kQ), {kKGrad, kK}, {kVGrad, kV}, {kOutGrad, kOut}}) {
      has_shape(grad, operands[role].shape);
    }
  }
  if (operands[kBias].exists()) {
    const Sizes& own = operands[kBias].shape;
    has_shape(kBias,
              {own[0] == 1 ? 1 : batch, own[1] == 1 ? 1 : heads, own[2] == 1 ? 1 : queries, keys});
  }
  require(operands[kLogSum].strides == Sizes{heads * queries, queries, 1, 1},
          "the logsumexp is not contiguous");
  for (size_t role = 0; role < kRoles; ++role) {
    if (role == kLogSum || !operands[role].exists()) continue;
    const Sizes& strides = operands[role].strides;
    require(strides[3] == 1, "a row is not contiguous");
    for (size_t dim = 0; dim < 3; ++dim) {
      require(strides[dim] > 0 && strides[dim] * 2 % kAlignment == 0,
              "a stride is not a positive multiple of 16 bytes");
    }
  }
}

void check_convolution(const Graph& graph) {
  const auto& operands = graph.operands;
  const Sizes &x = operands[kX].shape, &weight = operands[kWeight].shape, &y = operands[kY].shape;
  require(
      x[0] == y[0] && weight[0] == y[1] && x[1] % weight[1] == 0 && y[1] % (x[1] / weight[1]) == 0,
      "the batches or the channels do not agree");
  for (size_t side = 0; side < 2; ++side) {
    const int64_t reach = (weight[side + 2] - 1) * graph.dilation[side] + 1;
    require(y[side + 2] == (x[side + 2] + 2 * graph.padding[side] - reach) / graph.stride[side] + 1,
            "y's size does not follow from the window");
  }
  require(!operands[kBias].exists() ||
              (graph.op == Op::fprop && operands[kBias].shape == Sizes{1, y[1], 1, 1}),
          "the bias does not fit");
  for (const auto& [shape, strides] : operands) {
    const auto [count, channels, height, width] = shape;
    require(
        count == 0 || strides == Sizes{height * width * channels, 1, width * channels, channels},
        "an operand is not channels-last");
  }
}

// Attention moves its 16-bit rows by whole vectors.
int64_t span_bytes(const Graph& graph, size_t role) {
  const auto& [shape, strides] = graph.operands[role];
  int64_t last = 0;
  for (size_t dim = 0; dim < 4; ++dim) last += (shape[dim] - 1) * strides[dim];
  const bool vectors = graph.operands[kQ].exists() && role != kLogSum;
  return shardgrad::detail::round_up((last + 1) * element_bytes(role), vectors ? kAlignment : 1);
}

const char* name_of(Op op) {
  constexpr std::array kNames{"cuDNN attention", "cuDNN attention backward", "cuDNN dgrad",
                              "cuDNN wgrad", "cuDNN convolution"};
  return kNames[static_cast<size_t>(op)];
}

class PretendPlan final : public Plan {
 public:
  PretendPlan(const Graph& graph, int device, int64_t workspace_bytes)
      : graph_(std::make_shared<Graph>(graph)),
        device_(device),
        workspace_bytes_(workspace_bytes) {}

  [[nodiscard]] int64_t workspace_bytes() const override { return workspace_bytes_; }

  void execute(const Pointers& pointers, void* workspace, cudaStream_t stream) const override {
    const Call call(name_of(graph_->op));
    if (call.fails()) throw shardgrad::DeviceError("cudnnBackendExecute failed");
    const int device = device_of_stream(stream);
    require(device == device_, "the stream is another device's");
    require(device == current_device(), "the handle's device is not current");
    require_extent(device, workspace, workspace_bytes_, kAlignment);
    int64_t bytes = 2 * workspace_bytes_;  // Written once, and read once.
    for (size_t role = 0; role < kRoles; ++role) {
      const Operand& operand = graph_->operands[role];
      require(operand.exists() == (pointers[role] != nullptr), "the pointers are not the graph's");
      if (!operand.exists()) continue;
      require_extent(device, pointers[role], span_bytes(*graph_, role), kAlignment);
      const Sizes& shape = operand.shape;
      bytes += shape[0] * shape[1] * shape[2] * shape[3] * element_bytes(role);
    }
    count({.name = name_of(graph_->op), .bytes = bytes, .flops = flops_of(*graph_), .half = true});
    enqueue(stream, {only(device),
                     [plan = std::weak_ptr(graph_), pointers, workspace, size = workspace_bytes_] {
                       const std::shared_ptr<const Graph> graph = plan.lock();
                       require(graph != nullptr, "a plan was destroyed before its work ran");
                       std::memset(workspace, 0xFF, size);
                       compute(*graph, pointers);
                     }});
  }

 private:
  std::shared_ptr<const Graph> graph_;
  int device_;
  int64_t workspace_bytes_;
};

class PretendHandle final : public Handle {
 public:
  explicit PretendHandle(cudaStream_t stream) : stream_(stream) {}

  // A test that makes this fail gets a refusal.
  std::unique_ptr<Plan> plan(const Graph& graph) override {
    const Call call(graph.deterministic ? "cuDNN plan" : "cuDNN nondeterministic plan");
    require(device_of_stream(stream_) == current_device(), "the handle's device is not current");
    require(graph.dtype == shardgrad::DType::float16 || graph.dtype == shardgrad::DType::bfloat16,
            "the operands are not 16-bit floats");
    const std::optional<int64_t> workspace = cudnn_workspace(graph);
    if (call.fails() || !workspace) return nullptr;
    graph.operands[kQ].exists() ? check_attention(graph) : check_convolution(graph);
    return std::make_unique<PretendPlan>(graph, current_device(), *workspace);
  }

 private:
  cudaStream_t stream_;
};

}  // namespace
}  // namespace stand_in

namespace shardgrad::detail::cuda::cudnn {

bool is_available() { return true; }

std::unique_ptr<Handle> make_handle(cudaStream_t stream) {
  if (stand_in::Call("cudnnCreate").fails()) throw DeviceError("cudnnCreate failed");
  return std::make_unique<stand_in::PretendHandle>(stream);
}

}  // namespace shardgrad::detail::cuda::cudnn
