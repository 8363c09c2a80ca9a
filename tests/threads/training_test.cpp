// The library as a guest in a program that has threads of its own.
#include <algorithm>
#include <latch>
#include <thread>

#include "tests/support/training_run.h"

using namespace testing;

namespace {

constexpr size_t kThreads = 4;

void at_once(const std::function<void(size_t)>& work) {
  std::latch start(kThreads);
  std::array<std::jthread, kThreads> threads;
  for (size_t i = 0; i < kThreads; ++i) {
    threads[i] = std::jthread([&, i] {
      start.arrive_and_wait();
      work(i);
    });
  }
}

void check_as_if_alone(std::array<Recipe, kThreads> recipes) {
  const Threads pool(3);
  const auto trained = [&](size_t i) {
    recipes[i].seed = i;
    TrainingRun training(recipes[i]);
    training.run(4);
    return training.snapshot();
  };
  // Together first, so that the threads also race to make the meshes and the communicators.
  std::array<TrainingRun::Snapshot, kThreads> together;
  at_once([&](size_t i) { together[i] = trained(i); });
  for (size_t i = 0; i < kThreads; ++i) {
    INFO(to_string(recipes[i]));
    CHECK(together[i] == trained(i));
  }
}

}  // namespace

TEST_CASE("four threads that each train a model get the results that they get alone") {
  check_as_if_alone({{{.model = "tiny", .optimizer = "momentum"},
                      {.model = "mlp", .batch = 64, .clips = true},
                      {.model = "cnn", .width = 32, .batch = 8},
                      {.model = "gpt", .batch = 6, .recomputes = true}}});
}

TEST_CASE("so do four that train sharded models on the same devices") {
  check_as_if_alone({{{.model = "mlp", .style = "data", .batch = 64},
                      {.model = "cnn", .style = "data", .width = 32, .batch = 8},
                      {.model = "gpt", .style = "sequence", .batch = 6, .recomputes = true},
                      {"gpt", "fsdp,tensor", "dp=2,tp=2", "Adam", 32, 6, true}}});
}

TEST_CASE("threads can read the same sharded tensors, and add to one gradient") {
  const DeviceMesh mesh = line(2);
  for (int round = 0; round < 20; ++round) {
    const Tensor x = ones({4, 4}, {.on = split_on(mesh, 1)});
    const Tensor weight = ones({4, 4}, {.on = split_on(mesh, 0), .requires_grad = true});
    at_once([&](size_t) {
      const AutocastGuard narrow(DType::bfloat16);
      sum(linear(x, weight)).backward();
      sum(linear(cumsum(x, 1), weight)).backward();
    });
    // Each thread adds the sums of the columns: 4, and then 4, 8, 12 and 16.
    CHECK_VALUES(weight.grad(), expand(floats({8, 12, 16, 20}) * kThreads, {4, 4}));
  }
}

TEST_CASE("threads that share the process's generator never get the same draw") {
  constexpr int64_t kDraws = 50;
  const auto draw = [] { return randint(0, INT64_MAX, {}).item<int64_t>(); };
  std::vector<int64_t> shared(kThreads * kDraws), alone(kThreads * kDraws);
  manual_seed(5);
  at_once([&](size_t i) { std::generate_n(&shared[i * kDraws], kDraws, draw); });
  manual_seed(5);
  std::generate(alone.begin(), alone.end(), draw);
  CHECK(std::is_permutation(shared.begin(), shared.end(), alone.begin()));
}
