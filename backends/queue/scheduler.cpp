#include "backends/queue/scheduler.h"

#include <bit>
#include <map>

#include "backends/base/fail.h"
#include "backends/queue/front.h"
#include "backends/queue/queue.h"

namespace shardgrad::detail {
namespace {

// One for each bit of `Allocation::users` but the last. Each is made when it is first claimed, and
// never destroyed, so any thread may ask it to run.
constinit std::array<std::atomic<Queue*>, 63> queues{};
constinit std::atomic<uint64_t> claimed = 0;
constinit thread_local Queue* own_queue = nullptr;

// Has a queue for this thread while it lives, unless all are in use.
class Claim {
 public:
  explicit Claim(QueueClient& client) : client_(client), outer_(own_queue) {
    if (outer_ != nullptr) {
      outer_->flush();
      client.outer = outer_->client();
    } else if (!claim_queue()) {
      return;
    }
    own_queue->set_client(&client);
  }
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() {
    if (own_queue == nullptr) return;
    own_queue->set_client(client_.outer);
    if (outer_ != nullptr) return;
    claimed &= ~std::exchange(own_queue, nullptr)->bit();
  }

 private:
  static bool claim_queue() {
    uint64_t taken = claimed;
    while (true) {
      const auto index = static_cast<size_t>(std::countr_one(taken));
      if (index == queues.size()) return false;
      const uint64_t bit = uint64_t{1} << index;
      if (queues[index] == nullptr) {
        auto made = std::make_unique<Queue>(bit);
        Queue* none = nullptr;
        if (queues[index].compare_exchange_strong(none, made.get())) std::ignore = made.release();
      }
      if (!claimed.compare_exchange_weak(taken, taken | bit)) continue;
      own_queue = queues[index];
      return true;
    }
  }

  QueueClient& client_;
  Queue* outer_;
};

// Null for memory that is in no pool, such as the program's own.
Allocation* allocation_at(LocalDevice& device, const std::byte* address) {
  if (is_placeholder(address)) return &placeholder_at(address);
  return own_queue != nullptr ? own_queue->find(device, address) : device.find(address);
}

// Runs each other thread's queue that has a command which this access must follow. That thread may
// be waiting for this one, so it cannot be left to do so.
void follow_other_queues(const Allocation& allocation, Access access, uint64_t own_bit) {
  uint64_t others =
      (writes(access) ? allocation.users : allocation.writer) & ~(own_bit | Allocation::kFreed);
  for (; others != 0; others &= others - 1) {
    queues[std::countr_zero(others)].load()->flush_and_keep_error(false);
  }
}

// Writing all of it makes it good again.
void revive(Allocation& lost, const Strided& array, Access access) {
  if (access != Access::write || array.without_repeats().bytes() != lost.bytes) {
    fail<ValueError>(
        "a tensor has no values, since the compiled call that was to compute them failed first");
  }
  if (lost.memory == nullptr) lost.memory = lost.device->allocate(lost.bytes);
  lost.is_lost = false;
}

void throw_kept_error() {
  if (own_queue != nullptr && kernel_timing != Timing::nested) own_queue->throw_kept_error();
}

std::byte* ready_address(const Strided& array, Access access) {
  const bool is_real = !is_placeholder(array.data);
  if (is_real && Queue::busy == 0) return array.data;
  if (array.numel() == 0) return is_real ? array.data : nullptr;
  Allocation* const allocation = allocation_at(*array.device, array.data);
  if (allocation == nullptr) return array.data;
  if (allocation->users != 0) {
    const uint64_t own_bit = own_queue != nullptr ? own_queue->bit() : 0;
    follow_other_queues(*allocation, access, own_bit);
    if ((allocation->users & own_bit) != 0) own_queue->make_ready(*allocation, access);
  }
  if (is_real) return array.data;
  if (allocation->is_lost || allocation->memory == nullptr) revive(*allocation, array, access);
  return allocation->memory + offset_of(array.data);
}

// A kernel cannot wait if the program could see that it had: if it touches the program's own
// memory, or memory that the program has a pointer to.
bool may_wait(const Allocation* allocation, Access access) {
  if (allocation == nullptr || allocation->bytes > kLargestBuffer) return false;
  const Access lent = allocation->lent.load(std::memory_order_relaxed);
  return lent == Access::none || (lent == Access::read && access == Access::read);
}

bool try_to_queue(Queue& queue, const FlatCall& call) {
  if (!queue.is_open()) return false;
  SmallVector<Allocation*, 10> allocations(call.arrays.size());
  Allocation** next = allocations.data();
  for (const ArrayUse& use : call.arrays) {
    Allocation*& allocation = *next++;
    if (!use.touches_memory()) continue;
    allocation = allocation_at(*use.array->device, use.array->data);
    if (!may_wait(allocation, use.access)) return false;
    if (allocation->users == queue.bit()) continue;  // It has passed the tests below before.
    follow_other_queues(*allocation, use.access, queue.bit());
    const bool is_own = (allocation->users & queue.bit()) != 0;
    if (allocation->is_lost || (!is_own && allocation->memory == nullptr)) return false;
  }
  queue.add(call, allocations);
  return true;
}

bool overwrites(const ArrayUse& use) {
  if (!writes(use.access) || !use.touches_memory()) return false;
  const Allocation* const allocation = allocation_at(*use.array->device, use.array->data);
  return allocation != nullptr && allocation->memory != nullptr;
}

// The arrays are ready.
void launch_now(const FlatCall& call) {
  throw_kept_error();
  LocalDevice& device = call.device();
  Backend& kernels = device.kernels();
  const auto launch_it = [&] { launch(kernels, call); };
  const bool is_compiled = kernel_timing == Timing::deferred;
  const Scoped nested(kernel_timing, Timing::nested);
  if (!is_compiled) return launch_it();
  // Outside a plan, a GPU would tell of bad input only after the call.
  own_queue->client()->run_unplanned(
      &call, device, [&] { call.may_fail ? kernels.run_plan(launch_it) : launch_it(); });
}

class Scheduler final : public Deferral {
 public:
  Backend& make_front(Backend& kernels) override {
    const ProcessLock::Hold hold(lock_);
    std::unique_ptr<Backend>& front = fronts_[&kernels];
    if (!front) front = front_for(kernels);
    return *front;
  }

  std::byte* allocate(LocalDevice& device, int64_t bytes) override {
    if (own_queue == nullptr || kernel_timing == Timing::nested) return device.allocate(bytes);
    if (kernel_timing == Timing::deferred && bytes <= kLargestBuffer && own_queue->is_open()) {
      if (std::byte* const placeholder = own_queue->allocate(device, bytes)) return placeholder;
    }
    return own_queue->allocate_now(device, bytes);
  }

  void free(LocalDevice& device, std::byte* memory, int64_t bytes) noexcept override {
    const bool is_real = !is_placeholder(memory);
    if (is_real && Queue::busy == 0) return device.free(memory, bytes);
    Allocation& allocation = *allocation_at(device, memory);
    if (is_real) {
      if (allocation.users == 0) return device.free(memory, bytes);
      allocation.bytes = bytes;  // A pool's block serves many sizes.
    }
    const bool has_memory = allocation.memory.load(std::memory_order_relaxed) != nullptr;
    const uint64_t users = allocation.users.fetch_or(Allocation::kFreed);
    if (users == 0) return destroy(allocation, memory, nullptr);
    if (has_memory && own_queue != nullptr && (users & own_queue->bit()) != 0)
      own_queue->note_held(bytes);
  }

  Allocation& allocation_of(const std::byte* placeholder) override {
    return placeholder_at(placeholder);
  }
  std::byte* address_for_host(const Strided& array, Access access) override {
    if (kernel_timing == Timing::nested) return array.data;
    std::byte* const address = ready_address(array, access);
    throw_kept_error();
    return address;
  }
  std::byte* real_address(std::byte* placeholder) override {
    std::byte* const memory = placeholder_at(placeholder).memory;
    return memory != nullptr ? memory + offset_of(placeholder) : placeholder;
  }
  // It must not throw, since a program's destructor may restore a setting or read a statistic.
  void flush() override {
    if (own_queue != nullptr && kernel_timing != Timing::nested) {
      own_queue->flush_and_keep_error(true);
    }
  }

 private:
  ProcessLock lock_;
  std::map<const Backend*, std::unique_ptr<Backend>> fronts_;
};

}  // namespace

void run_queued(QueueClient& client, FunctionRef<void()> function) {
  if (deferral() == nullptr) {
    auto made = std::make_unique<Scheduler>();
    Deferral* none = nullptr;
    if (installed_deferral.compare_exchange_strong(none, made.get())) std::ignore = made.release();
  }
  if (kernel_timing == Timing::nested) return function();
  const Claim claim(client);
  if (own_queue == nullptr) return function();
  const Scoped deferred(kernel_timing, Timing::deferred);
  try {
    function();
  } catch (...) {
    own_queue->flush();
    throw;
  }
  own_queue->flush();
}

void run_queue() {
  if (own_queue != nullptr && kernel_timing != Timing::nested) own_queue->flush();
}

void submit(const FlatCall& call) {
  if (kernel_timing != Timing::deferred) return run_now(call);
  if (try_to_queue(*own_queue, call)) return;
  // Or the write to another shard could be the one that meets an earlier op's error.
  if (std::ranges::any_of(call.arrays, overwrites)) own_queue->flush();
  run_now(call);
}

void run_now(const FlatCall& call) {
  const auto is_real = [](ArrayUse use) {
    return use.array == nullptr || !is_placeholder(use.array->data);
  };
  if (Queue::busy == 0 && std::ranges::all_of(call.arrays, is_real)) return launch_now(call);

  SmallVector<Strided, 5> moved;
  moved.reserve(call.arrays.size());  // So that they stay where they are.
  SmallVector<ArrayUse, 10> uses;
  for (const auto& [array, access] : call.arrays) {
    ArrayUse& use = uses.emplace_back(ArrayUse{array, access});
    if (array == nullptr) continue;
    std::byte* const address = ready_address(*array, access);
    if (address == array->data) continue;
    use.array = &moved.emplace_back(*array);
    moved.back().data = address;
  }
  launch_now({call.kind, uses, call.attributes, call.numbers, call.may_fail});
}

void run_as_one_kernel(LocalDevice& device, FunctionRef<void()> work) {
  if (kernel_timing != Timing::deferred) return work();
  own_queue->flush();
  const Immediately eager;
  own_queue->client()->run_unplanned(nullptr, device, work);
}

OneMaker::OneMaker() : is_outermost_(own_queue != nullptr && !own_queue->joint_maker) {
  // The complement is no op's tag.
  if (is_outermost_) own_queue->joint_maker = ~own_queue->client()->tag();
}

OneMaker::~OneMaker() {
  if (is_outermost_) own_queue->joint_maker.reset();
}

void on_queue_failure(FailureListener listener, bool is_write) {
  if (kernel_timing == Timing::deferred) own_queue->add_listener(listener, is_write);
}

bool queue_has_reported(const void* subject, const std::exception& error) {
  return own_queue != nullptr && own_queue->has_reported(subject, error);
}

}  // namespace shardgrad::detail
