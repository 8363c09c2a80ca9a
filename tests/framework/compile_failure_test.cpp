// Errors and full devices in a compiled function.
#include <future>

#include "tests/framework/trainer.h"
#include "tests/ops/training_support.h"

namespace {

using namespace testing;

TEST_SUITE_BEGIN("compile");

TEST_CASE("a bad index or divisor is thrown by its op, and the function goes no further") {
  Trainer eager, trainer;
  const Compiled step = compile(std::ref(trainer));
  const Tensors good = batch_of(3), bad{good[0], integers({0, 4, 1})};
  CHECK_ERROR(IndexError, step(bad), "cross_entropy: ", "4");
  CHECK_VALUES(step(good)[0], eager(good)[0]);
  CHECK_VALUES(trainer.weights[1], eager.weights[1], 1e-4);

  const Tensor count = zeros({});
  const Compiled careful = compile([&](const Tensors& in) {
    count += 1;
    CHECK_ERROR(IndexError, index_select(in[0], 0, in[0] + 1), "index_select: ");
    CHECK_ERROR(ValueError, remainder(in[0], in[0] * 1), "remainder: ", "division by zero");
    CHECK_ERROR(ValueError, linalg::inv(zeros({2, 2}) * 1), "singular");
    count += 1;
    return Tensors{in[0] + floats({1, 2, 3})};
  });
  CHECK_ERROR(ValueError, careful({integers({0, 1})}), "add: ");
  CHECK_VALUES(count, Numbers{2});
}

TEST_CASE("a full device names the op, and what was not computed cannot be read") {
  const Device device = cpu(5);
  const Tensor column = ones({256, 1}, {.on = device}), kept = zeros({2}, {.on = device});
  Tensor early, late;
  const Compiled function = compile([&](const Tensors& /*in*/) {
    early = sum(column, 0);
    const Tensor large = matmul(column, transpose(column, 0, 1));
    late = softmax(large, 1)(0, Slice{0, 2}) * 256;
    kept += late;
    return Tensors{large};
  });
  const int64_t before = memory_stats(device).live_bytes;
  {
    const MemoryLimit limit(device, 10'000);
    CHECK_ERROR(OutOfMemory, function(), "matmul: ");
  }
  CHECK_VALUES(early, Numbers{256});
  CHECK_VALUES(kept, {0, 0});
  CHECK_ERROR(ValueError, late.to_vector<float>(), "no values");
  CHECK_ERROR(ValueError, late + 1, "add: ", "no values");
  CHECK_ERROR(ValueError, late.at<float>(0), "no values");
  CHECK_ERROR(ValueError, late(0).fill_(3), "no values");
  CHECK_VALUES(late.fill_(3), {3, 3});
  early = late = {};
  CHECK(memory_stats(device).live_bytes == before);

  function();
  CHECK_VALUES(kept, {1, 1});
}

TEST_CASE("training goes on as in eager code after a step that found the device full") {
  const Device device = cpu(5);
  Trainer eager(device), trainer(device);
  const Compiled step = compile(std::ref(trainer));
  const auto on_device = [&](const Tensors& in) {
    return Tensors{in[0].to(device), in[1].to(device)};
  };
  const Tensors large = on_device(batch_of(4096)), small = on_device(batch_of(4));
  for (int round = 0; round < 2; ++round) {
    {
      const MemoryLimit limit(device, 100'000);
      CHECK_ERROR(OutOfMemory, step(large), "linear: ");
    }
    CHECK_VALUES(step(small)[0], eager(small)[0]);
    CHECK_VALUES(trainer.weights[0], eager.weights[0], 1e-5);
  }
}

TEST_CASE("a failed call leaves no gradient, and moves no parameter") {
  const Device device = cpu(5);
  nn::Linear layer(64, 64);
  const Tensor x = ones({64}, {.on = device, .requires_grad = true});
  const Compiled backward = compile([&](const Tensors& /*in*/) {
    sum(x * x).backward();
    return Tensors{};
  });
  const Compiled move = compile([&](const Tensors& /*in*/) {
    layer.to(device);
    return Tensors{};
  });
  const Tensor weight = layer.parameters()[0].detach().clone();
  {
    const MemoryLimit limit(device, 0);
    CHECK_THROWS_AS(backward(), OutOfMemory);
    CHECK_THROWS_AS(move(), OutOfMemory);
  }
  CHECK_VALUES(layer.parameters()[0], weight, 0);
  backward();
  CHECK_VALUES(x.grad(), Numbers(64, 2));
}

TEST_CASE("a full device stops the call at the op whose result finds no room") {
  const Device device = cpu(5);
  const Tensor small = zeros({1000}, {.on = device}), large = ones({1 << 16}, {.on = device});
  const auto fails_in = [&](const char* op, const std::function<Tensors()>& body) {
    const MemoryLimit limit(device, 100'000);
    CHECK_ERROR(OutOfMemory, compile([&](const Tensors& /*in*/) { return body(); })(), op);
  };
  fails_in("cumsum: ", [&] {
    small += 1;
    return Tensors{cumsum(large, 0), small * 2};
  });
  CHECK_VALUES(small, Numbers(1000, 1));
  fails_in("exp: ", [&] {
    large += 1;
    return Tensors{exp(large)};
  });
  CHECK_VALUES(large, Numbers(1 << 16, 2));
  fails_in("sin: ", [&] {
    const Tensor first = sin(large);
    small += 1;
    return Tensors{first, first * 2};
  });
  CHECK_VALUES(small, Numbers(1000, 1));

  Tensor fits;
  fails_in("cos: ", [&] {
    const Tensor part = large(Slice{0, 20'000});
    fits = part * 2;
    small += 1;
    return Tensors{cos(part)};
  });
  CHECK_VALUES(fits, Numbers(20'000, 4));
  CHECK_VALUES(small, Numbers(1000, 2));
}

TEST_CASE("a failed call leaves no gradient that was still to be summed") {
  const DeviceMesh mesh = cpu_mesh({{"dp", 2}});
  const Tensor x = ones({8, 64}, {.on = DeviceMapping(mesh, {Sharded{0}})});
  const Tensor weight = ones({64, 64}, {.on = mesh, .requires_grad = true});
  const auto accumulate = [&] {
    weight.set_grad({});
    const AccumulateGuard guard;
    sum(linear(x, weight)).backward();
  };
  const auto fails = [&](const std::function<Tensors()>& body) {
    const MemoryLimit limit(cpu(1), 4000);
    CHECK_THROWS_AS(compile([&](const Tensors& /*in*/) { return body(); })(), OutOfMemory);
  };
  accumulate();
  fails([&] { return Tensors{weight.grad() * 2}; });
  CHECK_VALUES(weight.grad(), Numbers(weight.numel(), 8));

  const auto pass = [&] {
    sum(linear(x, weight)).backward();
    return Tensors{};
  };
  {
    const AccumulateGuard guard;  // Beside the gradient that is there.
    pass();
  }
  fails(pass);
  CHECK_VALUES(weight.grad(), Numbers(weight.numel(), 16));

  accumulate();
  fails(pass);
  CHECK(!weight.grad().defined());
}

TEST_CASE("a gradient has no values if its pass ran in two plans, and the second failed") {
  const Device device = cpu(5);
  const Tensor x = ones({64, 64}, {.on = device});
  const Tensor weight = ones({64, 64}, {.on = device, .requires_grad = true});
  std::optional<MemoryLimit> limit;
  const Compiled function = compile([&](const Tensors& /*in*/) {
    const Tensors first = custom_op(
        "fill the device", {matmul(x, weight)},
        [](const Tensors& in) { return Tensors{in[0] * 1}; },
        [&](const Tensors& /*in*/, const Tensors& /*out*/, const Tensors& gradients) {
          synchronize(device);  // The other product's part of the gradient is now there.
          limit.emplace(device, 0);
          return Tensors{gradients[0] * cumsum(ones({1024, 64}, {.on = device}), 0)(0)};
        });
    sum(first[0] + matmul(x, weight)).backward();
    return Tensors{};
  });
  CHECK_THROWS_AS(function(), OutOfMemory);
  limit.reset();
  CHECK(!weight.grad().defined());
}

TEST_CASE("a failed call leaves a cache, a loader, a scaler and a copied module as they were") {
  const Device device = cpu(5);
  const Tensor large = ones({1 << 16}, {.on = device});
  const auto fails_before = [&](const std::function<void(const Tensor&)>& body) {
    const Compiled function = compile([&](const Tensors& /*in*/) {
      const Tensor sums = cumsum(large, 0);
      body(sums(0));
      return Tensors{sums};
    });
    const MemoryLimit limit(device, 10'000);
    CHECK_ERROR(OutOfMemory, function(), "cumsum: ");
  };

  const Tensor x = ones({1, 1, 1, 1}, {.on = device});
  for (const int64_t capacity : {1, 8}) {
    nn::KeyValueCache cache(capacity), other;
    cache.append(x * 5, x * 5);
    other.append(x, x);
    fails_before([&](const Tensor& one) { cache.append(x * one, x * one); });
    fails_before([&](const Tensor& /*one*/) { cache = other; });
    CHECK_VALUES(cache.append(x * 6, x * 6).first, {5, 6});
  }

  const Tensor rows = ones({4, 1 << 14});
  data::Loader loader({rows}, {.batch_size = 2, .on = device});
  {
    const MemoryLimit limit(device, 10'000);
    CHECK_THROWS_AS(compile([&](const Tensors& /*in*/) { return *loader.begin(); })(), OutOfMemory);
  }
  CHECK(loader.position() == data::Loader::Position{0, 0});

  nn::Linear layer(4, 4), twin(4, 4);
  const Tensor weight = twin.weight.detach().clone();
  fails_before([&](const Tensor& /*one*/) { nn::make_like(twin, layer); });
  CHECK_VALUES(twin.weight, weight, 0);

  optim::SGD optimizer(layer.parameters(), {.lr = 0.1, .momentum = 0.9});
  optim::SGD copy(layer.parameters(), {.lr = 0.2, .momentum = 0.9});
  optim::GradScaler scaler;
  const std::string state = scaler.state();
  scaler.scale(sum(layer.weight)).backward();
  scaler.step(optimizer);
  fails_before([&](const Tensor& /*one*/) { scaler.update(); });
  CHECK(scaler.state() == state);
  fails_before([&](const Tensor& /*one*/) { copy = optimizer; });
  CHECK(copy.lr() == 0.2);
}

TEST_CASE("a failed pass leaves a graph of recompute that can be used again") {
  const Tensor x = leaf(zeros({1000}));
  const Tensor y =
      sum(recompute([](const Tensors& in) { return Tensors{exp(in[0] * 2)}; }, {x})[0]);
  const Compiled slope =
      compile([&](const Tensors& /*in*/) { return grad({y}, {x}, {}, {.retain_graph = true}); });
  {
    const MemoryLimit limit(cpu(), 100);
    CHECK_THROWS_AS(slope(), OutOfMemory);
  }
  CHECK_VALUES(slope()[0], Numbers(1000, 2));
}

TEST_CASE("tensors that are made of the program's data do not pile up in the queue") {
  const Device device = cpu(5);
  const std::vector<float> batch(1 << 18, 1);  // 1 MiB.
  const Compiled function = compile([&](const Tensors& /*in*/) {
    Tensor total = zeros({}, {.on = device});
    for (int i = 0; i < 32; ++i) total = total + mean(tensor(batch, {1 << 18}, {.on = device}));
    return Tensors{total};
  });
  const int64_t before = memory_stats(device).live_bytes;
  reset_peak_memory(device);
  CHECK_VALUES(function()[0], Numbers{32});
  CHECK(memory_stats(device).peak_bytes - before < 6 << 20);
  const MemoryLimit limit(device, 3 << 19);
  CHECK_VALUES(function()[0], Numbers{32});
}

TEST_CASE("a destructor may restore a limit, though that runs a queue that fails") {
  const Compiled function = compile([](const Tensors& /*in*/) {
    const MemoryLimit limit(cpu(5), 0);
    return Tensors{ones({4}, {.on = cpu(5)})};
  });
  CHECK_ERROR(OutOfMemory, function(), "ones: ");
}

TEST_CASE("an error that another thread meets in the queue is thrown by the call too") {
  const Device device = cpu(5);
  const MemoryLimit limit(device, 1000);
  const Compiled function = compile([&](const Tensors& /*in*/) {
    const Tensor large = ones({1000}, {.on = device});
    auto reader = std::async(std::launch::async, [&] { return large.to_vector<float>(); });
    CHECK_ERROR(ValueError, reader.get(), "no values");
    return Tensors{};
  });
  CHECK_ERROR(OutOfMemory, function(), "ones: ");
}

TEST_SUITE_END();

}  // namespace
