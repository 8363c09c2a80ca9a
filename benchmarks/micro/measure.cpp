#include "measure.h"

#include <shardgrad/shardgrad.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <thread>

#include "baselines.h"

namespace micro {
namespace {

double least_seconds(int threads, const std::function<void(int)>& work) {
  constexpr int kTries = 10;
  double least = std::numeric_limits<double>::infinity();
  for (int i = 0; i < kTries; ++i) least = std::min(least, time_threads(threads, work));
  return least;
}

// The buffers are tensors' so that both sides have the same alignment and the same kind of pages.
double memcpy_seconds(int64_t bytes, int threads) {
  static std::map<std::pair<int64_t, int>, double> measured;
  double& seconds = measured[{bytes, threads}];
  if (seconds > 0) return seconds;

  const int64_t floats = bytes / 4 / threads;
  const shardgrad::Tensor source = shardgrad::rand({threads, floats}), target = source.clone();
  const int64_t repeats = 1 + (int64_t{128} << 20) / bytes;  // Starting threads must not count.
  const auto copy = [&](int thread) {
    const float* from = source.unsafe_ptr<float>() + thread * floats;
    float* to = target.unsafe_ptr<float>() + thread * floats;
    for (int64_t i = 0; i < repeats; ++i) {
      std::memcpy(to, from, floats * sizeof(float));
      benchmark::ClobberMemory();
    }
  };
  seconds = least_seconds(threads, copy) / static_cast<double>(repeats);
  return seconds;
}

}  // namespace

void add_benchmark(const std::string& name, int threads, const std::function<void(State&)>& body,
                   benchmark::TimeUnit unit) {
  const auto run = [threads, body](State& state) {
    shardgrad::set_num_threads(threads);
    body(state);
  };
  const std::string full_name = name + "/threads:" + std::to_string(threads);
  benchmark::RegisterBenchmark(full_name.c_str(), run)->UseRealTime()->Unit(unit);
}

double time_threads(int threads, const std::function<void(int)>& work) {
  const Clock::time_point start = Clock::now();
  std::vector<std::jthread> others;
  for (int thread = 1; thread < threads; ++thread) others.emplace_back(work, thread);
  work(0);
  others.clear();
  return seconds_since(start);
}

double peak_flops_per_second(int threads) {
  static std::map<int, double> measured;
  double& peak = measured[threads];
  if (peak == 0) {
    const double flops = threads * run_multiply_adds();
    peak = flops / least_seconds(threads, [](int) { run_multiply_adds(); });
  }
  return peak;
}

void report_flops(State& state, double flops, double seconds) {
  state.counters["GFLOPS"] = flops / seconds / 1e9;
  state.counters["peak%"] = 100 * flops / seconds / peak_flops_per_second(shardgrad::num_threads());
}

void report_traffic(State& state, int64_t bytes, double seconds) {
  state.counters["GB/s"] = static_cast<double>(bytes) / seconds / 1e9;
  state.counters["x_memcpy"] = seconds / memcpy_seconds(bytes / 2, shardgrad::num_threads());
}

}  // namespace micro
