// Adding to a queue. run.cpp runs it.
#include "backends/queue/queue.h"

#include "backends/base/fail.h"

namespace shardgrad::detail {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr int64_t kMostHeldBytes = int64_t{4} << 20;

}  // namespace

// The lock. A forked child takes it over from a thread that it lacks, and may find the queue half
// changed. It then never runs that queue. To wait for whole plans instead could starve a fork.
class Queue::Hold {
 public:
  explicit Hold(Queue& queue) : queue_(queue) {
    queue.is_changing_.store(true, kRelaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  ~Hold() { queue_.is_changing_.store(was_torn_, std::memory_order_release); }

  [[nodiscard]] bool was_torn() const { return was_torn_; }

 private:
  Queue& queue_;
  SpinLock::Hold hold_{queue_.lock_};
  bool was_torn_ = queue_.is_changing_.load(kRelaxed);
};

void Queue::set_client(QueueClient* client) noexcept {
  const Hold hold(*this);
  client_ = client;
  if (client == nullptr) reports_ = {};
}

void Queue::add_listener(FailureListener listener, bool is_write) {
  const Hold hold(*this);
  reports_.add(listener, is_write, tags_.size(), client_->tag());
}

bool Queue::has_reported(const void* subject, const std::exception& error) {
  const Hold hold(*this);
  return reports_.was_sent(subject, error);
}

Allocation* Queue::find(LocalDevice& device, const std::byte* address) {
  Found& found = found_[reinterpret_cast<uintptr_t>(address) * 0x9E3779B97F4A7C15 >> 56U];
  const uint64_t now = blocks_given_back.load(kRelaxed);
  if (found.allocation == nullptr || found.address != address || found.device != &device ||
      found.blocks_given_back != now) {
    found = {&device, address, now, device.find(address)};
  }
  return found.allocation;
}

std::byte* Queue::allocate(LocalDevice& device, int64_t bytes) {
  const Hold hold(*this);
  if (buffers_.size() >= 2 * kMostBuffers) return nullptr;
  if (buffers_.size() == buffers_.capacity()) buffers_.reserve(2 * buffers_.size() + 64);
  std::byte* const address = spares_.take();
  if (address == nullptr) return nullptr;
  Placeholder& placeholder = placeholder_at(address);
  placeholder.device = &device;
  placeholder.bytes = bytes;
  placeholder.maker = maker();
  placeholder.users.store(bit_, kRelaxed);
  placeholder.writer.store(bit_, kRelaxed);  // Only this queue can give it memory.
  placeholder.place.store(buffers_.size(), kRelaxed);
  if (buffers_.empty()) busy |= bit_;
  buffers_.push_back({&placeholder, address});
  return address;
}

uint32_t Queue::place_of(Allocation& allocation) {
  uint32_t place = allocation.place.load(kRelaxed);
  if (place < buffers_.size() && buffers_[place].allocation == &allocation) return place;
  // Another thread's queue has read it since.
  place = std::ranges::find(buffers_, &allocation, &QueuedBuffer::allocation) - buffers_.begin();
  allocation.place.store(place, kRelaxed);
  return place;
}

uint32_t Queue::join(Allocation& allocation, std::byte* origin) {
  if ((allocation.users.load(kRelaxed) & bit_) != 0) return place_of(allocation);
  const auto place = static_cast<uint32_t>(buffers_.size());
  buffers_.push_back({&allocation, origin});
  if (place == 0) busy |= bit_;
  allocation.users |= bit_;
  allocation.place.store(place, kRelaxed);
  return place;
}

void Queue::leave(QueuedBuffer& buffer) noexcept {
  if (buffer.allocation == nullptr) return;
  Allocation& allocation = *std::exchange(buffer.allocation, nullptr);
  if (allocation.writer.load(kRelaxed) == bit_)
    allocation.writer.store(0, std::memory_order_release);
  const uint64_t only_this = Allocation::kFreed | bit_;
  if (allocation.users == only_this || allocation.users.fetch_and(~bit_) == only_this) {
    destroy(allocation, buffer.origin, &spares_);
  }
}

// Flattened, since every queued kernel comes here.
[[gnu::flatten]] void Queue::add(const FlatCall& call, std::span<Allocation* const> allocations) {
  const Hold hold(*this);
  if (error_) run_or_throw();
  const auto address_of = [&](size_t i) -> std::byte* {
    if (allocations[i] == nullptr) return nullptr;
    const auto [array, access] = call.arrays[i];
    const uint32_t place = join(*allocations[i], array->data);
    QueuedBuffer& buffer = buffers_[place];
    (writes(access) ? buffer.is_written : buffer.is_read) = true;
    if (writes(access)) allocations[i]->writer.store(bit_, kRelaxed);
    return address_in(place, array->data - buffer.origin);
  };
  const size_t numbers = numbers_.size();
  try {
    for (const Scalar& number : call.numbers) numbers_.push_back(number);
    const uint64_t tag = client_->tag();
    const bool continues_op = !tags_.empty() && tags_.back() == tag;
    tags_.push_back(tag);
    makers_.push_back(joint_maker.value_or(tag));
    if (call.kept) kept_.push_back(call.kept);
    structure_.add(call, current_op, continues_op, address_of);
  } catch (const std::bad_alloc&) {
    numbers_.resize(numbers, 0);
    tags_.resize(structure_.command_count());
    makers_.resize(structure_.command_count());
    throw;
  }
  if (tags_.size() >= kLongestQueue || buffers_.size() >= kMostBuffers) run_or_throw();
}

void Queue::make_ready(Allocation& allocation, Access access) {
  const Hold hold(*this);
  if (error_) run_or_throw();
  if ((allocation.users & bit_) == 0) return;  // Another thread has just run the queue.
  const QueuedBuffer& buffer = buffers_[place_of(allocation)];
  if (buffer.is_written || (buffer.is_read && (writes(access) || allocation.memory == nullptr))) {
    return run_or_throw();
  }
  if (allocation.memory != nullptr) return;
  const Scoped nested(kernel_timing, Timing::nested);
  allocation.memory = memory_without_running(*allocation.device, allocation.bytes);
  if (allocation.memory == nullptr) run_or_throw();  // Which gives it some.
}

// Null if the queue should run first.
std::byte* Queue::memory_without_running(LocalDevice& device, int64_t bytes) {
  if (tags_.empty()) return real_memory(device, bytes);
  if (held_bytes_.load(kRelaxed) >= kMostHeldBytes) return nullptr;
  try {
    return device.allocate(bytes);
  } catch (const OutOfMemory&) {
    return nullptr;
  }
}

// The caller may have another way if the device is full, so it must not be handed the queue's
// error.
std::byte* Queue::allocate_now(LocalDevice& device, int64_t bytes) {
  if (const Hold hold(*this); !tags_.empty()) {
    const Scoped nested(kernel_timing, Timing::nested);
    if (std::byte* const memory = memory_without_running(device, bytes)) return memory;
    run_and_keep_error(true);
  }
  return device.allocate(bytes);
}

std::byte* Queue::real_memory(LocalDevice& device, int64_t bytes) {
  try {
    return device.allocate(bytes);
  } catch (const OutOfMemory&) {
    if (!client_->make_room(device)) throw;
  }
  return device.allocate(bytes);
}

void Queue::flush() {
  const Hold hold(*this);
  run_or_throw();
}

void Queue::flush_and_keep_error(bool is_own_thread) noexcept {
  const Hold hold(*this);
  if (!hold.was_torn()) run_and_keep_error(is_own_thread);
}

void Queue::run_and_keep_error(bool is_own_thread) noexcept {
  try {
    run(is_own_thread);
  } catch (...) {
    if (!error_) error_ = std::current_exception();
  }
}

[[gnu::noinline]] void Queue::run_or_throw() {
  run_and_keep_error(true);
  if (!error_) return;
  has_failed_ = false;
  try {
    std::rethrow_exception(std::exchange(error_, nullptr));
  } catch (const std::exception& error) {
    reports_.send(error);
    throw;
  }
}

void Queue::note_all_undone() noexcept {
  for (size_t place = 0; place < tags_.size(); ++place) reports_.note_undone(place, tags_[place]);
}

void Queue::clear() noexcept {
  reports_.end_run();
  kept_.clear();
  for (QueuedBuffer& buffer : buffers_) leave(buffer);
  buffers_.clear();
  busy &= ~bit_;
  structure_.clear();
  numbers_.clear();
  tags_.clear();
  makers_.clear();
  held_bytes_.store(0, kRelaxed);
}

}  // namespace shardgrad::detail
