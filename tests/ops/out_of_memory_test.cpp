// Running out of memory: at each allocation of a training step in turn, and on the host.
#include <sys/resource.h>

#include <fstream>
#include <future>

#include "backends/base/sanitizers.h"
#include "tests/support/refusal.h"
#include "tests/support/training_run.h"

using namespace testing;

namespace {

// Whether the work finishes when it may allocate only so often, kernels' working space included.
bool fits(int64_t allocations, const std::function<void()>& work) {
  const Refusal refusal(allocations, true);
  try {
    work();
  } catch (const OutOfMemory&) {
    return false;
  }
  CHECK(Refusal::left >= 0);  // No refusal was swallowed.
  return true;
}

int64_t live_bytes() {
  int64_t bytes = 0;
  for (int device = 0; device < 4; ++device) bytes += memory_stats(cpu(device)).live_bytes;
  return bytes;
}

// Each failure is followed by another try. After so many failures, the try is left to finish.
void fail_each_allocation(const Recipe& recipe, int failures_in_a_row) {
  const Threads threads(2);
  for (const int steps_before : {0, 1}) {
    std::unique_ptr<TrainingRun> training;
    const auto start_again = [&] {
      training = std::make_unique<TrainingRun>(recipe);
      if (steps_before > 0) training->run(steps_before);
      training->optimizer().zero_grad();
    };
    start_again();
    const int64_t bytes_before = live_bytes();
    const TrainingRun::Snapshot before = training->snapshot();
    training->run(1);
    const TrainingRun::Snapshot after = training->snapshot();
    REQUIRE(before != after);

    start_again();
    int64_t allowed = 0;
    while (!fits(allowed, [&] { training->run(1); })) {
      INFO(to_string(recipe), ", step ", steps_before, ", allocation ", allowed);
      training->optimizer().zero_grad();
      REQUIRE(live_bytes() == bytes_before);
      REQUIRE(training->snapshot() == before);
      if (++allowed % failures_in_a_row != 0) continue;
      training->run(1);
      REQUIRE(training->snapshot() == after);
      start_again();
    }
    INFO(to_string(recipe), ", step ", steps_before);
    CHECK(allowed > 20);
    CHECK(training->snapshot() == after);
  }
}

Recipe small(const char* model, const char* style, const char* optimizer, bool clips) {
  return {model, style, "", optimizer, 8, 3, clips};
}

}  // namespace

TEST_CASE("an MLP's step can run out of memory anywhere, with any optimizer") {
  for (const char* optimizer : {"SGD", "momentum", "Adam", "AdamW"}) {
    fail_each_allocation(small("tiny", "none", optimizer, true), 1);
    fail_each_allocation(small("tiny", "data", optimizer, false), 4);
  }
  fail_each_allocation(small("mlp", "tensor", "momentum", true), 16);
  Recipe on_four = small("tiny", "fsdp,tensor", "AdamW", true);
  on_four.mesh = "dp=2,tp=2";
  fail_each_allocation(on_four, 16);
}

TEST_CASE("a compiled step can run out of memory anywhere") {
  const auto compiled = [](Recipe recipe) {
    recipe.is_compiled = true;
    return recipe;
  };
  fail_each_allocation(compiled(small("tiny", "data", "SGD", true)), 1);
  fail_each_allocation(compiled(small("tiny", "none", "AdamW", true)), 1);
  fail_each_allocation(compiled(small("gpt", "tensor", "momentum", true)), 64);
}

TEST_CASE("compiled RMSprop and Muon that run out of memory leave each tensor old or new") {
  for (const char* optimizer : {"RMSprop", "Muon"}) {
    Recipe recipe = small("tiny", "none", optimizer, false);
    recipe.is_compiled = true;
    TrainingRun reference(recipe);
    reference.run(1);
    const TrainingRun::Snapshot before = reference.snapshot();
    reference.run(1);
    const TrainingRun::Snapshot after = reference.snapshot();
    bool finished = false;
    for (int64_t allowed = 0; !finished; allowed += 3) {
      TrainingRun training(recipe);
      training.run(1);
      finished = fits(allowed, [&] { training.run(1); });
      for (const auto& [name, values] : training.snapshot()) {
        INFO(optimizer, ", allocation ", allowed, ", ", name);
        REQUIRE((values == after.at(name) || (!finished && values == before.at(name))));
      }
    }
  }
}

TEST_CASE("a compiled L-BFGS that runs out of memory is left at a point no worse than its start") {
  for (int64_t allowed = 0;; allowed += 3) {
    const Tensor p = tensor({-1.2, 1.0}, {.requires_grad = true});
    const auto loss = [&] { return 100 * square(p(1) - square(p(0))) + square(1 - p(0)); };
    optim::LBFGS optimizer({p}, {.max_iterations = 2});
    const Compiled minimize = compile([&](const Tensors&) {
      optimizer.minimize(loss);
      return Tensors{};
    });
    const double start = loss().item<double>();
    const bool finished = fits(allowed, minimize);
    REQUIRE(loss().item<double>() <= start);
    if (!finished) continue;
    CHECK(allowed > 20);
    CHECK(loss().item<double>() < start);
    break;
  }
}

// The batch is large enough for convolutions to take their working space in the pool's tasks.
TEST_CASE("a CNN's step can run out of memory anywhere") {
  fail_each_allocation(small("cnn", "none", "momentum", true), 16);
  fail_each_allocation(small("cnn", "data", "SGD", false), 32);
}

TEST_CASE("a GPT's step can run out of memory anywhere") {
  Recipe recomputed = small("gpt", "none", "AdamW", true);
  recomputed.recomputes = true;
  fail_each_allocation(recomputed, 32);
  fail_each_allocation(small("gpt", "sequence", "Adam", true), 64);
  fail_each_allocation(small("gpt", "fsdp", "momentum", false), 64);
}

// A sanitizer's operator new ends the program instead of throwing.
TEST_CASE("the host's memory runs out with the same error" *
          doctest::skip(detail::kAddressSanitizer || detail::kThreadSanitizer)) {
  for (const int64_t count : {int64_t{1} << 50, (int64_t{1} << 60) - 1}) {
    const Tensor huge = expand(ones({}, {.dtype = DType::float64}), {count});
    CHECK_ERROR(OutOfMemory, huge.to_vector<float>(), "to_vector: ", "no room");
    CHECK_ERROR(OutOfMemory, huge.to_vector<bool>(), "to_vector: ", "no room");
    CHECK_ERROR(OutOfMemory, huge.to_vector<long double>(), "to_vector: ", "no room");
  }
  CHECK_ERROR(OutOfMemory, linalg::det(expand(ones({}), {1 << 28, 1 << 28})), "det: ");
  const auto fetch = [](std::span<const int64_t>) { return Tensors(); };
  for (const int64_t rows : {int64_t{1} << 50, INT64_MAX}) {
    CHECK_ERROR(OutOfMemory, data::Loader(rows, fetch, {.shuffle = true}).begin(), "Loader: ");
    CHECK_ERROR(OutOfMemory, data::Loader(rows, fetch, {.batch_size = rows}).begin(), "Loader: ");
  }
}

TEST_CASE("a graph that has used up the host's memory can still be freed" *
          doctest::skip(detail::kAddressSanitizer || detail::kThreadSanitizer)) {
  CHECK(holds_in_a_child([] {
    set_num_threads(1);
    const nn::Linear model(2, 2);
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlim_t bytes = pages * getpagesize() + (32 << 20);
    const rlimit limit{bytes, bytes};
    if (pages == 0 || setrlimit(RLIMIT_AS, &limit) != 0) return false;
    const auto grow = [&] {
      try {
        for (Tensor total = zeros({});;) total = sum(model(ones({2}))) + total;
      } catch (const std::exception&) {
        return sum(ones({2})).item<float>() == 2;
      }
    };
    return std::async(std::launch::async, grow).get();  // A thread that has freed nothing yet.
  }));
}
