// The planner, and its short passes.
#include "backends/queue/plan.h"

#include <algorithm>

#include "backends/queue/passes.h"

namespace shardgrad::detail {
namespace {

// Whether they must keep their order: one writes a buffer that the other uses.
bool conflict(const Command& a, const Command& b) {
  bool found = false;
  for_each_buffer(a, [&](uint32_t buffer, Access access) {
    for_each_buffer(b, [&](uint32_t other, Access other_access) {
      found = found || (buffer == other && (writes(access) || writes(other_access)));
    });
  });
  return found;
}

// Moves each command of this kind towards `begin`. Collectives keep their order among themselves,
// which every member must agree on, and an error stays on its side of them.
template <class Iterator>
void move_forward(const Iterator& begin, const Iterator& end, CallKind kind) {
  for (Iterator moved = begin; moved != end; ++moved) {
    if (moved->kind != kind) continue;
    Iterator place = moved;
    while (place != begin && !is_collective(place[-1].kind) && !place[-1].may_fail &&
           !conflict(place[-1], *moved)) {
      --place;
    }
    std::rotate(place, moved, moved + 1);
  }
}

// Whether the command would give the same results if its array `out` were its array `in`.
bool can_overwrite(const Command& command, size_t in, size_t out) {
  if (command.kind == CallKind::map) return !scales_difference(command.formula());
  const auto place_of = [&](Instruction::Kind kind, size_t array) {
    return std::ranges::find_if(command.kernel.program, [&](const Instruction& step) {
      return step.kind == kind && step.arrays[0] == array;
    });
  };
  const auto store = place_of(Instruction::Kind::store, out);
  // A product is made before its kernel loads anything, so it would need memory of its own instead.
  return command.kernel.program[0].kind != Instruction::Kind::product &&
         store != command.kernel.program.end() && place_of(Instruction::Kind::load, in) < store;
}

// The command's one array in this buffer, or nothing if it has several different ones.
std::optional<size_t> only_array_in(const Command& command, uint32_t buffer) {
  std::optional<size_t> found;
  for (size_t i = 0; i < command.arrays.size(); ++i) {
    const Strided& array = command.arrays[i];
    if (array.data == nullptr || buffer_of(array.data) != buffer) continue;
    if (found &&
        (command.kind == CallKind::fused || !is_same_array(array, command.arrays[*found]) ||
         command.access[i] != command.access[*found])) {
      return std::nullopt;
    }
    found = i;
  }
  return found;
}

bool can_hand_over(const Command& command, const std::vector<Buffer>& buffers, uint32_t from,
                   uint32_t to) {
  if (!buffers[from].is_new || buffers[from].bytes != buffers[to].bytes ||
      buffers[from].device != buffers[to].device) {
    return false;
  }
  const std::optional<size_t> in = only_array_in(command, from), out = only_array_in(command, to);
  if (!in || !out || command.access[*in] != Access::read || command.access[*out] != Access::write) {
    return false;
  }
  Strided moved = command.arrays[*in];
  moved.data = address_in(to, offset_of(moved.data));
  return is_same_array(moved, command.arrays[*out]) && can_overwrite(command, *in, *out);
}

void find_handovers(PlanStep& step, const std::vector<Buffer>& buffers) {
  if (step.command.kind != CallKind::map && step.command.kind != CallKind::fused) return;
  std::erase_if(step.allocated, [&](uint32_t to) {
    const auto from = std::ranges::find_if(step.freed, [&](uint32_t dying) {
      return can_hand_over(step.command, buffers, dying, to);
    });
    // A result that is freed at once is not worth it.
    if (from == step.freed.end() || std::ranges::count(step.freed, to) > 0) return false;
    step.handovers.push_back({*from, to});
    step.freed.erase(from);
    return true;
  });
}

}  // namespace

void drop_dead_work(const std::vector<Buffer>& buffers, Commands& commands) {
  std::vector<bool> is_read(buffers.size());  // By a later command, before it is overwritten.
  const auto is_needed = [&](const Command& command) {
    bool needed = command.may_fail || is_collective(command.kind);
    for_each_buffer(command, [&](uint32_t buffer, Access access) {
      needed = needed || (writes(access) && (is_read[buffer] || buffers[buffer].survives));
    });
    return needed;
  };
  auto first_kept = commands.end();
  for (auto command = commands.end(); command != commands.begin();) {
    if (!is_needed(*--command)) continue;
    for (size_t i = 0; i < command->arrays.size(); ++i) {
      const Strided& array = command->arrays[i];
      if (command->access[i] == Access::write && is_whole_buffer(array, buffers)) {
        is_read[buffer_of(array.data)] = false;
      }
    }
    for_each_buffer(*command, [&](uint32_t buffer, Access access) {
      if (reads(access)) is_read[buffer] = true;
    });
    if (--first_kept != command) *first_kept = std::move(*command);
  }
  commands.erase(commands.begin(), first_kept);
}

void overlap_collectives(Commands& commands) {
  move_forward(commands.begin(), commands.end(), CallKind::all_reduce);
  move_forward(commands.rbegin(), commands.rend(), CallKind::wait);
}

KernelPlan place_memory(std::vector<Buffer> buffers, Commands commands) {
  constexpr size_t kUnused = SIZE_MAX;
  KernelPlan plan{std::move(buffers), {}};
  std::vector<size_t> last_use(plan.buffers.size(), kUnused);
  plan.steps.reserve(commands.size());
  for (Command& command : commands) {
    PlanStep& step = plan.steps.emplace_back(PlanStep{std::move(command)});
    for_each_buffer(step.command, [&](uint32_t buffer, Access /*access*/) {
      if (last_use[buffer] == kUnused && plan.buffers[buffer].is_new) {
        step.allocated.push_back(buffer);
      }
      last_use[buffer] = plan.steps.size() - 1;
    });
  }
  for (uint32_t buffer = 0; buffer < last_use.size(); ++buffer) {
    if (last_use[buffer] == kUnused || plan.buffers[buffer].survives) continue;
    plan.steps[last_use[buffer]].freed.push_back(buffer);
  }
  return plan;
}

void reuse_operands(KernelPlan& plan) {
  for (PlanStep& step : plan.steps) find_handovers(step, plan.buffers);
}

void allocate_together(std::vector<PlanStep>& steps) {
  bool is_tied = false;
  for (size_t i = steps.size(); i-- > 1;) {
    // A collective may have moved in between two.
    is_tied = steps[i].command.is_tied || (is_tied && is_collective(steps[i].command.kind));
    if (!is_tied) continue;
    std::ranges::copy(std::exchange(steps[i].allocated, {}),
                      std::back_inserter(steps[i - 1].allocated));
  }
}

KernelPlan make_plan(std::vector<Buffer> buffers, Commands commands) {
  drop_dead_work(buffers, commands);
  merge_products(buffers, commands);
  fuse(buffers, commands);
  overlap_collectives(commands);
  KernelPlan plan = place_memory(std::move(buffers), std::move(commands));
  reuse_operands(plan);
  allocate_together(plan.steps);
  form_teams(plan.steps);
  return plan;
}

KernelPlan plan_rest(std::vector<Buffer> buffers, Commands commands,
                     std::span<const PlanStep> undone) {
  drop_dead_work(buffers, commands);
  merge_products(buffers, commands);
  std::vector<uint32_t> parts;
  for (const PlanStep& step : undone) {
    parts.insert(parts.end(), step.command.parts.begin(), step.command.parts.end());
  }
  std::ranges::sort(parts);
  Commands rest;
  for (const uint32_t part : parts) rest.push_back(std::move(commands[part]));
  return place_memory(std::move(buffers), std::move(rest));
}

}  // namespace shardgrad::detail
