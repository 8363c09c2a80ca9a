// Running a queue: find its plan, and give each step its memory and its numbers.
#include "backends/api/backend.h"
#include "backends/base/fail.h"
#include "backends/queue/queue.h"

namespace shardgrad::detail {

// One run of a plan. However it ends, each buffer that survives has its values or is marked as
// lost, and the others are freed.
class Queue::Run {
 public:
  Run(Queue& queue, CachedPlan& cached, bool is_watched)
      : queue_(queue), taken_(cached), cached_(&cached), is_watched_(is_watched) {}
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run() {
    if (done_ < plan().steps.size()) give_up();
    for (uint32_t buffer = 0; buffer < memory_.size(); ++buffer) {
      const Buffer& kind = plan().buffers[buffer];
      if (kind.is_new && kind.survives) {
        queue_.buffers_[buffer].allocation->memory.store(memory_[buffer],
                                                         std::memory_order_release);
      } else if (kind.is_new && memory_[buffer] != nullptr) {
        free(buffer);
      }
    }
    memory_.clear();
    taken_.is_taken.store(false, std::memory_order_release);
  }

  void run() {
    memory_.assign(plan().buffers.size(), nullptr);
    for (uint32_t buffer = 0; buffer < queue_.buffers_.size(); ++buffer) {
      if (!plan().buffers[buffer].is_new)
        memory_[buffer] = real_address(queue_.buffers_[buffer].origin);
    }
    for (const uint32_t buffer : cached_->idle) {
      if (!plan().buffers[buffer].is_new && !plan().buffers[buffer].survives) free(buffer);
    }
    const std::string_view caller = current_op;
    run_plan();
    if (done_ < plan().steps.size()) run_rest();
    current_op = caller;
    for (const uint32_t buffer : cached_->idle) {
      if (plan().buffers[buffer].is_new && plan().buffers[buffer].survives) allocate(buffer);
    }
  }

 private:
  [[nodiscard]] const KernelPlan& plan() const { return cached_->plan; }

  // It stops before the first step that finds its device full.
  void run_plan() {
    run_as_plan([&] {
      while (done_ < plan().steps.size()) {
        const size_t count = is_watched_ ? 1 : plan().steps[done_].team;
        if (!try_to_allocate(count)) return;
        run_team(count);
      }
    });
  }

  void run_rest() {
    rest_ = std::make_unique<CachedPlan>(queue_.structure_, std::span(plan().steps).subspan(done_));
    cached_ = rest_.get();
    done_fused_ = std::exchange(done_, 0);
    run_as_plan([&] {
      while (done_ < plan().steps.size()) {
        current_op = cached_->launches[done_].op;
        for (const uint32_t buffer : plan().steps[done_].allocated) allocate(buffer);
        run_team(1);
      }
    });
  }

  void run_as_plan(FunctionRef<void()> steps) {
    if (cached_->accelerator == nullptr) return steps();
    try {
      cached_->accelerator->run_plan(steps);
    } catch (const OutOfMemory&) {
      throw;  // The steps before this one have been launched.
    } catch (const DeviceError&) {
      done_ = 0;  // It may have held back any step's launches.
      throw;
    } catch (const Error&) {  // A kernel has met bad input, and spoilt the results after it.
      queue_.note_all_undone();
      throw;
    }
  }

  // For the next `count` steps: all that they need, or nothing.
  bool try_to_allocate(size_t count) {
    const std::span steps = std::span(plan().steps).subspan(done_, count);
    try {
      for (const PlanStep& step : steps) {
        for (const uint32_t buffer : step.allocated) allocate(buffer);
      }
      return true;
    } catch (const OutOfMemory&) {
      for (const PlanStep& step : steps) {
        for (const uint32_t buffer : step.allocated) {
          if (memory_[buffer] != nullptr) free(buffer);
        }
      }
      return false;
    }
  }

  void allocate(uint32_t buffer) {
    const Buffer& kind = plan().buffers[buffer];
    if (memory_[buffer] == nullptr) memory_[buffer] = queue_.real_memory(*kind.device, kind.bytes);
  }

  void free(uint32_t buffer) noexcept {
    const Buffer& kind = plan().buffers[buffer];
    if (!kind.is_new) return queue_.leave(queue_.buffers_[buffer]);
    kind.device->free(std::exchange(memory_[buffer], nullptr), kind.bytes);
  }

  void fill_numbers(size_t step) const {
    const std::vector<uint32_t>& places = plan().steps[step].command.numbers;
    std::vector<Scalar>& numbers = cached_->launches[step].kernel.numbers;
    for (size_t i = 0; i < places.size(); ++i) numbers[i] = queue_.numbers_[places[i]];
  }

  void bind(size_t index) {
    const PlanStep& step = plan().steps[index];
    CachedPlan::Launch& arguments = cached_->launches[index];
    current_op = cached_->launches[index].op;
    for (const auto [from, to] : step.handovers) memory_[to] = memory_[from];
    for (const auto [data, address] : arguments.bindings) {
      *data = memory_[buffer_of(address)] + offset_of(address);
    }
    for (const auto [from, to] : step.handovers) memory_[from] = nullptr;
    fill_numbers(index);
  }

  void launch_step(size_t index) const {
    const CachedPlan::Launch& arguments = cached_->launches[index];
    Backend& backend = arguments.device->kernels();
    if (plan().steps[index].command.kind == CallKind::fused)
      return backend.run_fused(arguments.kernel);
    launch(backend, cached_->call(index));
  }

  void run_team(size_t count) {
    for (size_t i = 0; i < count; ++i) bind(done_ + i);
    if (is_watched_) {
      queue_.client_->watch(*cached_, done_, queue_.tags_, [&] { launch_step(done_); });
    } else if (count == 1) {
      launch_step(done_);
    } else {
      cached_->launches[done_].device->kernels().launch_each(
          static_cast<int64_t>(count), plan().steps[done_].work, [&](int64_t i) {
            const Scoped op(current_op, cached_->launches[done_ + i].op);
            launch_step(done_ + i);
          });
    }
    for (const size_t end = done_ + count; done_ < end; ++done_) {
      for (const uint32_t buffer : plan().steps[done_].freed) free(buffer);
    }
  }

  // As in eager code, a tensor that was there before keeps the values that it had.
  void give_up() noexcept {
    for (const PlanStep& step : std::span(taken_.plan.steps).first(rest_ ? done_fused_ : done_)) {
      for (const uint32_t at : step.command.covers) queue_.reports_.note_done(at, queue_.tags_[at]);
    }
    for (size_t index = done_; index < plan().steps.size(); ++index) {
      const Command& command = plan().steps[index].command;
      if (command.kind == CallKind::wait) end_collective(index);
      for (const uint32_t at : command.covers) queue_.reports_.note_undone(at, queue_.tags_[at]);
      for (size_t i = 0; i < command.arrays.size(); ++i) {
        if (!writes(command.access[i])) continue;
        const uint32_t buffer = buffer_of(command.arrays[i].data);
        if (plan().buffers[buffer].survives && is_made_by(command, buffer))
          placeholder_at(queue_.buffers_[buffer].origin).is_lost = true;
      }
    }
  }

  // Whether a buffer that the command writes to has no values without it.
  [[nodiscard]] bool is_made_by(const Command& command, uint32_t buffer) const {
    const std::byte* const address = queue_.buffers_[buffer].origin;
    if (!is_placeholder(address)) return false;
    const uint64_t maker = placeholder_at(address).maker;
    const auto is_maker = [&](uint32_t at) { return queue_.makers_[at] == maker; };
    return plan().buffers[buffer].is_new || std::ranges::any_of(command.covers, is_maker);
  }

  // It may have started, and must not go on using memory that is freed.
  void end_collective(size_t step) noexcept {
    try {
      fill_numbers(step);
      launch_collective(cached_->call(step));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): another is on its way up.
    }
  }

  Queue& queue_;
  CachedPlan& taken_;
  std::unique_ptr<CachedPlan> rest_;
  CachedPlan* cached_;  // The one of those two that is running.
  std::vector<std::byte*>& memory_ = queue_.memory_;
  bool is_watched_;
  size_t done_ = 0;
  size_t done_fused_ = 0;  // The steps of `taken_` that ran before `rest_`.
};

void Queue::run(bool is_own_thread) {
  if (buffers_.empty() && tags_.empty()) return;
  const Scoped nested(kernel_timing, Timing::nested);
  std::shared_ptr<CachedPlan> plan;  // It holds the names of the ops.
  const Scoped op(current_op, current_op);
  try {
    if (tags_.empty()) {
      for (const QueuedBuffer& buffer : buffers_) {
        Allocation& each = *buffer.allocation;
        if (each.memory != nullptr || (each.users & Allocation::kFreed) != 0) continue;
        each.memory = real_memory(*each.device, each.bytes);
      }
      return clear();
    }
    for (const QueuedBuffer& buffer : buffers_) {
      const Allocation& each = *buffer.allocation;
      const bool is_new = each.memory.load(std::memory_order_relaxed) == nullptr;
      structure_.add(
          {each.device, is_new, (each.users & Allocation::kFreed) == 0, is_new ? each.bytes : 0});
    }
    plan = client_->plans.take(structure_);
    client_->plans_run.add(*plan);
    Run(*this, *plan, is_own_thread && client_->is_watching()).run();
    client_->on_plan(plan, tags_);
  } catch (...) {
    has_failed_ = true;
    if (plan == nullptr) note_all_undone();
    for (const QueuedBuffer& buffer : buffers_) {
      Allocation* const each = buffer.allocation;
      if (each != nullptr && each->memory == nullptr) each->is_lost = true;
    }
    clear();
    throw;
  }
  clear();
}

}  // namespace shardgrad::detail
