// A plan says how to do the work of some queued commands: which kernels to run, and when each
// buffer gets its memory and gives it back.
#pragma once

#include <span>

#include "backends/queue/command.h"

namespace shardgrad::detail {

struct PlanStep {
  /// A new buffer takes over the memory of another new one, which has the same size and device,
  /// does not survive, and is not used after this step. The command may use both.
  struct Handover {
    uint32_t from, to;
  };

  Command command;
  std::vector<uint32_t> allocated = {};  // Before the command runs.
  std::vector<Handover> handovers = {};  // Likewise. These are neither allocated nor freed.
  std::vector<uint32_t> freed = {};      // After it. None of these survives.

  /// So many steps, from this one on, may run side by side. They touch `work` elements in all.
  size_t team = 1;
  int64_t work = 0;
};

struct KernelPlan {
  /// Those that it was given, in their places, and then any new ones of its own.
  std::vector<Buffer> buffers;
  /// A buffer that no step mentions is freed before the first, or if it survives, gets its memory
  /// after the last.
  std::vector<PlanStep> steps;
};

/// A pure function of the structure. Whatever survives ends up as if the commands had run in order.
KernelPlan make_plan(std::vector<Buffer> buffers, std::vector<Command> commands);

/// For a plan of the same commands that found its device full: the work of its `undone` steps, one
/// command at a time and in the program's order. So it either fits, or stops where eager code
/// would.
KernelPlan plan_rest(std::vector<Buffer> buffers, std::vector<Command> commands,
                     std::span<const PlanStep> undone);

}  // namespace shardgrad::detail
