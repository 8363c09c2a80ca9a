#include "framework/compile/plan_notes.h"

namespace shardgrad::detail {

// Notes keep their plans alive, so those of a very long call cover only its start.
void PlanNotes::add(const std::shared_ptr<const CachedPlan>& plan,
                    std::span<const uint64_t> calls) {
  const SpinLock::Hold hold(lock_);
  if (commands_ >= PlanCache::kMostKeptCommands) return;
  runs_.push_back({plan, {calls.begin(), calls.end()}});
  commands_ += calls.size();
}

void PlanNotes::for_each_kernel(FunctionRef<void(std::span<const CoveredOp>)> visit) const {
  const SpinLock::Hold hold(lock_);
  std::vector<CoveredOp> ops;
  for (const auto& [plan, calls] : runs_) {
    for (const PlanStep& step : plan->plan.steps) {
      ops.clear();
      for (const uint32_t at : step.command.covers) ops.push_back({plan->ops[at], calls[at]});
      if (ops.size() > 1) visit(ops);
    }
  }
}

}  // namespace shardgrad::detail
