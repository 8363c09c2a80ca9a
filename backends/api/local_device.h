#pragma once

#include <shardgrad/backends/device.h>

#include <cstddef>
#include <utility>
#include <vector>

#include "backends/base/spin_lock.h"

namespace shardgrad::detail {

class Backend;

/// For tests: while it is set, each allocation on any device asks it, and fails if it says so.
inline constinit std::atomic<bool (*)()> refuses_allocation = nullptr;

/// One device of this process: its back end and its pool of memory. Made once, never destroyed.
class LocalDevice {
 public:
  static constexpr int64_t kAlignment = 64;

  LocalDevice(Backend& backend, int index) : backend_(backend), index_(index) {}

  /// For a device of another process, this process's device with the same index.
  static LocalDevice& of(Device device) { return *device.local_; }
  [[nodiscard]] Device handle() { return {this, nullptr, 0}; }

  [[nodiscard]] Backend& backend() const { return backend_; }
  [[nodiscard]] int index() const { return index_; }

  std::byte* allocate(int64_t bytes);
  void free(std::byte* memory, int64_t bytes) noexcept;

  MemoryStats stats();
  void reset_peak();
  void release_cache();
  void set_limit(std::optional<int64_t> bytes);

 private:
  std::byte* allocate_fresh(int64_t bytes, int64_t capacity);

  Backend& backend_;
  int index_;
  ProcessLock lock_;
  std::vector<std::vector<std::byte*>> free_lists_;  // By size class.
  MemoryStats stats_{};
  int64_t highest_peak_ = 0;  // Unlike stats_.peak_bytes, never reset.
  int64_t limit_ = INT64_MAX;
};

/// The meta device of `plan_sharding`, which no program's limits or statistics touch.
LocalDevice& dry_run_device();

/// Owned memory from a device's pool.
class Block {
 public:
  Block() = default;
  Block(LocalDevice& device, int64_t bytes)
      : device_(&device), data_(bytes > 0 ? device.allocate(bytes) : nullptr), bytes_(bytes) {}
  Block(Block&& other) noexcept
      : device_(other.device_), data_(std::exchange(other.data_, nullptr)), bytes_(other.bytes_) {}
  Block& operator=(Block&& other) noexcept {
    std::swap(device_, other.device_);
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Block() {
    if (data_ != nullptr) device_->free(data_, bytes_);
  }

  [[nodiscard]] LocalDevice& device() const { return *device_; }
  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  LocalDevice* device_ = nullptr;
  std::byte* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace shardgrad::detail
