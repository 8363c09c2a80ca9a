// The seam through which `compile` makes kernels wait. backends/queue implements it. Until a
// program first calls a compiled function there is no Deferral, and each call here is one test.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "backends/base/scoped.h"

namespace shardgrad::detail {

class Backend;
class LocalDevice;
struct Strided;

/// What is done to an array. `write` gives every element a value, and reads none.
enum class Access : uint8_t { none, read, write, update };

constexpr bool reads(Access access) { return access == Access::read || access == Access::update; }
constexpr bool writes(Access access) { return access >= Access::write; }

/// When the kernels that this thread calls will run.
enum class Timing : uint8_t {
  nested,     // It is inside a kernel, whose arrays are ready.
  immediate,  // Now, after any queued kernel that they depend on.
  deferred,   // It is inside a compiled function.
};
inline constinit thread_local Timing kernel_timing = Timing::immediate;

/// While it lives, kernels do not wait and new memory has its real address, as in eager code.
class Immediately {
  Scoped<Timing> timing_{kernel_timing, std::min(kernel_timing, Timing::immediate)};
};

/// What queues know of one block of memory.
struct Allocation {
  static constexpr uint64_t kFreed = uint64_t{1} << 63U;

  LocalDevice* device = nullptr;
  std::atomic<std::byte*> memory = nullptr;  // Null for a placeholder that has none yet.
  int64_t bytes = 0;

  /// A bit for each queue that uses it. With `kFreed`, the last of those to run frees it.
  std::atomic<uint64_t> users = 0;
  std::atomic<uint64_t> writer = 0;  // The bit of the queue that will write to it, if any.
  std::atomic<uint32_t> place = 0;   // In the list of the queue that joined last.
  /// What the program may do at any time, through a pointer that it has been given.
  std::atomic<Access> lent = Access::none;
  std::atomic<bool> is_lost = false;  // See `is_lost`.
};

/// Memory that is allocated in a compiled function has a *placeholder* address for as long as it
/// lives. Sums and comparisons work on it, and it is translated when a kernel runs.
inline bool is_placeholder(const std::byte* address) {
  return reinterpret_cast<uintptr_t>(address) >> 60U == 8;
}

class Deferral {
 public:
  virtual ~Deferral() = default;

  /// A back end that passes each call on to `kernels`, now or later.
  virtual Backend& make_front(Backend& kernels) = 0;
  virtual std::byte* allocate(LocalDevice& device, int64_t bytes) = 0;
  virtual void free(LocalDevice& device, std::byte* memory, int64_t bytes) noexcept = 0;
  virtual Allocation& allocation_of(const std::byte* placeholder) = 0;

  /// See the functions of the same names below.
  virtual std::byte* address_for_host(const Strided& array, Access access) = 0;
  virtual std::byte* real_address(std::byte* placeholder) = 0;
  virtual void flush() = 0;
};

inline constinit std::atomic<Deferral*> installed_deferral = nullptr;
inline Deferral* deferral() { return installed_deferral.load(std::memory_order_acquire); }

/// For code that touches elements itself: where they really are, once every queued kernel that
/// must come first has run. Later kernels may be queued again, so use it at once.
std::byte* address_for_host(const Strided& array, Access access);

/// Waits for nothing. A placeholder that has no memory yet stays as it is.
inline std::byte* real_address(std::byte* address) {
  return is_placeholder(address) ? deferral()->real_address(address) : address;
}

/// Whether the compiled call that was to write this memory failed first. Reading it is an error.
inline bool is_lost(const std::byte* address) {
  return is_placeholder(address) && deferral()->allocation_of(address).is_lost;
}

/// Runs the kernels that this thread has queued.
inline void flush_queue() {
  if (Deferral* installed = deferral()) installed->flush();
}

}  // namespace shardgrad::detail
