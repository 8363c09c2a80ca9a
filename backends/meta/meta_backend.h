// Devices with no memory behind them. Their pools count as any do. Their kernels compute nothing,
// but during an estimate they take a real kernel's workspace, and say what it would do.
#pragma once

#include <atomic>

#include "backends/api/backend.h"

namespace shardgrad::detail {

class MetaBackend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "meta"; }
  [[nodiscard]] bool is_host() const override { return false; }
  [[nodiscard]] bool has_tensor_cores() const override;

  std::byte* allocate(int device, int64_t bytes) noexcept override;
  void free(int /*device*/, std::byte* /*memory*/) noexcept override {}
  void synchronize(int /*device*/) override {}
  std::unique_ptr<Communicator> make_communicator(std::span<const Device> members) override;
  void launch_each(int64_t count, int64_t work, FunctionRef<void(int64_t)> launch) override;
  [[nodiscard]] bool can_fuse(const Fused& kernel) const override;
  void run_plan(FunctionRef<void()> work) override;

  using Array = const Strided&;

  // products.cpp
  void gemm(Array out, Array a, Array b, const Strided* addend) override;
  void factorize(Factorization kind, std::span<const Strided> outputs,
                 std::span<const Strided> inputs) override;
  void convolve(const Convolution& convolution) override;
  void attend(const Attention& attention) override;
  void attend_backward(Array q_grad, Array k_grad, Array v_grad, const Attention& attention,
                       Array out_grad) override;

  // kernels.cpp
  void copy(Array out, Array in) override;
  void map(Array out, const Expression& expression) override;
  void iota(Array out, Scalar start, Scalar step, int64_t first) override;
  void random(Array out, const Distribution& distribution, const GlobalIndex& index) override;
  void reduce(Array out, Combine combine, const Expression& expression,
              const Shape& shape) override;
  void find_first(Array out, Array in, Array wanted, const GlobalIndex& index) override;
  void scan(Array out, Array in, Combine combine) override;
  void argsort(Array out, Array in, bool descending) override;
  void softmax(Array out, Array in, bool logarithm) override;
  void resample(Array out, Array in, Array index, Array weights) override;
  void softmax_statistics(Array peak, Array sum, Array in) override;
  void gather(Array out, const IndexedTable& table, Array index) override;
  void scatter(const IndexedTable& table, Array index, Array in,
               std::optional<Combine> combine) override;
  void max_pool(Array out, Array index, Array in, const Window& window) override;
  void average_pool(Array pooled, Array image, const std::optional<Window>& window,
                    bool backward) override;
  void normalize(Array out, const Strided* narrow, const Normalization& norm, const Strided* bias,
                 double eps) override;
  void normalize_backward(Array x_grad, Array weight_grad, Array bias_grad,
                          const Normalization& norm, Array out_grad) override;
  void adam(Array parameter, Array mean, Array variance, Array grad, const Strided* narrow,
            const AdamStep& step) override;
  void call_user(UserKernel kernel, std::span<const Strided> outputs,
                 std::span<const Strided> inputs) override;
  void run_fused(const Fused& kernel) override;

 private:
  std::atomic<uint64_t> used_ = 0;
};

}  // namespace shardgrad::detail
