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

/// Does some work a number of times, and gives the seconds taken in all.
using Timed = std::function<double(int64_t calls)>;

template <class Work>
Timed calls_of(const Work& work) {
  return [work](int64_t calls) {
    const Clock::time_point start = Clock::now();
    for (int64_t i = 0; i < calls; ++i) benchmark::DoNotOptimize(work());
    return seconds_since(start);
  };
}

/// The benchmark's loop, after one call to fill the memory pool. Gives the seconds for each call.
double run_loop(State& state, const Timed& work);

/// A call is work(0), work(1), ... at once, on as many threads as the library has.
Timed on_each_thread(const std::function<void(int)>& work);

/// The time of a call of `work`, which is about `seconds`, over that of a call of `baseline`. It is
/// the median of several turns, which holds on a machine whose speed drifts.
double time_ratio(const Timed& work, double seconds, const Timed& baseline);

// These two run the loop, and then compare the work with a baseline on as many threads.

/// Sets the counters GFLOPS, and peak% against a loop of FMAs.
void measure_flops(State& state, double flops, const Timed& work);

/// Sets the counters GB/s, and x_memcpy: the time over that of a memcpy that reads and writes as
/// many `bytes` in all.
void measure_traffic(State& state, int64_t bytes, const Timed& work);

}  // namespace micro
