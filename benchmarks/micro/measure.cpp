#include "measure.h"

#include <shardgrad/shardgrad.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include "baselines.h"

namespace micro {
namespace {

constexpr int kTurns = 9;
constexpr double kTurnSeconds = 0.01;  // So that starting threads does not count.

}  // namespace

double time_ratio(const Timed& work, double seconds, const Timed& baseline) {
  const auto calls_in_turn = [](double each) {
    return 1 + static_cast<int64_t>(kTurnSeconds / each);
  };
  const auto each = [](const Timed& timed, int64_t calls) {
    return timed(calls) / static_cast<double>(calls);
  };
  const int64_t calls = calls_in_turn(seconds);
  const int64_t baseline_calls = calls_in_turn(each(baseline, calls_in_turn(baseline(1))));
  std::array<double, kTurns> ratios{};
  for (double& ratio : ratios) ratio = each(work, calls) / each(baseline, baseline_calls);
  std::ranges::sort(ratios);
  return ratios[kTurns / 2];
}

void add_benchmark(const std::string& name, int threads, const std::function<void(State&)>& body,
                   benchmark::TimeUnit unit) {
  const auto run = [threads, body](State& state) {
    shardgrad::set_num_threads(threads);
    body(state);
  };
  const std::string full_name = name + "/threads:" + std::to_string(threads);
  benchmark::RegisterBenchmark(full_name.c_str(), run)->UseRealTime()->Unit(unit);
}

Timed on_each_thread(const std::function<void(int)>& work) {
  return [work](int64_t calls) {
    const auto repeat = [&](int thread) {
      for (int64_t i = 0; i < calls; ++i) work(thread);
    };
    const Clock::time_point start = Clock::now();
    std::vector<std::jthread> others;
    for (int thread = 1; thread < shardgrad::num_threads(); ++thread)
      others.emplace_back(repeat, thread);
    repeat(0);
    others.clear();
    return seconds_since(start);
  };
}

double run_loop(State& state, const Timed& work) {
  work(1);
  const int64_t calls = state.max_iterations;
  double seconds = 0;
  while (state.KeepRunningBatch(calls)) seconds = work(calls);
  return seconds / static_cast<double>(calls);
}

void measure_flops(State& state, double flops, const Timed& work) {
  const double seconds = run_loop(state, work);
  const double baseline_flops = shardgrad::num_threads() * run_multiply_adds();
  const Timed baseline = on_each_thread([](int) { run_multiply_adds(); });
  state.counters["GFLOPS"] = flops / seconds / 1e9;
  state.counters["peak%"] = 100 * flops / baseline_flops / time_ratio(work, seconds, baseline);
}

void measure_traffic(State& state, int64_t bytes, const Timed& work) {
  const double seconds = run_loop(state, work);
  // The buffers are tensors' so that both sides have the same alignment and the same kind of pages.
  const int threads = shardgrad::num_threads();
  const int64_t floats = bytes / 8 / threads;
  const shardgrad::Tensor source = shardgrad::ones({threads, floats}), target = source.clone();
  const float* from = source.unsafe_ptr<float>();
  auto* to = target.unsafe_ptr<float>();
  const Timed baseline = on_each_thread([=](int thread) {
    std::memcpy(to + thread * floats, from + thread * floats, floats * sizeof(float));
    benchmark::ClobberMemory();
  });
  state.counters["GB/s"] = static_cast<double>(bytes) / seconds / 1e9;
  state.counters["x_memcpy"] = time_ratio(work, seconds, baseline);
}

}  // namespace micro
