// For tests that may end their session, and so each open one.
#pragma once

#include <mpi.h>

#include "tests/support/staged_model.h"

namespace testing {

inline int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

inline int world_size() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  return size;
}

inline DeviceMapping rows_of(const mpi::Session& session) {
  return split_on(session.cpu_mesh({{"x", session.size()}}), 0);
}

/// Runs the program in a session of its own, with a mapping that splits rows.
template <class Program>
void in_session(const Program& program) {
  const mpi::Session session;
  program(rows_of(session));
}

}  // namespace testing
