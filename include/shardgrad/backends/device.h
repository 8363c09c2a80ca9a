#pragma once

#include <shardgrad/backends/printing.h>

#include <cstdint>
#include <optional>

namespace shardgrad {

namespace detail {
class LocalDevice;
class ProcessGroup;
}  // namespace detail

/// A place that holds memory and runs kernels: a back end, an index, and the process that owns it.
class Device {
 public:
  [[nodiscard]] int index() const;
  [[nodiscard]] bool is_cpu() const;
  [[nodiscard]] bool is_meta() const;
  [[nodiscard]] bool operator==(const Device&) const = default;

 private:
  friend class detail::LocalDevice;
  friend class detail::ProcessGroup;
  Device(detail::LocalDevice* local, detail::ProcessGroup* group, int rank)
      : local_(local), group_(group), rank_(rank) {}

  detail::LocalDevice* local_;
  detail::ProcessGroup* group_;  // Null unless the device belongs to one process of a job.
  int rank_;
};
SHARDGRAD_PRINTABLE(Device);

/// Any index from 0 up: CPU devices share the threads but not their memory.
[[nodiscard]] Device cpu(int index = 0);

/// Ops on these devices work out shapes, layouts, collectives and memory, and compute nothing.
/// Reading a value is a ValueError.
[[nodiscard]] Device meta(int index = 0);

/// DeviceError, naming the cause, if there is no such GPU. Link with shardgrad::cuda.
Device gpu(int index = 0);
/// 0 without a driver or a CUDA build. Link with shardgrad::cuda.
[[nodiscard]] int gpu_count();

/// Waits for the work that the device has been given.
void synchronize(Device device);

struct MemoryStats {
  int64_t live_bytes;    ///< In use now, by tensors and by kernels' working space.
  int64_t peak_bytes;    ///< The most that was live since `reset_peak_memory`.
  int64_t cached_bytes;  ///< Freed, but kept for reuse.
};
SHARDGRAD_PRINTABLE(MemoryStats);

[[nodiscard]] MemoryStats memory_stats(Device device);
void reset_peak_memory(Device device);
void release_cached_memory(Device device);
/// An allocation that would take the live bytes past the limit throws OutOfMemory.
void set_memory_limit(Device device, std::optional<int64_t> bytes);

/// The threads that CPU kernels use, the caller's included, so 1 starts none. By default,
/// SHARDGRAD_NUM_THREADS, or else the cores that this process may use, within any container's
/// quota.
void set_num_threads(int count);
[[nodiscard]] int num_threads();

}  // namespace shardgrad
