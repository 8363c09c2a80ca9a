// MPI cannot cancel a collective, and must not be finalized with one open. So after a failure each
// process joins, with zeros, those that others have started without it.
#pragma once

#include <map>
#include <tuple>

#include "backends/mpi/mailbox.h"
#include "backends/mpi/transfer.h"

namespace shardgrad::detail {

class Unfinished {
 public:
  /// Handles differ between processes, so they travel as places in a list. Each process adds its
  /// own types and operations in the same order.
  void add_handle(MPI_Datatype type, MPI_Op op);

  void write(const Transfers& pending, Letter& letter) const;
  void read(Letter& letter);

  /// Starts those of the team's that this process has heard of and has not started.
  void join(Team& team, int rank, Transfers& pending) const;

 private:
  struct Heard {
    int rank;
    MpiCall call;
    Parts sent, received;
  };

  static std::shared_ptr<Transfer> start(Team& team, int rank, std::span<const Heard> others);

  std::vector<MPI_Datatype> types_{MPI_BYTE,     MPI_UINT8_T,  MPI_UINT16_T,
                                   MPI_UINT32_T, MPI_UINT64_T, MPI_INT32_T,
                                   MPI_INT64_T,  MPI_FLOAT,    MPI_DOUBLE};
  std::vector<MPI_Op> ops_{MPI_OP_NULL, MPI_SUM, MPI_PROD, MPI_MAX, MPI_MIN};
  // By the team's key, whether it is a check, and its place.
  std::map<std::tuple<int64_t, bool, int64_t>, std::vector<Heard>> heard_;
};

}  // namespace shardgrad::detail
