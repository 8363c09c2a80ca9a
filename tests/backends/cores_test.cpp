// The default number of threads, and the modes that they calculate in.
#include "backends/cpu/cores.h"

#include <atomic>
#include <cfenv>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "backends/cpu/thread_pool.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/tensors.h"

using namespace testing;

TEST_CASE("the quota is the least of a process's control groups and their ancestors") {
  const auto quota_with = [](const std::vector<std::pair<std::string, std::string>>& files) {
    const ScratchFolder root;
    for (const auto& [name, text] : files) {
      std::filesystem::create_directories((root / name).parent_path());
      std::ofstream(root / name) << text << '\n';
    }
    return detail::cpu_quota(root / "");
  };
  const std::string groups = "proc/self/cgroup";
  CHECK(std::isinf(quota_with({})));
  CHECK(std::isinf(quota_with({{groups, "0::/"}, {"sys/fs/cgroup/cpu.max", "max 100000"}})));
  CHECK_EQ(quota_with({{groups, "0::/"}, {"sys/fs/cgroup/cpu.max", "200000 100000"}}), 2);
  CHECK_EQ(quota_with({{groups, "0::/job/task"},
                       {"sys/fs/cgroup/job/cpu.max", "75000 50000"},
                       {"sys/fs/cgroup/job/task/cpu.max", "400000 100000"}}),
           1.5);
  for (const int quota : {300000, -1}) {
    CHECK_EQ(quota_with({{groups, "5:cpuset:/\n4:cpu,cpuacct:/docker/abc"},
                         {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", std::to_string(quota)},
                         {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"}}),
             quota > 0 ? 3 : HUGE_VAL);
  }
}

TEST_CASE("SHARDGRAD_NUM_THREADS is a number of threads, or an error") {
  const auto with = [](const char* text) {
    setenv("SHARDGRAD_NUM_THREADS", text, 1);
    return detail::threads_from_environment().value_or(0);
  };
  CHECK_EQ(with(" 3\r"), 3);
  for (const char* bad : {"0", "two", "2.5", "99999999999"}) {
    CHECK_ERROR(ValueError, with(bad), "SHARDGRAD_NUM_THREADS", bad);
  }
  CHECK_EQ(with(""), 0);
}

TEST_CASE("workers calculate in the floating-point modes of the thread that gave the job") {
  const int threads = num_threads();
  set_num_threads(2);
  for (const int mode : {FE_TONEAREST, FE_UPWARD, FE_TONEAREST}) {
    std::fesetround(mode);
    std::array<int, 2> seen{};
    std::atomic<int> started = 0;
    detail::parallel_for(2, [&](int64_t task) {
      seen[task] = std::fegetround();
      for (++started; started < 2;) std::this_thread::yield();  // So that each thread takes one.
    });
    CHECK(seen == std::array{mode, mode});
  }
  set_num_threads(threads);
}
