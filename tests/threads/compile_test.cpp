// Compiled functions on several threads at once.
#include <barrier>
#include <future>

#include "tests/support/training_run.h"

using namespace testing;

namespace {

// Each thread's result, in order.
Tensors on_threads(int count, const std::function<Tensor(int)>& work) {
  std::vector<std::future<Tensor>> futures;
  futures.reserve(count);
  for (int i = 0; i < count; ++i) futures.push_back(std::async(std::launch::async, work, i));
  Tensors results;
  for (std::future<Tensor>& future : futures) results.push_back(future.get());
  return results;
}

}  // namespace

TEST_CASE("threads share one compiled function and its weights") {
  const Tensor weight = compile([](const Tensors&) { return Tensors{ones({8, 8}) * 2}; })()[0];
  const Tensor bias = ones({8});
  const Compiled layer = compile(
      [&](const Tensors& in) { return Tensors{relu(linear(in[0], weight) + bias) * bias}; });
  const Tensors totals = on_threads(4, [&](int thread) {
    const Tensor total = zeros({8});
    for (int i = 0; i < 200; ++i) total += layer({full({8}, float(thread))})[0];
    return total;
  });
  for (int i = 0; i < 4; ++i) CHECK_VALUES(totals[i], Numbers(8, 200 * (16 * i + 1)), 0);
  CHECK(layer.counts().plans <= 4);
}

TEST_CASE("threads add to one gradient from compiled calls") {
  const Tensor weight = ones({4, 4}, {.requires_grad = true});
  const Compiled pass = compile([&](const Tensors& in) {
    sum(linear(in[0] + 1, weight)).backward();
    return Tensors{};
  });
  on_threads(3, [&](int /*thread*/) {
    for (int i = 0; i < 100; ++i) pass({ones({2, 4})});
    return Tensor();
  });
  CHECK_VALUES(weight.grad(), Numbers(16, 1200), 0);
}

TEST_CASE(
    "threads trade tensors that are still queued, and there may be more threads than queues") {
  constexpr int kThreads = 70;
  Tensors offered(kThreads);
  std::barrier all_offered(kThreads);
  const Tensors results = on_threads(kThreads, [&](int thread) {
    return compile([&](const Tensors& in) {
      offered[thread] = in[0] * 2;
      all_offered.arrive_and_wait();
      return Tensors{offered[(thread + 1) % kThreads] + 1};
    })({full({3}, float(thread))})[0];
  });
  for (int i = 0; i < kThreads; ++i) {
    CHECK_VALUES(results[i], Numbers(3, 2 * ((i + 1) % kThreads) + 1), 0);
  }
}

TEST_CASE("compiled training runs side by side get what each gets alone") {
  const Threads pool(2);
  const auto train = [](int seed) {
    const Recipe recipe{"gpt", "data", "", "AdamW", 16, 4, true, false, uint64_t(seed), true};
    return TrainingRun(recipe).run(3);
  };
  const Tensors together = on_threads(3, train);
  for (int i = 0; i < 3; ++i) CHECK_VALUES(together[i], train(i), 0);
}
