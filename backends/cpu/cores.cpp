#include "backends/cpu/cores.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <thread>

#include "backends/base/fail.h"

namespace shardgrad::detail {
namespace {

namespace fs = std::filesystem;

// Version 2 has "QUOTA PERIOD" or "max PERIOD" in one file. Version 1 has two, and -1 for no limit.
double quota_in(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : HUGE_VAL;
}

}  // namespace

int allowed_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, kMaxThreads);
}

double cpu_quota(const fs::path& root) {
  double least = HUGE_VAL;
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is ID:CONTROLLERS:PATH, with no controllers in version 2.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    // Every ancestor's limit holds too. A container may see its own group as the mount's top.
    fs::path group = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    least = std::min(least, quota_in(group));
    for (const fs::path& name : fs::path(path).relative_path()) {
      least = std::min(least, quota_in(group /= name));
    }
  }
  return least;
}

std::optional<int> threads_from_environment() {
  const char* text = std::getenv("SHARDGRAD_NUM_THREADS");
  if (text == nullptr || *text == '\0') return std::nullopt;
  std::istringstream words(text);
  int count = 0;
  if (std::string rest; !(words >> count) || words >> rest || count < 1 || count > kMaxThreads) {
    fail<ValueError>("SHARDGRAD_NUM_THREADS is {}, not a number from 1 to {}", in_quotes(text),
                     kMaxThreads);
  }
  return count;
}

}  // namespace shardgrad::detail
