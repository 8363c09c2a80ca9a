// The life of NCCL's communicators: how they start, take work, fail and end.
#pragma once

#include <nccl.h>

#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backends/cuda/context.h"

namespace shardgrad::detail::cuda {

/// DeviceError, with NCCL's own account, unless the call succeeded.
void check(ncclResult_t status, const char* call);

/// The members of one group that are in this process. Never destroyed, like the meshes they serve.
class NcclRanks {
 public:
  /// Queues the part of the i-th local member.
  using Call = FunctionRef<void(size_t i, ncclComm_t, cudaStream_t)>;

  enum class Kind { all_reduce, all_gather, reduce_scatter, point_to_point };

  static NcclRanks& start(std::span<const Device> members);

  /// Runs one collective on the communication streams, after the compute streams' work so far.
  /// `bytes` is its size, as every member would give it. A failure aborts all groups.
  void issue(Kind kind, int64_t bytes, Call call);
  /// The end of each local member's collectives so far.
  [[nodiscard]] std::vector<Event> mark() const;
  /// Makes the compute streams wait for those.
  void rejoin(const std::vector<Event>& marks) const;

 private:
  struct Rank {
    Context* context;
    ncclComm_t communicator;
  };

  void join();
  void prepare_to_connect();
  void drain();
  void release(bool failed);
  static void watch(bool overdue);

  // These need the lock that all groups share.
  void check_usable() const;
  [[nodiscard]] std::string find_failure() const;
  static void abort_all(std::string cause);

  std::vector<Device> members_;
  ProcessGroup* processes_ = nullptr;  // Null outside a job.
  std::vector<Rank> ranks_;
  std::set<std::pair<Kind, int>> connected_;  // With the logarithm of the size.
  bool closed_ = false;
};

}  // namespace shardgrad::detail::cuda
