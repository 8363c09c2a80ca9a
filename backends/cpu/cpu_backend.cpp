// The CPU devices, their memory, and how an op's positions share the threads.
#include "backends/cpu/cpu_backend.h"

#include <atomic>
#include <cstdlib>

#include "backends/api/communicator.h"
#include "backends/api/process_group.h"
#include "backends/base/fail.h"
#include "backends/cpu/simd/host_memory.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad {
namespace detail {
namespace {

// A tree that only grows, in which the bits of an index spell the path to its device. It needs no
// lock, so a fork cannot catch one held.
struct DeviceNode {
  LocalDevice device;
  std::array<std::atomic<DeviceNode*>, 2> children{};
};

DeviceNode& root() {
  static auto* const node = new DeviceNode{{*new CpuBackend, 0}};
  return *node;
}

DeviceNode& node_of(int index) {
  if (index == 0) return root();
  std::atomic<DeviceNode*>& slot = node_of(index / 2).children[index % 2];
  DeviceNode* existing = slot;
  if (existing != nullptr) return *existing;
  std::unique_ptr<DeviceNode> fresh(new DeviceNode{{root().device.kernels(), index}});
  return slot.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

std::byte* CpuBackend::allocate(int /*device*/, int64_t bytes) noexcept {
  return allocate_host(bytes);
}

void CpuBackend::free(int /*device*/, std::byte* memory) noexcept { std::free(memory); }

std::unique_ptr<Communicator> CpuBackend::make_communicator(std::span<const Device> members) {
  for (const Device member : members) {
    if (!ProcessGroup::is_local(member))
      return ProcessGroup::of(member)->make_communicator(members);
  }
  return make_shared_memory_communicator();
}

void CpuBackend::launch_each(int64_t count, int64_t work, FunctionRef<void(int64_t)> launch) {
  // `work` counts every operand. With less, moving them to another core's cache costs more.
  if (count > 1 && work >= 4 * kTaskElements) {
    // A position that is a task runs its kernels on one thread, so they must share out evenly.
    const int64_t threads = available_threads();
    if (count % threads == 0 || count >= 4 * threads) return parallel_for(count, launch);
  }
  for (int64_t i = 0; i < count; ++i) launch(i);
}

void CpuBackend::call_user(UserKernel kernel, std::span<const Strided> outputs,
                           std::span<const Strided> inputs) {
  kernel(outputs, inputs, nullptr);
}

}  // namespace detail

Device cpu(int index) {
  if (index < 0) detail::fail<ValueError>("cpu({}): a device's index cannot be negative", index);
  return (index == 0 ? detail::root() : detail::node_of(index)).device.handle();
}

}  // namespace shardgrad
