#include "backends/meta/meta_backend.h"

#include <map>

#include "backends/api/gpu_kernels.h"
#include "backends/api/simulation.h"
#include "backends/base/fail.h"

namespace shardgrad {
namespace detail {
namespace {

// Nothing here is ever destroyed, since a static's destructor may free a tensor.
Backend& meta_backend() {
  static auto* const backend = new MetaBackend;
  return *backend;
}

}  // namespace

bool MetaBackend::has_tensor_cores() const {
  const Simulation* simulation = Simulation::current();
  return simulation != nullptr && simulation->target.is_gpu;
}

// Addresses that nothing reads. They differ, so that arrays do not seem to overlap.
std::byte* MetaBackend::allocate(int /*device*/, int64_t bytes) noexcept {
  constexpr uint64_t kAddresses = uint64_t{1} << 62U;
  const uint64_t address = LocalDevice::kAlignment + used_.fetch_add(bytes) % kAddresses;
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void MetaBackend::launch_each(int64_t count, int64_t /*work*/, FunctionRef<void(int64_t)> launch) {
  for (int64_t i = 0; i < count; ++i) launch(i);
}

bool MetaBackend::can_fuse(const Fused& kernel) const {
  const Simulation* simulation = Simulation::current();
  if (simulation == nullptr) return true;
  return simulation->target.is_gpu ? fuses_on_gpu(kernel)
                                   : LocalDevice::of(cpu()).kernels().can_fuse(kernel);
}

void MetaBackend::run_plan(FunctionRef<void()> work) {
  Simulation* simulation = Simulation::current();
  if (simulation == nullptr) return work();
  const Scoped in_plan(simulation->is_in_plan, true);
  work();
}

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
