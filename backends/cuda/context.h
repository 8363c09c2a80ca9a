// What the back end keeps for each GPU, and the order in which its work runs.
//
// All kernels and copies of a device go on its compute stream, so its pool may hand out a freed
// block at once. Whoever uses a block on another stream must make the compute stream wait for that
// use before the block is freed.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>

#include "backends/api/strided.h"
#include "backends/base/function_ref.h"

namespace shardgrad::detail::cuda {

/// OutOfMemory or DeviceError, unless the call succeeded.
void check(cudaError_t status, const char* call);

/// Makes a GPU this thread's current one until the end of the scope.
class OnDevice {
 public:
  explicit OnDevice(int index);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

 private:
  int index_, previous_ = 0;
};

struct Stream {
  int device;
  cudaStream_t handle;
};

/// The end of the work that a stream has been given so far.
class Event {
 public:
  explicit Event(Stream stream);

  /// The stream's later work waits for the event. The host does not.
  void precede(Stream stream) const;
  [[nodiscard]] cudaEvent_t handle() const { return handle_.get(); }

 private:
  struct Destroy {
    void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
  };
  std::unique_ptr<CUevent_st, Destroy> handle_;
};

/// The first bad input that a kernel has met, in device memory. The kernel skips it and goes on.
struct Fault {
  enum Kind : uint8_t { none, bad_index, division_by_zero };
  int kind;
  int64_t index, size;
};

/// Work that is held back, in case more of its kind follows and can share its launch.
class Deferred {
 public:
  virtual ~Deferred() = default;
  virtual void launch_on(cudaStream_t stream) = 0;
};

class Blas;

/// Made when a GPU is first used, and never destroyed: at exit, CUDA may be gone before us.
class Context {
 public:
  explicit Context(LocalDevice& device);

  static Context& of(int index);
  static Context& of(const Strided& array) { return of(array.device->index()); }

  [[nodiscard]] LocalDevice& device() { return device_; }
  [[nodiscard]] int index() const { return device_.index(); }

  /// The compute stream, with any deferred work already on it. Ask for a stream anew for each
  /// launch: that is how the host is kept from filling its queue.
  Stream stream();
  Stream communication_stream();

  /// Offers the deferred work to `join`. If there is none, or `join` declines, that work is
  /// launched and `start()` takes its place.
  void defer(FunctionRef<bool(Deferred&)> join, FunctionRef<std::unique_ptr<Deferred>()> start);

  /// For a kernel that may meet bad input.
  Fault* fault();
  [[nodiscard]] bool may_have_fault() const { return may_have_fault_; }
  /// Waits for both streams.
  void drain();
  /// Waits for the compute stream, and throws for the fault that a kernel has left, if any.
  void finish();

  /// `from` may be reused as soon as this returns.
  void upload(std::byte* to, const std::byte* from, int64_t bytes);
  void download(std::byte* to, const std::byte* from, int64_t bytes);

  /// From now on, waits poll, and call `watch(overdue)`, which throws if a peer has failed. So does
  /// a launch that is far ahead of the GPU.
  void watch_peers(void (*watch)(bool overdue)) { watch_ = watch; }

  /// For a library that allocates outside the pool. If `start` fails, it gets a second try with the
  /// pool's cache emptied.
  void start_library(FunctionRef<void()> start);

  /// Calls `use` with the device current, and with the device's cuBLAS state to itself.
  void with_blas(FunctionRef<void(Blas&)> use);

 private:
  // Pinned memory that uploads pass through. It is free again after `last_use`.
  struct Slab {
    void* memory = nullptr;
    int64_t used = 0;
    std::optional<Event> last_use;
  };

  // A stream, and marks at even steps through the work that it was given last.
  struct Queue {
    cudaStream_t handle = nullptr;
    int64_t launches = 0;
    std::array<std::optional<Event>, 10> marks;
  };

  Stream pace(Queue& queue);
  void launch_deferred();
  void wait_for(const Event& event);
  Slab& slab_with_room(int64_t bytes);

  LocalDevice& device_;
  Queue compute_, communication_;
  Fault* fault_ = nullptr;
  std::atomic<bool> may_have_fault_ = false;
  std::atomic<void (*)(bool)> watch_ = nullptr;

  // No tensor memory is allocated under these locks, since the pool holds its own while it frees.
  std::mutex queue_mutex_, upload_mutex_, blas_mutex_;
  std::unique_ptr<Deferred> deferred_;
  std::array<Slab, 8> slabs_;
  size_t current_slab_ = 0;
  std::atomic<Blas*> blas_ = nullptr;
};

/// A fault spoils the results of every GPU that trades data with its own. This waits for each such
/// GPU that may have one, clears them all, and throws for the first.
void check_shared_faults();

}  // namespace shardgrad::detail::cuda
