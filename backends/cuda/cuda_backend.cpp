// The GPUs, their memory, and copies between devices.
#include "backends/cuda/cuda_backend.h"

#include <algorithm>
#include <deque>
#include <set>
#include <vector>

#include "backends/api/communicator.h"
#include "backends/api/gpu_properties.h"
#include "backends/api/process_group.h"
#include "backends/api/staged.h"
#include "backends/base/fail.h"
#include "backends/cuda/context.h"
#include "backends/cuda/nccl_communicator.h"

namespace shardgrad {
namespace detail::cuda {
namespace {

class Gpus {
 public:
  static Gpus& get() {
    static auto* const gpus = new Gpus;
    return *gpus;
  }

  [[nodiscard]] int count() const { return static_cast<int>(contexts_.size()); }
  [[nodiscard]] cudaError_t status() const { return status_; }

  // Naming a GPU makes no context on it, since a mesh also names those of other processes.
  [[nodiscard]] LocalDevice& device(int index) { return devices_[index]; }

  Context& context(int index) {
    if (Context* existing = contexts_[index]) return *existing;
    const std::lock_guard lock(mutex_);
    if (contexts_[index] == nullptr) contexts_[index] = new Context(devices_[index]);
    return *contexts_[index];
  }

  void note_trade(int index) { trades_[index] = true; }
  [[nodiscard]] bool trades(int index) const { return trades_[index]; }

  void check_shared_faults() {
    std::exception_ptr first;
    for (int index = 0; index < count(); ++index) {
      Context* context = contexts_[index];
      if (!trades(index) || context == nullptr || !context->may_have_fault()) continue;
      try {
        context->finish();
      } catch (const Error&) {
        if (!first) first = std::current_exception();
      }
    }
    if (first) std::rethrow_exception(first);
  }

  // Lets copies from one GPU to another go directly, where the hardware can. Without that, CUDA
  // passes them through host memory.
  void connect(int source, int target) {
    const std::lock_guard lock(mutex_);
    if (!connected_.emplace(source, target).second) return;
    for (const int index : {source, target}) note_trade(index);
    int possible = 0;
    check(cudaDeviceCanAccessPeer(&possible, target, source), "cudaDeviceCanAccessPeer");
    if (possible == 0) return;
    const OnDevice on(target);
    const cudaError_t status = cudaDeviceEnablePeerAccess(source, 0);
    if (status == cudaErrorPeerAccessAlreadyEnabled || status == cudaErrorTooManyPeers) {
      cudaGetLastError();
    } else {
      check(status, "cudaDeviceEnablePeerAccess");
    }
  }

 private:
  Gpus() {
    int count = 0;
    status_ = cudaGetDeviceCount(&count);
    if (status_ != cudaSuccess) return;
    for (int index = 0; index < count; ++index) devices_.emplace_back(backend_, index);
    contexts_ = std::vector<std::atomic<Context*>>(count);
    trades_ = std::vector<std::atomic<bool>>(count);
  }

  CudaBackend backend_;
  cudaError_t status_;
  std::mutex mutex_;
  std::deque<LocalDevice> devices_;
  std::vector<std::atomic<Context*>> contexts_;
  std::vector<std::atomic<bool>> trades_;  // Whether each has a share in other GPUs' results.
  std::set<std::pair<int, int>> connected_;
};

// Both are contiguous, with one dtype and one shape.
void move_bytes(const Strided& to, const Strided& from) {
  if (from.backend().is_host()) return Context::of(to).upload(to.data, from.data, to.bytes());
  if (to.backend().is_host()) {
    if (Gpus::get().trades(from.device->index())) check_shared_faults();
    return Context::of(from).download(to.data, from.data, to.bytes());
  }
  const Stream source = Context::of(from).stream();
  const Stream target = Context::of(to).stream();
  Gpus::get().connect(source.device, target.device);
  Event(source).precede(target);
  const OnDevice on(target.device);
  check(cudaMemcpyPeerAsync(to.data, target.device, from.data, source.device, to.bytes(),
                            target.handle),
        "cudaMemcpyPeerAsync");
  Event(target).precede(source);  // Only then may the source be overwritten, or its block reused.
}

// Each side does its own rearranging, and what travels is one run of bytes.
void transfer(const Strided& out, const Strided& in) {
  const Shape order = out.memory_order();
  const Strided to = out.permuted(order);
  const Strided from = in.broadcast_to(out.shape).permuted(order).without_repeats();
  const Staged packed = Staged::input(from, from.dtype, Staged::Layout::row_major);
  if (to.is_contiguous() && to.dtype == from.dtype && to.shape == from.shape) {
    return move_bytes(to, *packed);
  }
  const Scratch arrived(*to.device, from.dtype, from.shape);
  move_bytes(*arrived, *packed);
  copy(to, *arrived);
}

GpuProperties properties_of(int index) {
  const OnDevice on(Context::of(index).index());
  size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  int multiprocessors = 0;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index),
        "cudaDeviceGetAttribute");
  // What CUDA and other programs have taken is of no use to ours.
  const MemoryStats ours = memory_stats(gpu(index));
  return {static_cast<int64_t>(free) + ours.live_bytes + ours.cached_bytes, multiprocessors};
}

}  // namespace

Context& Context::of(int index) { return Gpus::get().context(index); }

void check_shared_faults() { Gpus::get().check_shared_faults(); }

// A failure other than a full device lasts, so the next checked call reports it.
std::byte* CudaBackend::allocate(int device, int64_t bytes) noexcept {
  try {
    // The context comes first, while the GPU still has room for it.
    const OnDevice on(Context::of(device).index());
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), "cudaMalloc");
    return static_cast<std::byte*>(memory);
  } catch (const std::exception&) {
    return nullptr;
  }
}

void CudaBackend::free(int device, std::byte* memory) noexcept {
  try {
    Context::of(device).drain();
    const OnDevice on(device);
    check(cudaFree(memory), "cudaFree");
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next wait throws it again.
  }
}

void CudaBackend::synchronize(int device) {
  Context::of(device).drain();
  if (Gpus::get().trades(device)) check_shared_faults();
  Context::of(device).finish();
}

std::unique_ptr<Communicator> CudaBackend::make_communicator(std::span<const Device> members) {
  for (const Device member : members) {
    if (ProcessGroup::is_local(member)) Gpus::get().note_trade(member.index());
  }
  const auto shares = [&](Device member) { return std::ranges::count(members, member) > 1; };
  const auto shared = std::ranges::find_if(members, shares);
  if (std::ranges::all_of(members, ProcessGroup::is_local)) {
    const bool suits_nccl = has_nccl() && members.size() > 1 && shared == members.end();
    return suits_nccl ? make_nccl_communicator(members) : make_shared_memory_communicator();
  }
  if (shared != members.end()) {
    fail<DeviceError>(
        "a mesh axis that spans processes cannot have {} twice: NCCL takes one "
        "position for each GPU",
        *shared);
  }
  return make_nccl_communicator(members);
}

// Launches do not wait, so one thread keeps several GPUs busy.
void CudaBackend::launch_each(int64_t count, int64_t /*work*/, FunctionRef<void(int64_t)> launch) {
  for (int64_t i = 0; i < count; ++i) launch(i);
}

void CudaBackend::copy(const Strided& out, const Strided& in) {
  if (out.numel() == 0) return;
  if (out.device != in.device) return transfer(out, in);
  map(out, {Formula::identity, compute_type(in.dtype), {in}});
}

void CudaBackend::call_user(UserKernel kernel, std::span<const Strided> outputs,
                            std::span<const Strided> inputs) {
  const Stream stream = Context::of(outputs[0]).stream();
  const OnDevice on(stream.device);
  kernel(outputs, inputs, stream.handle);
  check(cudaGetLastError(), "the op's own kernel");
}

// The launches themselves show whether they repeat.
void CudaBackend::run_plan(FunctionRef<void()> work) { record_and_run(work); }

}  // namespace detail::cuda

int gpu_count() { return detail::cuda::Gpus::get().count(); }

Device gpu(int index) {
  detail::cuda::Gpus& gpus = detail::cuda::Gpus::get();
  if (gpus.status() != cudaSuccess) {
    detail::fail<DeviceError>("gpu({}): CUDA finds no GPU: {} ({})", index,
                              cudaGetErrorString(gpus.status()), cudaGetErrorName(gpus.status()));
  }
  if (index < 0 || index >= gpus.count()) {
    detail::fail<DeviceError>("gpu({}): there is no such GPU, since CUDA finds {}", index,
                              gpus.count());
  }
  detail::properties_of_gpu = detail::cuda::properties_of;
  return gpus.device(index).handle();
}

}  // namespace shardgrad
