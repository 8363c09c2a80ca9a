// How many threads suit this process.
#pragma once

#include <filesystem>
#include <optional>

namespace shardgrad::detail {

inline constexpr int kMaxThreads = 4096;

/// The cores that this process may run on.
int allowed_cores();

/// How many cores' worth of time its control groups grant, as in `docker --cpus`; infinity if they
/// set no limit. `root` is for tests.
double cpu_quota(const std::filesystem::path& root = "/");

/// The value of SHARDGRAD_NUM_THREADS. ValueError if it is set to anything but a number of threads.
std::optional<int> threads_from_environment();

}  // namespace shardgrad::detail
