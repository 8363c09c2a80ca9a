#pragma once

#include <shardgrad/backends/device.h>

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "backends/api/deferral.h"
#include "backends/base/spin_lock.h"

namespace shardgrad::detail {

/// For tests: while it is set, each allocation on any device asks it, and fails if it says so.
inline constinit std::atomic<bool (*)()> refuses_allocation = nullptr;

/// One device of this process: its back end and its pool of memory. Made once, never destroyed.
class LocalDevice {
 public:
  static constexpr int64_t kAlignment = 64;

  LocalDevice(Backend& backend, int index);
  ~LocalDevice();

  /// For a device of another process, this process's device with the same index.
  static LocalDevice& of(Device device) { return *device.local_; }
  [[nodiscard]] Device handle() { return {this, nullptr, 0}; }

  /// Where to send a kernel: to the back end, or to whatever stands in front of it for `compile`.
  [[nodiscard]] Backend& backend() const {
    return deferral() == nullptr || kernel_timing == Timing::nested ? backend_ : front();
  }
  /// The back end itself, which is one object for all devices of a kind.
  [[nodiscard]] Backend& kernels() const { return backend_; }
  [[nodiscard]] int index() const { return index_; }

  std::byte* allocate(int64_t bytes);
  void free(std::byte* memory, int64_t bytes) noexcept;
  /// The block of this pool that a real address lies in. Null for anyone else's memory.
  Allocation* find(const std::byte* address);

  MemoryStats stats();
  void reset_peak();
  void release_cache();
  void set_limit(std::optional<int64_t> bytes);

 private:
  struct Allocations;

  std::byte* allocate_fresh(int64_t bytes, int64_t capacity);
  void give_back(std::byte* memory) noexcept;
  [[nodiscard]] Backend& front() const;

  Backend& backend_;
  mutable std::atomic<Backend*> front_ = nullptr;
  int index_;
  ProcessLock lock_;
  std::vector<std::vector<std::byte*>> free_lists_;  // By size class.
  std::unique_ptr<Allocations> allocations_;         // All that it has from the back end.
  MemoryStats stats_{};
  int64_t highest_peak_ = 0;  // Unlike stats_.peak_bytes, never reset.
  int64_t limit_ = INT64_MAX;
};

/// Counts the blocks that pools have given back. While it stays the same, so do `find`'s answers.
inline constinit std::atomic<uint64_t> blocks_given_back = 0;

/// The meta device of `plan_sharding`, which no program's limits or statistics touch.
LocalDevice& dry_run_device();

/// Owned memory from a device's pool. In a compiled function it gets a placeholder address.
class Block {
 public:
  Block() = default;
  Block(LocalDevice& device, int64_t bytes)
      : device_(&device), data_(bytes > 0 ? allocate(device, bytes) : nullptr), bytes_(bytes) {}
  Block(Block&& other) noexcept
      : device_(other.device_), data_(std::exchange(other.data_, nullptr)), bytes_(other.bytes_) {}
  Block& operator=(Block&& other) noexcept {
    std::swap(device_, other.device_);
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Block() {
    if (data_ == nullptr) return;
    Deferral* const installed = deferral();
    installed == nullptr ? device_->free(data_, bytes_) : installed->free(*device_, data_, bytes_);
  }

  [[nodiscard]] LocalDevice& device() const { return *device_; }
  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] int64_t bytes() const { return bytes_; }

  /// Notes what the program may do through a pointer, so that no kernel that would notice waits.
  /// This must be `none` again before the block is freed.
  void set_lent(Access access) const;

 private:
  static std::byte* allocate(LocalDevice& device, int64_t bytes) {
    Deferral* const installed = deferral();
    return installed == nullptr ? device.allocate(bytes) : installed->allocate(device, bytes);
  }

  LocalDevice* device_ = nullptr;
  std::byte* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace shardgrad::detail
