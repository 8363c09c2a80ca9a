// Timing, and the machine's own limits to compare with.
#pragma once

#include <benchmark/benchmark.h>

#include <chrono>
#include <functional>
#include <string>

namespace micro {

using benchmark::State;
using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// Registers a benchmark that is timed by the wall clock, with the library on that many threads.
void add_benchmark(const std::string& name, int threads, const std::function<void(State&)>& body,
                   benchmark::TimeUnit unit = benchmark::kMicrosecond);

/// The benchmark's loop, after one call to fill the memory pool. Gives the seconds for each call.
template <class Work>
double time_calls(State& state, const Work& work) {
  benchmark::DoNotOptimize(work());
  const Clock::time_point start = Clock::now();
  for ([[maybe_unused]] auto iteration : state) benchmark::DoNotOptimize(work());
  return seconds_since(start) / static_cast<double>(state.iterations());
}

/// Calls work(0), work(1), ... at once, each on a thread of its own, and gives the seconds taken.
double time_threads(int threads, const std::function<void(int)>& work);

/// The best of several tries, measured when it is first asked for.
double peak_flops_per_second(int threads);

/// Sets the counters GFLOPS and peak%.
void report_flops(State& state, double flops, double seconds);

/// Sets the counters GB/s and x_memcpy: the time over that of a memcpy, on as many threads, that
/// reads and writes as many `bytes` in all.
void report_traffic(State& state, int64_t bytes, double seconds);

}  // namespace micro
