#pragma once

#include "backends/api/backend.h"
#include "backends/api/dtypes.h"

namespace shardgrad::detail::cuda {

/// NVIDIA GPUs. Every kernel is queued on its device's one compute stream, and returns at once.
class CudaBackend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "gpu"; }
  [[nodiscard]] bool is_host() const override { return false; }
  [[nodiscard]] bool has_tensor_cores() const override { return true; }

  std::byte* allocate(int device, int64_t bytes) noexcept override;
  void free(int device, std::byte* memory) noexcept override;
  void synchronize(int device) override;
  std::unique_ptr<Stopwatch> make_stopwatch(int device) override;
  std::unique_ptr<Communicator> make_communicator(std::span<const Device> members) override;
  void launch_each(int64_t count, int64_t work, FunctionRef<void(int64_t)> launch) override;

  void copy(const Strided& out, const Strided& in) override;
  void map(const Strided& out, const Expression& expression) override;
  void iota(const Strided& out, Scalar start, Scalar step, int64_t first) override;
  void random(const Strided& out, const Distribution& distribution,
              const GlobalIndex& index) override;

  void reduce(const Strided& out, Combine combine, const Expression& expression,
              const Shape& shape) override;
  void find_first(const Strided& out, const Strided& in, const Strided& wanted,
                  const GlobalIndex& index) override;
  void scan(const Strided& out, const Strided& in, Combine combine) override;
  void argsort(const Strided& out, const Strided& in, bool descending) override;
  void softmax(const Strided& out, const Strided& in, bool logarithm) override;
  void resample(const Strided& out, const Strided& in, const Strided& index,
                const Strided& weights) override;
  void softmax_statistics(const Strided& peak, const Strided& sum, const Strided& in) override;

  void gather(const Strided& out, const IndexedTable& table, const Strided& index) override;
  void scatter(const IndexedTable& table, const Strided& index, const Strided& in,
               std::optional<Combine> combine) override;

  void gemm(const Strided& out, const Strided& a, const Strided& b, const Strided* addend) override;
  void factorize(Factorization kind, std::span<const Strided> outputs,
                 std::span<const Strided> inputs) override;
  void convolve(const Convolution& convolution) override;
  void max_pool(const Strided& out, const Strided& index, const Strided& in,
                const Window& window) override;
  void average_pool(const Strided& pooled, const Strided& image,
                    const std::optional<Window>& window, bool backward) override;

  void normalize(const Strided& out, const Strided* narrow, const Normalization& norm,
                 const Strided* bias, double eps) override;
  void normalize_backward(const Strided& x_grad, const Strided& weight_grad,
                          const Strided& bias_grad, const Normalization& norm,
                          const Strided& out_grad) override;

  void attend(const Attention& attention) override;
  void attend_backward(const Strided& q_grad, const Strided& k_grad, const Strided& v_grad,
                       const Attention& attention, const Strided& out_grad) override;

  void adam(const Strided& parameter, const Strided& mean, const Strided& variance,
            const Strided& grad, const Strided* narrow, const AdamStep& step) override;

  void call_user(UserKernel kernel, std::span<const Strided> outputs,
                 std::span<const Strided> inputs) override;
  [[nodiscard]] bool can_fuse(const Fused& kernel) const override;
  void run_fused(const Fused& kernel) override;
  void run_plan(FunctionRef<void()> work) override;
};

}  // namespace shardgrad::detail::cuda
