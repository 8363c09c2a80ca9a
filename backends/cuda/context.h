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
#include <vector>

#include "backends/api/strided.h"
#include "backends/base/function_ref.h"
#include "backends/cuda/faults.h"
#include "backends/cuda/recording.h"

namespace shardgrad::detail::cuda {

/// OutOfMemory or DeviceError, unless the call succeeded.
void check(cudaError_t status, const char* call);

template <auto kRelease>
struct Release {
  void operator()(auto* resource) const { kRelease(resource); }
};
/// A library's handle, and the call that releases it.
template <class Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release<kRelease>>;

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
  Owned<cudaEvent_t, cudaEventDestroy> handle_;
};

/// Work that is held back, in case more of its kind follows and can share its launch.
class Deferred {
 public:
  virtual ~Deferred() = default;
  virtual Launch to_launch() = 0;
};

class Blas;
class Recorder;

/// Made when a GPU is first used, and never destroyed: at exit, CUDA may be gone before us.
class Context {
 public:
  explicit Context(LocalDevice& device);
  ~Context();

  static Context& of(int index);
  static Context& of(const Strided& array) { return of(array.device->index()); }

  [[nodiscard]] LocalDevice& device() { return device_; }
  [[nodiscard]] int index() const { return device_.index(); }

  /// The compute stream, with any deferred or recorded work already on it. Ask for a stream anew
  /// for each launch: that is how the host is kept from filling its queue.
  Stream stream();
  Stream communication_stream();

  /// Queues the launch, with the device current: at once, or later if this thread is recording.
  /// No two run at the same time, so one may queue several kernels that share a workspace.
  void submit(Launch launch);
  /// The same, where `describe()` gives the key, and is called only for a recording.
  template <class Describe, class Run>
  void submit(const Describe& describe, const Run& run) {
    submit(is_recording() ? Launch{describe(), {}, run} : Launch{.run = std::cref(run)});
  }

  /// Offers the deferred work to `join`. If there is none, or `join` declines, that work is
  /// launched and `start()` takes its place.
  void defer(FunctionRef<bool(Deferred&)> join, FunctionRef<std::unique_ptr<Deferred>()> start);
  /// Only offers it. False if there is none, or if `join` declines.
  bool join_deferred(FunctionRef<bool(Deferred&)> join);

  /// For a kernel that may meet bad input. In a recording, each op has its own.
  Fault* fault() { return faults_.slot(); }
  [[nodiscard]] bool may_have_fault() { return faults_.may_have_any(); }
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

  Blas& blas();

 private:
  friend class Recorder;
  friend void record_and_run(FunctionRef<void()> work);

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

  // These four need `queue_mutex_`.
  Stream flushed_stream();
  Stream pace(Queue& queue);
  void take_deferred();
  void join_recording();

  void end_recording();
  void upload_on(Stream compute, std::byte* to, const std::byte* from, int64_t bytes);
  void wait_for(const Event& event);
  Slab& slab_with_room(int64_t bytes);

  LocalDevice& device_;
  Queue compute_, communication_;
  Faults faults_;
  std::atomic<void (*)(bool)> watch_ = nullptr;

  // No tensor memory is allocated under these locks, since the pool holds its own while it frees.
  std::mutex queue_mutex_, upload_mutex_, blas_mutex_;
  std::unique_ptr<Deferred> deferred_;
  std::unique_ptr<Recorder> recorder_;
  std::array<Slab, 8> slabs_;
  size_t current_slab_ = 0;
  std::atomic<Blas*> blas_ = nullptr;
};

/// A fault spoils the results of every GPU that trades data with its own. This waits for each such
/// GPU that may have one, clears them all, and throws for the first.
void check_shared_faults();

}  // namespace shardgrad::detail::cuda
