#pragma once

#include <mpi.h>

namespace shardgrad::detail {

/// Makes this process's default number of threads its share of the cores that it may use. All the
/// processes of one machine make this call.
void share_cores(MPI_Comm machine);

}  // namespace shardgrad::detail
