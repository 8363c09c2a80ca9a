#pragma once

#include <span>

#include "backends/base/function_ref.h"
#include "backends/queue/walk.h"

namespace shardgrad::detail {

/// A command that may become part of a fused kernel.
struct Fusible {
  const Command* command;
  const Walk* walk;
};

/// The one fused command that does the work of these, in this order. Nothing if there is none, or
/// if their back end cannot run it. What `parts[i]` writes to a buffer is stored only if
/// `is_needed(buffer, i)`.
std::optional<Command> write_kernel(std::span<const Fusible> parts,
                                    FunctionRef<bool(uint32_t buffer, size_t part)> is_needed);

}  // namespace shardgrad::detail
