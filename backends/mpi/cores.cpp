#include "backends/mpi/cores.h"

#include <sched.h>

#include <algorithm>

#include "backends/api/cpu_settings.h"
#include "backends/mpi/traffic.h"

namespace shardgrad::detail {
namespace {

constexpr int kMaxCores = 1024;

// 1 for each core that the launcher lets this process use.
std::vector<int> usable_cores() {
  std::vector<int> usable(kMaxCores);
#ifdef __linux__
  if (cpu_set_t cores; sched_getaffinity(0, sizeof(cores), &cores) == 0) {
    for (int core = 0; core < kMaxCores; ++core) usable[core] = CPU_ISSET(core, &cores) ? 1 : 0;
    return usable;
  }
#endif
  std::fill_n(usable.begin(), std::min<unsigned>(std::thread::hardware_concurrency(), kMaxCores),
              1);
  return usable;
}

}  // namespace

void share_cores(MPI_Comm machine) {
  const std::vector<int> usable = usable_cores();
  std::vector<int> users(kMaxCores);
  check_mpi(MPI_Allreduce(usable.data(), users.data(), kMaxCores, MPI_INT, MPI_SUM, machine));
  double share = 1e-6;  // So that six thirds are not rounded down to one.
  for (int core = 0; core < kMaxCores; ++core) share += usable[core] != 0 ? 1.0 / users[core] : 0;
  set_default_threads(std::max(static_cast<int>(share), 1));
}

void agree_on_vectors(MPI_Comm world) {
  int all_can = uses_avx512() ? 1 : 0;
  check_mpi(MPI_Allreduce(MPI_IN_PLACE, &all_can, 1, MPI_INT, MPI_MIN, world));
  if (all_can == 0) avoid_avx512();
}

}  // namespace shardgrad::detail
