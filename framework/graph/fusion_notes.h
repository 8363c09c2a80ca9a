// Kernels are fused after their ops have joined the graph. So each node that a compiled call makes
// keeps that call's notes, which are filled in as its plans run, and a chart reads them.
#pragma once

#include "framework/context/observer.h"

namespace shardgrad::detail {

class FusionNotes {
 public:
  virtual ~FusionNotes() = default;
  /// Each kernel that has done the work of several, with the ops that had queued those.
  virtual void for_each_kernel(FunctionRef<void(std::span<const CoveredOp>)> visit) const = 0;
};

/// Those of the compiled call that this thread is in, or null.
inline constinit thread_local const std::shared_ptr<const FusionNotes>* current_fusion_notes =
    nullptr;

}  // namespace shardgrad::detail
