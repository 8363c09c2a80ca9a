// Devices with no memory behind them. Their kernels do nothing, but their pools count as any do.
#include <atomic>
#include <map>

#include "backends/api/backend.h"
#include "backends/api/communicator.h"
#include "backends/base/fail.h"

namespace shardgrad {
namespace detail {
namespace {

class MetaBackend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "meta"; }
  [[nodiscard]] bool is_host() const override { return false; }
  [[nodiscard]] bool has_tensor_cores() const override { return false; }

  // Addresses that nothing reads. They differ, so that arrays do not seem to overlap.
  std::byte* allocate(int /*device*/, int64_t bytes) noexcept override {
    constexpr uint64_t kAddresses = uint64_t{1} << 62U;
    const uint64_t address = LocalDevice::kAlignment + used_.fetch_add(bytes) % kAddresses;
    return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  }
  void launch_each(int64_t count, int64_t /*work*/, FunctionRef<void(int64_t)> launch) override {
    for (int64_t i = 0; i < count; ++i) launch(i);
  }
  std::unique_ptr<Communicator> make_communicator(std::span<const Device> /*members*/) override {
    return make_shared_memory_communicator();
  }

  // NOLINTBEGIN(readability-named-parameter)
  using Array = const Strided&;
  void free(int, std::byte*) noexcept override {}
  void synchronize(int) override {}
  void copy(Array, Array) override {}
  void map(Array, const Expression&) override {}
  void iota(Array, Scalar, Scalar, int64_t) override {}
  void random(Array, const Distribution&, const GlobalIndex&) override {}
  void reduce(Array, Combine, const Expression&, const Shape&) override {}
  void find_first(Array, Array, Array, const GlobalIndex&) override {}
  void scan(Array, Array, Combine) override {}
  void argsort(Array, Array, bool) override {}
  void softmax(Array, Array, bool) override {}
  void resample(Array, Array, Array, Array) override {}
  void softmax_statistics(Array, Array, Array) override {}
  void gather(Array, const IndexedTable&, Array) override {}
  void scatter(const IndexedTable&, Array, Array, std::optional<Combine>) override {}
  void gemm(Array, Array, Array, const Strided*) override {}
  void factorize(Factorization, std::span<const Strided>, std::span<const Strided>) override {}
  void convolve(const Convolution&) override {}
  void max_pool(Array, Array, Array, const Window&) override {}
  void average_pool(Array, Array, const std::optional<Window>&, bool) override {}
  void normalize(Array, const Strided*, const Normalization&, const Strided*, double) override {}
  void normalize_backward(Array, Array, Array, const Normalization&, Array) override {}
  void attend(const Attention&) override {}
  void attend_backward(Array, Array, Array, const Attention&, Array) override {}
  void adam(Array, Array, Array, Array, const Strided*, const AdamStep&) override {}
  void call_user(UserKernel, std::span<const Strided>, std::span<const Strided>) override {}
  [[nodiscard]] bool can_fuse(const Fused&) const override { return true; }
  void run_fused(const Fused&) override {}
  // NOLINTEND(readability-named-parameter)

 private:
  std::atomic<uint64_t> used_ = 0;
};

// Nothing here is ever destroyed, since a static's destructor may free a tensor.
Backend& meta_backend() {
  static auto* const backend = new MetaBackend;
  return *backend;
}

}  // namespace

LocalDevice& dry_run_device() {
  static auto* const device = new LocalDevice(meta_backend(), 0);
  return *device;
}

}  // namespace detail

bool Device::is_meta() const { return &local_->kernels() == &detail::meta_backend(); }

Device meta(int index) {
  using namespace detail;
  if (index < 0) fail<ValueError>("meta({}): a device's index cannot be negative", index);
  static constinit ProcessLock lock;
  const ProcessLock::Hold hold(lock);
  static auto* const devices = new std::map<int, LocalDevice>;
  return devices->try_emplace(index, meta_backend(), index).first->second.handle();
}

}  // namespace shardgrad
