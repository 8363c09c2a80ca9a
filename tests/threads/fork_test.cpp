#include <thread>

#include "backends/base/sanitizers.h"
#include "backends/base/spin_lock.h"
#include "tests/support/training_run.h"

using namespace testing;

namespace {

// The sanitizers' own locks can be caught held, and ThreadSanitizer lets no child start a thread.
constexpr bool kCannotFork = detail::kAddressSanitizer || detail::kThreadSanitizer;

std::jthread repeat_until_stopped(const std::function<void()>& work) {
  return std::jthread([work](const std::stop_token& stop) {
    while (!stop.stop_requested()) work();
  });
}

}  // namespace

TEST_CASE("a child can train, whatever another thread was doing at the fork" *
          doctest::skip(kCannotFork)) {
  const Threads pool(2);
  const Recipe recipe{.model = "tiny", .style = "data", .width = 8};
  const Tensor shared = ones({2, 2}, {.on = split_on(line(2), 0), .requires_grad = true});
  const Tensor partial = sum(shared.detach(), 0);

  // Each of these spends much of its time under one of the library's locks.
  const std::vector<std::function<void()>> busy_work{
      [] { static_cast<void>(memory_stats(cpu())); },
      [] { release_cached_memory(cpu(1)); },
      [] { static_cast<void>(line(64)); },
      [] { manual_seed(1); },
      [] { set_warning_handler({}); },
      [&] { static_cast<void>(shared.grad()); },
      [&] { static_cast<void>(relu(partial)); },
      [] { static_cast<void>(sum(ones({1 << 17}))); },
      [&] { TrainingRun(recipe).run(1); },
      [&] { TrainingRun({.model = "tiny", .width = 8, .is_compiled = true}).run(2); }};

  const auto trained = [&] { return TrainingRun(recipe).run(2).item<float>(); };
  const float loss = trained();
  const auto uses_everything = [&] {
    set_warning_handler({});
    return trained() == loss && sum(rand({1 << 17}) < 1).item<int>() == 1 << 17 &&
           sum(shared * relu(partial)).item<int>() == 8;
  };
  for (size_t i = 0; i < busy_work.size(); ++i) {
    INFO("work ", i);
    const std::jthread other = repeat_until_stopped(busy_work[i]);
    for (int round = 0; round < 10; ++round) {
      busy_work[i]();
      REQUIRE(holds_in_a_child(uses_everything));
    }
  }
}

TEST_CASE("a fork waits for a lock of the process, and takes over an object's" *
          doctest::skip(kCannotFork)) {
  static constinit detail::ProcessLock of_process;
  detail::SpinLock of_object;
  std::atomic<int> stage = 0;
  std::jthread holder([&] {
    const detail::SpinLock::Hold object_held(of_object);
    {
      const detail::ProcessLock::Hold process_held(of_process);
      stage = 1;
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      stage = 2;
    }
    while (stage != 3) std::this_thread::yield();
  });
  while (stage == 0) std::this_thread::yield();
  CHECK(holds_in_a_child([&] {
    const detail::ProcessLock::Hold process_held(of_process);
    return stage == 2 && of_object.try_lock() && !of_object.try_lock();
  }));
  CHECK_FALSE(of_object.try_lock());
  stage = 3;
}
