// What the parts of the stand-in share. A call that breaks a rule of CUDA, cuBLAS or NCCL ends the
// process with a message, where the real one might return an error, so that no test can take it for
// a failure that was expected.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <functional>
#include <mutex>
#include <span>

#include "tests/cuda/stand_in/hooks.h"

namespace stand_in {

/// Holds the stand-in's one lock for the length of a call, and counts the call.
class Call {
 public:
  explicit Call(const char* function);
  /// Whether a test asked for this call to fail.
  [[nodiscard]] bool fails() const { return fails_; }

 private:
  std::lock_guard<std::recursive_mutex> lock_;
  bool fails_;
};

/// The call or the queued work that messages blame.
inline const char* culprit = "";
[[noreturn]] void misuse(const char* rule);
inline void require(bool kept, const char* rule) {
  if (!kept) misuse(rule);
}

/// Makes a context there, as any call that acts on the current device does.
int current_device();
/// False if the device is unavailable.
bool make_context(int device);
/// Keeps the error for cudaGetLastError, as the runtime does with every error that it returns.
cudaError_t remember(cudaError_t error);
void count_host_wait();
/// Every call that gives a device work to do reports it here.
void count(const Cost& cost);
bool only_counts();

/// A set of devices, one bit each.
using Devices = unsigned;
constexpr Devices only(int device) { return 1U << static_cast<unsigned>(device); }

/// Lets this thread touch the memory of these devices, and of no other.
void reach(Devices devices);
/// -1 for host memory.
int device_of(const void* pointer);
bool is_pinned(const void* pointer);
/// The bytes must lie in one live allocation of the device.
void require_extent(int device, const void* pointer, size_t bytes, size_t alignment = 1);
void check_some_gaps();
/// Counts bytes that a library holds, or gives back if negative. False if they do not fit.
bool reserve(int device, int64_t bytes);

/// Work for one or more streams. It runs once all of them have come to it and the host waits.
struct Work {
  Devices touches;
  std::function<void()> run;
  /// While this is false the work holds up its streams. Null means never.
  std::function<bool()> can_run = nullptr;
};

/// Also checks that the stream is not a default one.
int device_of_stream(cudaStream_t stream);
void enqueue(std::span<const cudaStream_t> streams, Work work);
inline void enqueue(cudaStream_t stream, Work work) { enqueue({&stream, 1}, std::move(work)); }
void wait_for(int device);

/// These two give false, and do nothing, unless this thread is capturing a graph.
bool capture_work(std::span<const cudaStream_t> streams, const Work& work);
bool capture_cost(const Cost& cost);
/// For a call that a thread may not make while it captures.
void require_no_capture();

/// Another process needs the stream's work so far, so it runs even if this host never waits.
void await_elsewhere(cudaStream_t stream);
/// Runs what it can of such work, for a call that holds the lock while it waits.
void advance_awaited_work();
/// The pause between two looks at another process.
inline constexpr std::chrono::microseconds kNap{200};

}  // namespace stand_in
