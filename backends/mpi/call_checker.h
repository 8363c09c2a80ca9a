// Compares the calls that processes are about to make, before any data moves.
#pragma once

#include <deque>

#include "backends/api/process_group.h"
#include "backends/mpi/traffic.h"

namespace shardgrad::detail {

/// Every comparison is the same all-reduce, on a communicator that carries nothing else. So it is
/// a correct use of MPI however the calls differ.
class CallChecker {
 public:
  explicit CallChecker(Traffic& traffic);

  /// Offers the call to the team, and does not wait.
  void start(Team& team, const CollectiveCall& call);
  /// Waits for all that were started, and gives the first disagreement.
  std::optional<Disagreement> finish();
  /// Frees MPI's objects.
  void close();

 private:
  Traffic& traffic_;
  MPI_Datatype type_ = MPI_DATATYPE_NULL;
  MPI_Op operation_ = MPI_OP_NULL;
  std::mutex mutex_;  // Any thread may fail, and so start one.
  std::deque<std::shared_ptr<Transfer>> started_;
};

}  // namespace shardgrad::detail
