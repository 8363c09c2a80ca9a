// Threads that each run a whole kernel wait for each other less often than threads that share every
// kernel, and they repeat no work. That pays only if the kernels take about as long as each other.
#include "backends/api/backend.h"
#include "backends/queue/passes.h"

namespace shardgrad::detail {
namespace {

constexpr size_t kLargestTeam = 256;

int64_t elements_of(const Command& command) {
  int64_t count = 0;
  for (const Strided& array : command.arrays) count += array.data != nullptr ? array.numel() : 0;
  return count;
}

// The one host device that it uses, or null.
LocalDevice* host_of(const Command& command) {
  LocalDevice* const device = command.arrays.empty() ? nullptr : command.arrays[0].device;
  const auto is_elsewhere = [&](const Strided& array) {
    return array.device != nullptr && array.device != device;
  };
  if (device == nullptr || is_collective(command.kind) || command.may_fail ||
      std::ranges::any_of(command.arrays, is_elsewhere) || !device->kernels().is_host()) {
    return nullptr;
  }
  return device;
}

// Steps on different devices share no memory, so they cannot depend on each other.
bool can_join(std::span<const PlanStep> team, const PlanStep& step) {
  const LocalDevice* const device = host_of(step.command);
  if (device == nullptr || team.size() == kLargestTeam) return false;
  const Command& first = team[0].command;
  // A team runs only if all of it finds memory.
  if (first.is_tied && !step.allocated.empty()) return false;
  const int64_t work = elements_of(step.command), first_work = elements_of(first);
  return step.command.kind == first.kind && 2 * work > first_work && work < 2 * first_work &&
         std::ranges::none_of(
             team,
             [&](const PlanStep& member) { return member.command.arrays[0].device == device; });
}

}  // namespace

void form_teams(std::vector<PlanStep>& steps) {
  for (size_t first = 0; first < steps.size(); first += steps[first].team) {
    PlanStep& leader = steps[first];
    if (host_of(leader.command) == nullptr) continue;
    leader.work = elements_of(leader.command);
    while (first + leader.team < steps.size() &&
           can_join({&leader, leader.team}, steps[first + leader.team])) {
      leader.work += elements_of(steps[first + leader.team++].command);
    }
  }
}

}  // namespace shardgrad::detail
