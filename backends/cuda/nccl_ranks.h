// The life of NCCL's communicators: how they start, take work, fail and end.
#pragma once

#include <nccl.h>

#include <span>
#include <vector>

#include "backends/cuda/context.h"

namespace shardgrad::detail::cuda {

/// DeviceError, unless the call succeeded.
void check(ncclResult_t status, const char* call);

/// The members of one group that are in this process. Never destroyed, like the meshes they serve.
class NcclRanks {
 public:
  /// Queues the part of the i-th local member.
  using Call = FunctionRef<void(size_t i, ncclComm_t, cudaStream_t)>;

  static NcclRanks& start(std::span<const Device> members);

  /// Runs one collective on the communication streams, after the compute streams' work so far.
  void issue(Call call);
  /// The end of each local member's collectives so far.
  [[nodiscard]] std::vector<Event> mark() const;
  /// Makes the compute streams wait for those.
  void rejoin(const std::vector<Event>& marks) const;

 private:
  struct Rank {
    Context* context;
    ncclComm_t communicator;
  };

  static void watch(bool overdue);
  void close();

  std::vector<Rank> ranks_;
  bool closed_ = false;
};

}  // namespace shardgrad::detail::cuda
