// The commands that one thread has queued, and the memory that they use.
#pragma once

#include "backends/queue/failure_reports.h"
#include "backends/queue/placeholder.h"
#include "backends/queue/scheduler.h"

namespace shardgrad::detail {

/// A buffer of the queued commands.
struct QueuedBuffer {
  Allocation* allocation;  // Null once the queue has let go of it.
  std::byte* origin;       // The address that offsets count from.
  bool is_read = false, is_written = false;
};

/// Only its thread adds to it, but any thread that needs its results may run it.
class Queue {
 public:
  /// With so many it runs, as it does with `kLongestQueue` commands.
  static constexpr size_t kMostBuffers = 4 * kLongestQueue;

  /// The bits of the queues that have buffers.
  static constinit inline std::atomic<uint64_t> busy = 0;

  explicit Queue(uint64_t bit) : bit_(bit) {}

  /// What stands for this queue in an Allocation.
  [[nodiscard]] uint64_t bit() const { return bit_; }
  [[nodiscard]] QueueClient* client() const { return client_; }
  /// The queue must be empty.
  void set_client(QueueClient* client) noexcept;

  /// False once its call has as many plans as can be kept.
  [[nodiscard]] bool is_open() const { return !client_->plans_run.is_full(); }

  /// Notes memory that no tensor holds any more, but that its commands keep in use.
  void note_held(int64_t bytes) { held_bytes_.fetch_add(bytes, std::memory_order_relaxed); }
  /// Memory that cannot wait for a plan. It runs the queue if that gives back much, or if the
  /// device is full. For the queue's own thread.
  std::byte* allocate_now(LocalDevice& device, int64_t bytes);

  /// A placeholder, or null if there can be no more.
  std::byte* allocate(LocalDevice& device, int64_t bytes);
  /// `allocations` has each array's, or null if it touches no memory. No other queue conflicts.
  void add(const FlatCall& call, std::span<Allocation* const> allocations);
  /// Runs the queue if this access must follow one of its commands, and sees that there is memory.
  void make_ready(Allocation& allocation, Access access);

  /// For the queue's own thread.
  void flush();
  /// An error is kept, and the queue's own thread gets it when it next uses the queue.
  void flush_and_keep_error(bool is_own_thread) noexcept;

  /// For the queue's own thread, before it touches memory that the failed work might have written.
  void throw_kept_error() {
    if (has_failed_) flush();
  }

  /// `LocalDevice::find`, which remembers. For the queue's own thread.
  Allocation* find(LocalDevice& device, const std::byte* address);

  /// See `on_queue_failure`. For the queue's own thread.
  void add_listener(FailureListener listener, bool is_write);
  [[nodiscard]] bool has_reported(const void* subject, const std::exception& error);

  std::optional<uint64_t> joint_maker;  // See `OneMaker`.

 private:
  class Hold;
  class Run;

  struct Found {
    const LocalDevice* device = nullptr;
    const std::byte* address = nullptr;
    uint64_t blocks_given_back = 0;
    Allocation* allocation = nullptr;
  };

  // What this thread is doing. Memory that it allocates has no values until its writes have run.
  [[nodiscard]] uint64_t maker() const { return joint_maker ? *joint_maker : client_->tag(); }

  // The rest need the lock.
  std::byte* memory_without_running(LocalDevice& device, int64_t bytes);
  uint32_t place_of(Allocation& allocation);
  uint32_t join(Allocation& allocation, std::byte* origin);
  void leave(QueuedBuffer& buffer) noexcept;
  std::byte* real_memory(LocalDevice& device, int64_t bytes);
  void run(bool is_own_thread);
  void run_and_keep_error(bool is_own_thread) noexcept;
  void run_or_throw();
  void note_all_undone() noexcept;
  void clear() noexcept;

  const uint64_t bit_;
  std::array<Found, 256> found_;

  std::atomic<int64_t> held_bytes_ = 0;

  SpinLock lock_;
  std::atomic<bool> is_changing_ = false;
  QueueClient* client_ = nullptr;
  Structure structure_;
  std::vector<QueuedBuffer> buffers_;
  std::vector<Scalar> numbers_;
  std::vector<uint64_t> tags_, makers_;  // For each command.
  std::vector<std::shared_ptr<void>> kept_;
  std::vector<std::byte*> memory_;  // While a plan runs, where each buffer's origin really is.
  SpareSlots spares_;
  FailureReports reports_;
  std::exception_ptr error_;
  std::atomic<bool> has_failed_ = false;  // From before it lets go of its buffers.
};

}  // namespace shardgrad::detail
