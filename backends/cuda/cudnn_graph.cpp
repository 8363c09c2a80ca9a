// Our graphs in the terms of cuDNN's frontend. Its headers take a minute to compile, so this file
// includes few of ours, and holds nothing that could be elsewhere.
#include "backends/cuda/cudnn_graph.h"

#include <cudnn_frontend.h>
#include <shardgrad/backends/error.h>

namespace shardgrad::detail::cuda::cudnn {
namespace {

namespace fe = cudnn_frontend;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;
using Op = Graph::Op;

void check(cudnnStatus_t status, const std::string& call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  cudaGetLastError();  // Or the next launch could be blamed for it.
  if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED) {
    throw OutOfMemory(call + " found no memory");
  }
  throw DeviceError(call + " failed: " + cudnnGetErrorString(status));
}

void check(fe::error_t status, const std::string& call) {
  if (status.is_good()) return;
  cudaGetLastError();
  throw DeviceError(call + " failed: " + status.get_message());
}

// False for a refusal, which has many codes. A failure of the GPU itself is an error.
bool accepted(fe::error_t status) {
  if (status.get_code() == fe::error_code_t::CUDA_API_FAILED) check(status, "cuDNN's planning");
  return status.is_good();
}

int64_t uid_of(size_t role) { return static_cast<int64_t>(role) + 1; }

template <size_t kSize>
std::vector<int64_t> list(const std::array<int64_t, kSize>& values) {
  return {values.begin(), values.end()};
}

class Builder {
 public:
  Builder(const Graph& graph, fe::graph::Graph& target) : graph_(graph), target_(target) {}

  // With no handle, the target must have the device's properties. False if cuDNN refuses.
  [[nodiscard]] bool build(cudnnHandle_t handle) const {
    try {
      define();
      if (!accepted(target_.validate()) ||
          !accepted(handle != nullptr ? target_.build_operation_graph(handle)
                                      : target_.build_operation_graph()) ||
          !accepted(target_.create_execution_plans({fe::HeurMode_t::A}))) {
        return false;
      }
      if (!is_attention()) filter_convolution_engines();
      // The first engine that builds. Timing several would choose differently from run to run.
      return accepted(target_.check_support()) && accepted(target_.build_plans());
    } catch (const fe::cudnnException&) {
      return false;  // The frontend's older layers refuse in this way.
    }
  }

 private:
  [[nodiscard]] bool is_attention() const { return graph_.operands[kQ].exists(); }

  [[nodiscard]] fe::DataType_t type_of(Role role) const {
    if (role == kLogSum) return fe::DataType_t::FLOAT;
    return graph_.dtype == DType::float16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16;
  }

  void describe(fe::graph::Tensor_attributes& tensor, Role role) const {
    const Operand& operand = graph_.operands[role];
    tensor.set_uid(uid_of(role))
        .set_dim(list(operand.shape))
        .set_stride(list(operand.strides))
        .set_data_type(type_of(role))
        .set_alignment(kAlignment);
  }

  [[nodiscard]] Node input(Role role) const {
    fe::graph::Tensor_attributes tensor;
    describe(tensor, role);
    return target_.tensor(tensor);
  }

  void output(Role role, const Node& node) const { describe(node->set_output(true), role); }

  template <class Options>
  [[nodiscard]] Options attention() const {
    Options options;
    options.set_attn_scale(graph_.scale);
    if (graph_.causal) {
      const bool offset = graph_.operands[kK].shape[2] > graph_.operands[kQ].shape[2];
      options.set_diagonal_band_right_bound(0).set_diagonal_alignment(
          offset ? fe::DiagonalAlignment_t::BOTTOM_RIGHT : fe::DiagonalAlignment_t::TOP_LEFT);
    }
    if (graph_.operands[kBias].exists()) options.set_bias(input(kBias));
    return options;
  }

  template <class Options>
  [[nodiscard]] Options convolution() const {
    Options options;
    options.set_stride(list(graph_.stride))
        .set_padding(list(graph_.padding))
        .set_dilation(list(graph_.dilation));
    return options;
  }

  void define_attention() const {
    const auto [out, log_sum] =
        target_.sdpa(input(kQ), input(kK), input(kV),
                     attention<fe::graph::SDPA_attributes>().set_generate_stats(true));
    output(kOut, out);
    output(kLogSum, log_sum);
  }

  void define_attention_backward() const {
    auto options = attention<fe::graph::SDPA_backward_attributes>();
    options.set_deterministic_algorithm(graph_.deterministic);
    const auto [q_grad, k_grad, v_grad] = target_.sdpa_backward(
        input(kQ), input(kK), input(kV), input(kOut), input(kOutGrad), input(kLogSum), options);
    output(kQGrad, q_grad);
    output(kKGrad, k_grad);
    output(kVGrad, v_grad);
  }

  void define_fprop() const {
    Node y = target_.conv_fprop(input(kX), input(kWeight),
                                convolution<fe::graph::Conv_fprop_attributes>());
    if (graph_.operands[kBias].exists()) {
      y = target_.pointwise(y, input(kBias),
                            fe::graph::Pointwise_attributes().set_mode(fe::PointwiseMode_t::ADD));
    }
    output(kY, y);
  }

  void define() const {
    target_.set_io_data_type(type_of(kOut))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    switch (graph_.op) {
      case Op::attention: return define_attention();
      case Op::attention_backward: return define_attention_backward();
      case Op::fprop: return define_fprop();
      case Op::dgrad:
        return output(kX, target_.conv_dgrad(input(kY), input(kWeight),
                                             convolution<fe::graph::Conv_dgrad_attributes>()));
      case Op::wgrad:
        return output(kWeight, target_.conv_wgrad(input(kY), input(kX),
                                                  convolution<fe::graph::Conv_wgrad_attributes>()));
    }
  }

  void filter_convolution_engines() const {
    std::vector unwanted{fe::NumericalNote_t::REDUCED_PRECISION_REDUCTION,
                         fe::NumericalNote_t::DOWN_CONVERT_INPUTS};
    if (graph_.deterministic) unwanted.push_back(fe::NumericalNote_t::NONDETERMINISTIC);
    target_.deselect_numeric_notes(unwanted).deselect_workspace_greater_than(
        kMostConvolutionWorkspace);
  }

  const Graph& graph_;
  fe::graph::Graph& target_;
};

int64_t workspace_of(const fe::graph::Graph& built) {
  int64_t bytes = 0;
  check(built.get_workspace_size(bytes), "cuDNN's query of a workspace");
  return bytes;
}

struct FrontendPlan final : Plan {
  [[nodiscard]] int64_t workspace_bytes() const override { return bytes; }

  void execute(const Pointers& pointers, void* workspace, cudaStream_t stream) const override {
    check(cudnnSetStream(handle, stream), "cudnnSetStream");
    std::unordered_map<int64_t, void*> by_uid;
    for (size_t role = 0; role < pointers.size(); ++role) {
      if (pointers[role] != nullptr) by_uid[uid_of(role)] = pointers[role];
    }
    check(built.execute(handle, by_uid, workspace), "cudnnBackendExecute");
  }

  cudnnHandle_t handle = nullptr;
  fe::graph::Graph built;
  int64_t bytes = 0;
};

class FrontendHandle final : public Handle {
 public:
  explicit FrontendHandle(cudaStream_t stream) {
    cudnnHandle_t handle = nullptr;
    check(cudnnCreate(&handle), "cudnnCreate");
    handle_.reset(handle);
    check(cudnnSetStream(handle, stream), "cudnnSetStream");
  }

  std::unique_ptr<Plan> plan(const Graph& graph) override {
    auto made = std::make_unique<FrontendPlan>();
    made->handle = handle_.get();
    const bool built = Builder(graph, made->built).build(handle_.get());
    cudaGetLastError();  // An engine that was tried in vain may have left one.
    if (!built) return nullptr;
    made->bytes = workspace_of(made->built);
    return made;
  }

 private:
  struct Destroy {
    void operator()(cudnnHandle_t handle) const { cudnnDestroy(handle); }
  };
  std::unique_ptr<cudnnContext, Destroy> handle_;
};

}  // namespace

bool is_available() { return true; }

std::unique_ptr<Handle> make_handle(cudaStream_t stream) {
  return std::make_unique<FrontendHandle>(stream);
}

std::optional<int64_t> plan_ahead(const Graph& graph, std::string_view device, int architecture) {
  const auto properties = std::make_shared<fe::DeviceProperties>();
  check(properties->deserialize({device.begin(), device.end()}), "cuDNN's reading of a device");
  fe::graph::Graph built;
  built.set_device_properties(properties).set_sm_version(architecture);
  if (!Builder(graph, built).build(nullptr)) return std::nullopt;
  return workspace_of(built);
}

}  // namespace shardgrad::detail::cuda::cudnn
