#pragma once

#include "backends/queue/plan_cache.h"
#include "framework/graph/fusion_notes.h"

namespace shardgrad::detail {

/// The plans that one compiled call has run. Only a chart pays to work out what they fused.
class PlanNotes final : public FusionNotes {
 public:
  /// `calls` has the `ThreadState::call` of each command that was queued.
  void add(const std::shared_ptr<const CachedPlan>& plan, std::span<const uint64_t> calls);
  void for_each_kernel(FunctionRef<void(std::span<const CoveredOp>)> visit) const override;

 private:
  struct Run {
    std::shared_ptr<const CachedPlan> plan;
    std::vector<uint64_t> calls;
  };

  mutable SpinLock lock_;  // Another thread may run this one's queue.
  std::vector<Run> runs_;
  size_t commands_ = 0;
};

}  // namespace shardgrad::detail
