// The life of NCCL's communicators: how they start, take work, fail and end.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backends/api/communicator.h"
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
  /// What a collective asks of NCCL, with its size in bytes as every member would give it.
  using Use = std::pair<Kind, int64_t>;

  /// Where a collective ends on one GPU's communication stream.
  struct Mark {
    Context* context;
    Event end;
  };
  using Marks = std::vector<Mark>;

  /// Meshes that group the same members share them, since each communicator holds GPU memory.
  static NcclRanks& of(std::span<const Device> members);

  /// Runs one collective on the communication streams, after the compute streams' work so far. A
  /// failure aborts all groups.
  [[nodiscard]] Marks issue(std::span<const Use> uses, Call call);
  /// The same for sends and receives, in which only the members at the routes' ends take part.
  [[nodiscard]] Marks issue(std::span<const Route> routes, Call call);
  /// Makes the compute streams wait for those ends.
  static void rejoin(const Marks& marks);

  /// From a member's place among those that are local to its place among all, and back.
  [[nodiscard]] int64_t member(size_t local) const { return ranks_[local].member; }
  [[nodiscard]] size_t local_index(int64_t member) const {
    return std::ranges::find(ranks_, member, &Rank::member) - ranks_.begin();
  }

 private:
  struct Rank {
    Context* context;
    int64_t member;
    ncclComm_t communicator = nullptr;
  };

  static NcclRanks& start(std::span<const Device> members);
  void join();
  void prepare_to_connect();
  Marks launch(std::span<const size_t> involved, Call call);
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
  std::set<std::pair<int64_t, int64_t>> connected_routes_;
  bool closed_ = false;
};

}  // namespace shardgrad::detail::cuda
