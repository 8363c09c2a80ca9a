#include "backends/queue/plan.h"

namespace shardgrad::detail {

KernelPlan make_plan(std::vector<Buffer> buffers, std::vector<Command> commands) {
  constexpr size_t kUnused = SIZE_MAX;
  KernelPlan plan{std::move(buffers), {}};
  std::vector<size_t> last_use(plan.buffers.size(), kUnused);
  for (Command& command : commands) {
    PlanStep& step = plan.steps.emplace_back(PlanStep{std::move(command)});
    for (const Strided& array : step.command.arrays) {
      if (array.data == nullptr) continue;
      const uint32_t buffer = buffer_of(array.data);
      if (last_use[buffer] == kUnused && plan.buffers[buffer].is_new) {
        step.allocated.push_back(buffer);
      }
      last_use[buffer] = plan.steps.size() - 1;
    }
  }
  for (uint32_t buffer = 0; buffer < last_use.size(); ++buffer) {
    if (last_use[buffer] == kUnused || plan.buffers[buffer].survives) continue;
    plan.steps[last_use[buffer]].freed.push_back(buffer);
  }
  return plan;
}

}  // namespace shardgrad::detail
