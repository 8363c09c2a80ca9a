// The graphs that we ask cuDNN to run, as plain values. cudnn_graph.cpp puts them to cuDNN, and is
// the only file that needs its headers. The tests' stand-in has its own form of that file.
#pragma once

#include <cuda_runtime_api.h>
#include <shardgrad/backends/dtype.h>

#include <array>
#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

namespace shardgrad::detail::cuda::cudnn {

/// In bytes, for every pointer, and for the strides of attention's 16-bit operands.
inline constexpr int64_t kAlignment = 16;
/// A convolution's engines that need more than this are passed over.
inline constexpr int64_t kMostConvolutionWorkspace = int64_t{256} << 20;

/// The operands of attention, then of convolution.
enum Role : uint8_t {
  kQ,
  kK,
  kV,
  kOut,
  kLogSum,  // (batch, heads, queries, 1), contiguous, and the only one in float32.
  kBias,    // Added to the scores or to y, and broadcast where its size is 1. It may be absent.
  kOutGrad,
  kQGrad,
  kKGrad,
  kVGrad,
  kX,
  kWeight,
  kY,
  kRoles
};

struct Operand {
  std::array<int64_t, 4> shape{}, strides{};

  [[nodiscard]] bool exists() const { return shape[0] > 0; }
  auto operator<=>(const Operand&) const = default;
};

struct Graph {
  /// The last three compute x, the weight and y, each from the other two.
  enum class Op : uint8_t { attention, attention_backward, dgrad, wgrad, fprop };
  Op op;
  DType dtype;  // float16 or bfloat16. Sums are in float32.
  bool deterministic = true;
  std::array<Operand, kRoles> operands{};

  float scale = 1;
  bool causal = false;  // Query i sees the keys up to i + max(keys - queries, 0).

  std::array<int64_t, 2> stride{}, padding{}, dilation{};

  auto operator<=>(const Graph&) const = default;
};

using Pointers = std::array<void*, kRoles>;

/// A graph's compiled kernels. It must outlive the work that it has queued.
class Plan {
 public:
  virtual ~Plan() = default;
  [[nodiscard]] virtual int64_t workspace_bytes() const = 0;
  virtual void execute(const Pointers& pointers, void* workspace, cudaStream_t stream) const = 0;
};

/// cuDNN on one GPU. It and its plans serve one thread at a time, on which that GPU is current.
class Handle {
 public:
  virtual ~Handle() = default;
  /// Null if cuDNN refuses the graph. The handle must outlive the plan.
  [[nodiscard]] virtual std::unique_ptr<Plan> plan(const Graph& graph) = 0;
};

/// False in a build without cuDNN.
bool is_available();
std::unique_ptr<Handle> make_handle(cudaStream_t stream);

/// Plans for a GPU that need not be here, and gives the workspace's bytes, or nothing if cuDNN
/// refuses. `device` is cuDNN's JSON for the GPU, and `architecture` is 90 for an H100.
std::optional<int64_t> plan_ahead(const Graph& graph, std::string_view device, int architecture);

}  // namespace shardgrad::detail::cuda::cudnn
