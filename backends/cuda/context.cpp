#include "backends/cuda/context.h"

#include <cuda.h>
#include <shardgrad/backends/gpu.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "backends/base/fail.h"
#include "backends/cuda/blas.h"

namespace shardgrad::detail::cuda {
namespace {

constexpr int64_t kSlabBytes = int64_t{16} << 20;
// A queue has ten marks, so the host may get 640 to 704 launches ahead. That leaves room for calls
// that queue more than one thing, as cuBLAS may.
constexpr int64_t kLaunchesPerMark = 64;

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

Context::Context(LocalDevice& device) : device_(device) {
  const OnDevice on(index());
  for (cudaStream_t* stream : {&compute_.handle, &communication_.handle}) {
    check(cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  }
  void* memory = nullptr;
  check(cudaMalloc(&memory, sizeof(Fault)), "cudaMalloc");
  fault_ = static_cast<Fault*>(memory);
  check(cudaMemsetAsync(fault_, 0, sizeof(Fault), compute_.handle), "cudaMemsetAsync");
}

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

void Context::launch_deferred() {
  if (deferred_ == nullptr) return;
  const OnDevice on(index());
  const Stream compute = pace(compute_);
  std::exchange(deferred_, nullptr)->launch_on(compute.handle);
  check(cudaGetLastError(), "a kernel launch");
}

Stream Context::stream() {
  const std::lock_guard lock(queue_mutex_);
  launch_deferred();
  return pace(compute_);
}

Stream Context::communication_stream() {
  const std::lock_guard lock(queue_mutex_);
  return pace(communication_);
}

void Context::defer(FunctionRef<bool(Deferred&)> join,
                    FunctionRef<std::unique_ptr<Deferred>()> start) {
  const std::lock_guard lock(queue_mutex_);
  if (deferred_ != nullptr && join(*deferred_)) return;
  launch_deferred();
  deferred_ = start();
}

Fault* Context::fault() {
  may_have_fault_ = true;
  return fault_;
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
  if (!may_have_fault_.exchange(false)) return;
  const OnDevice on(index());
  Fault fault{};
  check(cudaMemcpyAsync(&fault, fault_, sizeof(Fault), cudaMemcpyDeviceToHost, compute_.handle),
        "cudaMemcpyAsync");
  check(cudaStreamSynchronize(compute_.handle), "cudaStreamSynchronize");
  if (fault.kind == Fault::none) return;
  check(cudaMemsetAsync(fault_, 0, sizeof(Fault), compute_.handle), "cudaMemsetAsync");
  if (fault.kind == Fault::division_by_zero) {
    fail<ValueError>("integer division by zero, in an earlier op on {}", device_.handle());
  }
  fail<IndexError>("index {} is out of range for a dimension of size {}, in an earlier op on {}",
                   fault.index, fault.size, device_.handle());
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
  const OnDevice on(index());
  const Stream compute = stream();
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

void Context::with_blas(FunctionRef<void(Blas&)> use) {
  const OnDevice on(index());
  const Stream compute = stream();
  if (blas_ == nullptr) {
    start_library([&] {
      const std::lock_guard lock(blas_mutex_);
      if (blas_ == nullptr) blas_ = new Blas(compute.handle);
    });
  }
  const std::lock_guard lock(blas_mutex_);
  use(*blas_);
}

}  // namespace shardgrad::detail::cuda
