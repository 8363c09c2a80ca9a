#pragma once

#include <mpi.h>

namespace shardgrad::detail {

/// Makes this process's default number of threads its share of the cores that it may use. All the
/// processes of one machine make this call.
void share_cores(MPI_Comm machine);

/// AVX-512 and AVX2 add a row's terms in different orders, so replicas would drift apart. After
/// this call, which all processes make, they use AVX-512 only if all can.
void agree_on_vectors(MPI_Comm world);

}  // namespace shardgrad::detail
