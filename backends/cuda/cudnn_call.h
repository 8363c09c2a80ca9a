#pragma once

#include "backends/api/strided.h"
#include "backends/cuda/cudnn_graph.h"

namespace shardgrad::detail::cuda::cudnn {

/// How many plans and refusals each GPU remembers.
inline constexpr size_t kMostPlans = 512;

/// Whether cuDNN is here and allowed, and is for arrays of this dtype.
bool serves(DType dtype);

/// One run of a graph on our arrays. They have four dimensions, none empty, and any strides: one
/// that does not lie as cuDNN needs goes through a copy.
class Call {
 public:
  /// The graph's operands are left to `reads` and `writes`.
  Call(LocalDevice& device, const Graph& graph) : device_(device), graph_(graph) {}

  void reads(Role role, const Strided& array) { add(role, array, false); }
  void writes(Role role, const Strided& array) { add(role, array, true); }

  /// Queues the work. False, with nothing done, if cuDNN refuses it.
  [[nodiscard]] bool run() const;

 private:
  struct Argument {
    Strided array;
    Shape strides;  // As cuDNN is told them.
    bool written, copied;
  };

  void add(Role role, const Strided& array, bool written);
  void execute(const Plan& plan, int64_t number) const;

  LocalDevice& device_;
  Graph graph_;
  std::array<std::optional<Argument>, kRoles> arguments_;
};

}  // namespace shardgrad::detail::cuda::cudnn
