#include "backends/cuda/context.h"

#include <cuda.h>
#include <shardgrad/backends/gpu.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "backends/base/fail.h"
#include "backends/base/scoped.h"
#include "backends/cuda/blas.h"
#include "backends/cuda/recorder.h"

namespace shardgrad::detail::cuda {
namespace {

constexpr int64_t kSlabBytes = int64_t{16} << 20;
// A queue has ten marks, so the host may get 640 to 704 launches ahead. That leaves room for calls
// that queue more than one thing, as cuBLAS may.
constexpr int64_t kLaunchesPerMark = 64;

// While this thread is recording: the GPUs that it has recorded for.
thread_local std::vector<Context*>* recorded_contexts = nullptr;

// Whether anything in this process uses GPU 0. The runtime cannot tell, so it lends us the driver's
// function. In doubt the answer is yes.
bool first_gpu_is_in_use() {
  static const auto get_state = [] {
    void* function = nullptr;
    auto found = cudaDriverEntryPointSymbolNotFound;
    if (cudaGetDriverEntryPointByVersion("cuDevicePrimaryCtxGetState", &function, 12000,
                                         cudaEnableDefault, &found) != cudaSuccess ||
        found != cudaDriverEntryPointSuccess) {
      cudaGetLastError();  // Or the next launch would be blamed for it.
      function = nullptr;
    }
    return reinterpret_cast<decltype(&cuDevicePrimaryCtxGetState)>(function);
  }();
  unsigned flags = 0;
  int active = 0;
  return get_state == nullptr || get_state(0, &flags, &active) != CUDA_SUCCESS || active != 0;
}

}  // namespace

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would be blamed for it.
  if (status == cudaErrorMemoryAllocation) fail<OutOfMemory>("{} found no memory", call);
  fail<DeviceError>("{} failed: {} ({})", call, cudaGetErrorString(status),
                    cudaGetErrorName(status));
}

OnDevice::OnDevice(int index) : index_(index) {
  check(cudaGetDevice(&previous_), "cudaGetDevice");
  if (previous_ != index_) check(cudaSetDevice(index_), "cudaSetDevice");
}

// Every thread starts on GPU 0, and going back to it would make a context there: hundreds of
// megabytes for each process of a job that has a GPU for each.
OnDevice::~OnDevice() {
  if (previous_ != index_ && (previous_ != 0 || first_gpu_is_in_use())) cudaSetDevice(previous_);
}

Event::Event(Stream stream) {
  const OnDevice on(stream.device);
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  handle_.reset(event);
  check(cudaEventRecord(event, stream.handle), "cudaEventRecord");
}

void Event::precede(Stream stream) const {
  const OnDevice on(stream.device);
  check(cudaStreamWaitEvent(stream.handle, handle(), 0), "cudaStreamWaitEvent");
}

Context::Context(LocalDevice& device)
    : device_(device), recorder_(std::make_unique<Recorder>(*this)) {
  const OnDevice on(index());
  for (cudaStream_t* stream : {&compute_.handle, &communication_.handle}) {
    check(cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  }
  faults_.open(device, compute_.handle);
}

Context::~Context() = default;

// Once about 1,000 launches are queued, the next one blocks inside CUDA, and behind a collective
// with a dead peer it never returns. So the host waits earlier, where it can watch the peers.
Stream Context::pace(Queue& queue) {
  const Stream stream{index(), queue.handle};
  if (watch_ == nullptr || ++queue.launches % kLaunchesPerMark != 0) return stream;
  std::optional<Event>& oldest =
      queue.marks[queue.launches / kLaunchesPerMark % queue.marks.size()];
  if (oldest) wait_for(*oldest);
  oldest = Event(stream);
  return stream;
}

void Context::take_deferred() {
  if (deferred_ != nullptr) recorder_->add(std::exchange(deferred_, nullptr)->to_launch());
}

Stream Context::flushed_stream() {
  take_deferred();
  recorder_->flush();
  return pace(compute_);
}

Stream Context::stream() {
  const std::lock_guard lock(queue_mutex_);
  return flushed_stream();
}

Stream Context::communication_stream() {
  const std::lock_guard lock(queue_mutex_);
  return pace(communication_);
}

void Context::defer(FunctionRef<bool(Deferred&)> join,
                    FunctionRef<std::unique_ptr<Deferred>()> start) {
  const std::lock_guard lock(queue_mutex_);
  if (is_recording()) join_recording();
  if (deferred_ != nullptr && join(*deferred_)) return;
  take_deferred();
  if (!is_recording()) recorder_->flush();
  deferred_ = start();
}

bool Context::join_deferred(FunctionRef<bool(Deferred&)> join) {
  const std::lock_guard lock(queue_mutex_);
  return deferred_ != nullptr && join(*deferred_);
}

void Context::join_recording() {
  if (std::ranges::count(*recorded_contexts, this) > 0) return;
  recorded_contexts->push_back(this);
  recorder_->open();
}

void Context::submit(Launch launch) {
  const std::lock_guard lock(queue_mutex_);
  if (!is_recording()) {
    const OnDevice on(index());
    return launch.run({flushed_stream().handle});
  }
  join_recording();
  take_deferred();
  recorder_->add(std::move(launch));
}

void Context::end_recording() {
  const std::lock_guard lock(queue_mutex_);
  recorder_->close([&] { take_deferred(); });
}

bool is_recording() { return recorded_contexts != nullptr; }

void record_and_run(FunctionRef<void()> work) {
  if (is_recording()) return work();
  std::exception_ptr first;
  const auto attempt = [&](FunctionRef<void()> part) {
    try {
      part();
    } catch (...) {
      if (!first) first = std::current_exception();
    }
  };
  std::vector<Context*> contexts;
  attempt([&] {
    const Scoped recording(recorded_contexts, &contexts);
    work();
  });
  // Launches that were lost matter more than what stopped the work.
  const std::exception_ptr stop = std::exchange(first, nullptr);
  for (Context* context : contexts) attempt([&] { context->end_recording(); });
  if (!first) first = stop;
  for (Context* context : contexts) {
    if (context->faults_.has_recorded()) attempt([&] { context->finish(); });
  }
  if (first) std::rethrow_exception(first);
}

// A collective whose peer has died never ends, so a blocking wait would not either.
void Context::wait_for(const Event& event) {
  using Clock = std::chrono::steady_clock;
  const OnDevice on(index());
  const auto watch = watch_.load();
  if (watch == nullptr) return check(cudaEventSynchronize(event.handle()), "the GPU's work");
  const Clock::time_point start = Clock::now();
  cudaError_t status = cudaSuccess;
  while ((status = cudaEventQuery(event.handle())) == cudaErrorNotReady) {
    const std::chrono::duration<double> waited = Clock::now() - start;
    watch(waited.count() > gpu_collective_timeout() &&
          cudaStreamQuery(communication_.handle) == cudaErrorNotReady);
    cudaGetLastError();  // "Not ready" is no error for the next launch to find.
    if (waited > std::chrono::milliseconds(5)) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
  check(status, "the GPU's work");
  watch(false);
}

void Context::drain() {
  wait_for(Event(stream()));
  wait_for(Event(communication_stream()));
}

void Context::finish() {
  wait_for(Event(stream()));
  faults_.throw_first();
}

// The host waits only if it is a whole ring of slabs ahead of the GPU.
Context::Slab& Context::slab_with_room(int64_t bytes) {
  if (slabs_[current_slab_].used + bytes > kSlabBytes) {
    const size_t next = (current_slab_ + 1) % slabs_.size();
    if (const std::optional<Event>& last_use = slabs_[next].last_use) wait_for(*last_use);
    slabs_[next].used = 0;
    current_slab_ = next;
  }
  Slab& slab = slabs_[current_slab_];
  if (slab.memory == nullptr) check(cudaMallocHost(&slab.memory, kSlabBytes), "cudaMallocHost");
  return slab;
}

void Context::upload(std::byte* to, const std::byte* from, int64_t bytes) {
  upload_on(stream(), to, from, bytes);
}

void Context::upload_on(Stream compute, std::byte* to, const std::byte* from, int64_t bytes) {
  const OnDevice on(index());
  const std::lock_guard lock(upload_mutex_);
  for (int64_t done = 0; done < bytes; done += kSlabBytes) {
    const int64_t count = std::min(kSlabBytes, bytes - done);
    Slab& slab = slab_with_room(count);
    std::byte* pinned = static_cast<std::byte*>(slab.memory) + slab.used;
    slab.used += round_up(count, LocalDevice::kAlignment);
    std::memcpy(pinned, from + done, count);
    check(cudaMemcpyAsync(to + done, pinned, count, cudaMemcpyHostToDevice, compute.handle),
          "cudaMemcpyAsync");
    slab.last_use = Event(compute);
  }
}

void Context::download(std::byte* to, const std::byte* from, int64_t bytes) {
  finish();  // First, because a copy to pageable memory blocks, with no deadline.
  const OnDevice on(index());
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, compute_.handle),
        "cudaMemcpyAsync");
  check(cudaStreamSynchronize(compute_.handle), "cudaStreamSynchronize");
}

void Context::start_library(FunctionRef<void()> start) {
  try {
    start();
  } catch (const Error&) {  // Not only OutOfMemory: a library may just say that it did not start.
    device_.release_cache();
    start();
  }
}

Blas& Context::blas() {
  if (blas_ != nullptr) return *blas_;
  const OnDevice on(index());
  start_library([&] {
    const std::lock_guard lock(blas_mutex_);
    if (blas_ == nullptr) blas_ = new Blas(*this);
  });
  return *blas_;
}

}  // namespace shardgrad::detail::cuda
