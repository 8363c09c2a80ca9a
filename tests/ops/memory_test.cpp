// What training promises about memory and repeatability, on small forms of the benchmark's models.
#include <cstring>

#include "common/styles.h"
#include "tests/support/tensors.h"

using namespace examples;

namespace {

// Takes one step on a fresh batch, and gives the loss.
using Step = std::function<Tensor()>;

struct Case {
  std::string workload, style;
};

const Case kCases[] = {{"tiny", "none"}, {"mlp", "none"},   {"cnn", "none"},       {"gpt", "none"},
                       {"mlp", "data"},  {"gpt", "tensor"}, {"gpt", "vocabulary"}, {"gpt", "fsdp"}};

class Training {
 public:
  Training(const Case& which, int64_t batch)
      : parallelism_(Parallelism::from_flags("", which.style)) {
    manual_seed(0);
    if (which.workload == "tiny") {
      start(Tiny(), [=] { return Tensors{randn({batch, 16}), randn({batch, 1})}; });
    } else if (which.workload == "gpt") {
      start(Gpt({.vocabulary = 256, .sequence = 32, .width = 64, .layers = 2}),
            [=] { return Tensors{randint(0, 256, {batch, 32}), randint(0, 256, {batch, 32})}; });
    } else {
      const auto draw = [=] { return Tensors{randn({batch, 1, 28, 28}), randint(0, 10, {batch})}; };
      which.workload == "mlp" ? start(Mlp(64), draw) : start(Cnn(8), draw);
    }
  }

  /// Gives the last loss.
  Tensor run(int steps) {
    for (int i = 1; i < steps; ++i) step_();
    return step_().detach();
  }

  Tensors parameters;

 private:
  template <class Model>
  void start(Model made, const std::function<Tensors()>& draw) {
    const auto model = std::make_shared<Model>(std::move(made));
    parallelism_.place(*model);
    parameters = model->parameters();
    step_ = [model, draw, on = parallelism_.batch_mapping(),
             optimizer = std::make_shared<optim::AdamW>(parameters)] {
      optimizer->zero_grad();
      const Tensors batch = draw();
      Tensor loss = model->loss(batch[0].to(on), batch[1].to(on));
      loss.backward();
      optimizer->step();
      return loss;
    };
  }

  Parallelism parallelism_;
  Step step_;
};

struct Threads {
  explicit Threads(int count) { set_num_threads(count); }
  ~Threads() { set_num_threads(before); }
  int before = num_threads();
};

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
    Training training({"mlp", "none"}, 16);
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
  for (const Case& which : kCases) {
    INFO(which.workload, ", ", which.style);
    forget_earlier_use();
    Training training(which, 16);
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
  const auto working_bytes = [](const Case& which, int64_t batch) {
    Training training(which, batch);
    training.run(1);
    for (const Tensor& parameter : training.parameters) parameter.set_grad({});
    forget_earlier_use();
    const int64_t lasting = on_both_devices().live_bytes;
    training.run(1);
    return on_both_devices().peak_bytes - lasting;
  };
  const Threads threads(1);
  for (const Case& which : kCases) {
    INFO(which.workload, ", ", which.style);
    const int64_t batch = which.workload == "gpt" ? 6 : 50;
    const int64_t small = working_bytes(which, batch), large = working_bytes(which, 10 * batch);
    CHECK(large > small);
    CHECK(large <= 11 * small);
  }
}

TEST_CASE("training gives the same bits on every run with as many threads") {
  const auto trained = [](const Case& which) {
    Training training(which, which.workload == "gpt" ? 18 : 130);  // Enough to share among threads.
    std::vector<float> values{training.run(3).item<float>()};
    for (const Tensor& parameter : training.parameters) {
      const std::vector<float> more = parameter.to_vector<float>();
      values.insert(values.end(), more.begin(), more.end());
    }
    return values;
  };
  for (const int count : {1, 2}) {
    const Threads threads(count);
    for (const Case& which : kCases) {
      INFO(which.workload, ", ", which.style, ", threads: ", count);
      const std::vector<float> first = trained(which), second = trained(which);
      REQUIRE(first.size() == second.size());
      CHECK(first[0] > 0);  // The loss, so no NaN.
      CHECK(std::memcmp(first.data(), second.data(), first.size() * sizeof(float)) == 0);
    }
  }
}
