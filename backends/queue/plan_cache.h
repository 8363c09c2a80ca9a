// Plans that are ready to run, kept by the structure that they were made for.
#pragma once

#include <list>

#include "backends/queue/plan.h"
#include "backends/queue/structure.h"

namespace shardgrad::detail {

/// A longer queue runs in pieces, which bounds its memory and the time that one plan takes.
inline constexpr size_t kLongestQueue = 16384;

/// A plan, with room for the addresses and numbers of one run at a time.
struct CachedPlan {
  /// Where to put an array's address, and what `address_in` made it of.
  struct Binding {
    std::byte** data;
    const std::byte* address;
  };
  /// The arguments of one step's kernel.
  struct Launch {
    Fused kernel;  // A command of another kind uses only the arrays and the numbers.
    std::vector<ArrayUse> uses;
    SmallVector<Binding, 4> bindings;
    LocalDevice* device;
    std::string_view op;  // What its errors name.
  };

  /// With `undone` steps of an earlier plan, it is that of `plan_rest`.
  explicit CachedPlan(const Structure& structure, std::span<const PlanStep> undone = {});

  [[nodiscard]] FlatCall call(size_t step) const {
    const Command& command = plan.steps[step].command;
    return {command.kind, launches[step].uses, command.attributes, launches[step].kernel.numbers};
  }

  uint64_t id;
  std::vector<int64_t> key;
  std::vector<std::string> ops;  // Of each command that was queued.
  KernelPlan plan;
  std::vector<Launch> launches;    // For each step.
  std::vector<uint32_t> idle;      // The buffers that no step mentions.
  int64_t waits = 0;               // The steps that only wait for a collective.
  Backend* accelerator = nullptr;  // The back end of any step that is not the host's.
  std::atomic<bool> is_taken = true;
};

/// The plans that one call has run. It must be able to keep them all: if it pushed out its own,
/// each later call would make every one anew.
class PlansOfCall {
 public:
  void add(const CachedPlan& plan);
  /// Whether the cache might have no room for one more. The rest of the call is then eager.
  [[nodiscard]] bool is_full() const { return is_full_.load(std::memory_order_relaxed); }

 private:
  SmallVector<uint64_t, 8> ids_;
  size_t commands_ = 0;
  std::atomic<bool> is_full_ = false;  // Another thread may run the call's queue.
};

/// The plans of one compiled function. When it is full, the one that was used longest ago goes.
class PlanCache {
 public:
  static constexpr size_t kMostPlans = 256, kMostKeptCommands = 65536;

  /// Finds a plan or makes one. No other thread gets it until the caller clears `is_taken`.
  std::shared_ptr<CachedPlan> take(const Structure& structure);

  [[nodiscard]] int64_t plans_made() const { return made_; }

 private:
  SpinLock lock_;
  std::list<std::shared_ptr<CachedPlan>> plans_;  // The latest first.
  size_t commands_ = 0;
  std::atomic<int64_t> made_ = 0;
};

}  // namespace shardgrad::detail
