// What ops and training promise about memory and repeatability.
#include "tests/support/training_run.h"

using namespace testing;

namespace {

const Recipe kCases[] = {{"tiny"},
                         {"mlp"},
                         {"cnn"},
                         {"gpt"},
                         {"mlp", "data"},
                         {"gpt", "tensor"},
                         {"gpt", "vocabulary"},
                         {"gpt", "fsdp"}};

Recipe with_batch(Recipe recipe, int64_t batch) {
  recipe.batch = batch;
  return recipe;
}

MemoryStats on_both_devices() {
  const MemoryStats a = memory_stats(cpu(0)), b = memory_stats(cpu(1));
  return {a.live_bytes + b.live_bytes, a.peak_bytes + b.peak_bytes,
          a.cached_bytes + b.cached_bytes};
}

int64_t held_bytes() { return on_both_devices().live_bytes + on_both_devices().cached_bytes; }

void forget_earlier_use() {
  for (const Device device : {cpu(0), cpu(1)}) {
    release_cached_memory(device);
    reset_peak_memory(device);
  }
}

}  // namespace

TEST_CASE("memory stays flat over 1,000 steps, and all of it comes back") {
  const Threads threads(1);
  forget_earlier_use();
  const int64_t before = on_both_devices().live_bytes;
  {
    TrainingRun training({"mlp"});
    training.run(3);
    const MemoryStats warm = on_both_devices();
    REQUIRE(warm.live_bytes > before);
    training.run(1000);
    CHECK(on_both_devices().live_bytes == warm.live_bytes);
    CHECK(on_both_devices().peak_bytes == warm.peak_bytes);
    CHECK(on_both_devices().cached_bytes == warm.cached_bytes);
  }
  CHECK(on_both_devices().live_bytes == before);
}

// On one thread: with more, how many kernels' working spaces overlap depends on the scheduler.
TEST_CASE("after warm-up, a step takes no tensor memory from the system") {
  const Threads threads(1);
  for (const Recipe& which : kCases) {
    INFO(which.model, ", ", which.style);
    forget_earlier_use();
    TrainingRun training(which);
    training.run(3);
    const int64_t warm = held_bytes();
    for (int step = 0; step < 5; ++step) {
      training.run(1);
      CHECK(held_bytes() == warm);
    }
  }
}

TEST_CASE("ten times the batch takes at most 11 times the memory") {
  // What lasts from step to step is left out, or the weights would hide the growth.
  const auto working_bytes = [](const Recipe& which, int64_t batch) {
    TrainingRun training(with_batch(which, batch));
    training.run(1);
    for (const Tensor& parameter : training.parameters()) parameter.set_grad({});
    forget_earlier_use();
    const int64_t lasting = on_both_devices().live_bytes;
    training.run(1);
    return on_both_devices().peak_bytes - lasting;
  };
  const Threads threads(1);
  for (const Recipe& which : kCases) {
    INFO(which.model, ", ", which.style);
    const int64_t batch = which.model == "gpt" ? 6 : 50;
    const int64_t small = working_bytes(which, batch), large = working_bytes(which, 10 * batch);
    CHECK(large > small);
    CHECK(large <= 11 * small);
  }
}

TEST_CASE("attention's memory is linear in the sequence, forward and backward") {
  const auto peak_for = [](int64_t length) {
    const Device device = cpu(44);
    reset_peak_memory(device);
    const Tensor x = leaf(randn({1, 1, length, 8}, {.on = device}));
    sum(scaled_dot_product_attention(x, x, x, {.dropout = 0.1, .causal = true})).backward();
    return memory_stats(device).peak_bytes;
  };
  const int64_t short_peak = peak_for(512);
  CHECK_LT(peak_for(2048), 6 * short_peak);
}

TEST_CASE("einsum needs room for a diagonal, and not for the square around it") {
  constexpr int64_t kSide = 3000;
  const Tensor rows = expand(arange(kSide), {kSide, kSide});
  reset_peak_memory(cpu());
  const int64_t before = memory_stats(cpu()).live_bytes;
  CHECK_EQ(einsum("ii", {rows}).item<int64_t>(), kSide * (kSide - 1) / 2);
  CHECK_VALUES(einsum("iij->i", {zeros({kSide, kSide, 0})}), Numbers(kSide));
  CHECK_LE(memory_stats(cpu()).peak_bytes - before, 64 * kSide);
}

TEST_CASE("training gives the same bits on every run with as many threads") {
  const auto trained = [](const Recipe& which) {
    // Enough to share among threads.
    TrainingRun training(with_batch(which, which.model == "gpt" ? 18 : 130));
    CHECK(training.run(3).item<float>() > 0);  // So no NaN.
    return training.snapshot();
  };
  for (const int count : {1, 2}) {
    const Threads threads(count);
    for (const Recipe& which : kCases) {
      INFO(which.model, ", ", which.style, ", threads: ", count);
      CHECK(trained(which) == trained(which));
    }
  }
}
