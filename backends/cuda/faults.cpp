#include "backends/cuda/faults.h"

#include <algorithm>

#include "backends/base/fail.h"
#include "backends/base/scoped.h"
#include "backends/cuda/context.h"

namespace shardgrad::detail::cuda {
namespace {

constexpr size_t kSlots = 64;  // Of a log. Any further ops share the last.

}  // namespace

void Faults::open(LocalDevice& gpu, cudaStream_t stream) {
  gpu_ = &gpu;
  stream_ = stream;
  eager_ = allocate(1 + kSlots);
  logs_.push_back({eager_ + 1});
}

Fault* Faults::allocate(size_t count) const {
  const OnDevice on(gpu_->index());
  void* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(Fault)), "cudaMalloc");
  check(cudaMemsetAsync(memory, 0, count * sizeof(Fault), stream_), "cudaMemsetAsync");
  return static_cast<Fault*>(memory);
}

Faults::Log* Faults::log_of(std::thread::id owner) {
  const auto found = std::ranges::find(logs_, owner, &Log::owner);
  return found != logs_.end() ? &*found : nullptr;
}

Fault* Faults::slot() {
  const std::thread::id thread = std::this_thread::get_id();
  const std::lock_guard lock(mutex_);
  if (!is_recording()) {
    if (std::ranges::count(eager_users_, thread) == 0) eager_users_.push_back(thread);
    return eager_;
  }
  Log* log = log_of(thread);
  if (log == nullptr) log = log_of({});
  if (log == nullptr) log = &logs_.emplace_back(Log{allocate(kSlots)});
  log->owner = thread;
  const size_t place = std::ranges::find(log->ops, current_op) - log->ops.begin();
  if (place == kSlots) return log->slots + kSlots - 1;
  if (place == log->ops.size()) log->ops.emplace_back(place + 1 < kSlots ? current_op : "");
  return log->slots + place;
}

bool Faults::may_have_any() {
  const std::lock_guard lock(mutex_);
  return !eager_users_.empty() || log_of(std::this_thread::get_id()) != nullptr;
}

bool Faults::has_recorded() {
  const std::lock_guard lock(mutex_);
  return log_of(std::this_thread::get_id()) != nullptr;
}

std::optional<Faults::Found> Faults::take(Fault* slots, std::span<const std::string> ops) const {
  const OnDevice on(gpu_->index());
  std::array<Fault, kSlots> faults{};
  const size_t bytes = ops.size() * sizeof(Fault);
  check(cudaMemcpyAsync(faults.data(), slots, bytes, cudaMemcpyDeviceToHost, stream_),
        "cudaMemcpyAsync");
  check(cudaStreamSynchronize(stream_), "cudaStreamSynchronize");
  const auto* const first =
      std::ranges::find_if(faults, [](const Fault& each) { return each.kind != Fault::none; });
  if (first == faults.end()) return std::nullopt;
  check(cudaMemsetAsync(slots, 0, bytes, stream_), "cudaMemsetAsync");
  return Found{*first, ops[first - faults.begin()]};
}

void Faults::throw_first() {
  const std::thread::id thread = std::this_thread::get_id();
  std::unique_lock lock(mutex_);
  const bool has_eager = !eager_users_.empty();
  std::erase(eager_users_, thread);
  Log* const log = log_of(thread);
  lock.unlock();

  std::optional<Found> found = has_eager ? take(eager_, std::array{std::string()}) : std::nullopt;
  if (log != nullptr) {
    std::optional<Found> recorded = take(log->slots, log->ops);
    if (!found) found = std::move(recorded);
    lock.lock();
    *log = {log->slots};
    lock.unlock();
  }
  if (!found) return;
  const auto& [fault, op] = *found;
  const Scoped<std::string_view> name(current_op, op.empty() ? current_op : op);
  const std::string when =
      op.empty() ? detail::format(", in an earlier op on {}", gpu_->handle()) : "";
  if (fault.kind == Fault::division_by_zero) fail<ValueError>("integer division by zero{}", when);
  fail<IndexError>("index {} is out of range for a dimension of size {}{}", fault.index, fault.size,
                   when);
}

}  // namespace shardgrad::detail::cuda
