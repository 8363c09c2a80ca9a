// What a compiled call that finds its device full leaves in the tensors that it writes to.
#include "tests/ops/training_support.h"
#include "tests/support/refusal.h"
#include "tests/support/running.h"

namespace {

using namespace testing;

// One op on values from the pool, which it may write to or add to. Values stay small integers.
void random_op(Dice& dice, Tensors& pool, const Tensor& weight) {
  const auto pick = [&] { return pool[dice.below(std::ssize(pool))]; };
  const Tensor a = pick(), b = pick();
  switch (dice.below(10)) {
    case 0: a += b; break;
    case 1: a.copy_(b); break;
    case 2: a -= sign(b) + 1; break;
    case 3: a += sign(matmul(b, weight)); break;
    case 4: pool.push_back(a * 2); break;
    case 5: pool.push_back(maximum(a, b)); break;
    case 6: pool.push_back(a - amin(b, dice.below(2), true)); break;
    case 7: pool.push_back(sign(cumsum(a, 1))); break;
    case 8: pool.push_back(a.clone()); break;
    default: pool[0] = b;  // That may drop a tensor that the call was given.
  }
}

TEST_SUITE_BEGIN("compile");

TEST_CASE("wherever memory is refused, each tensor is left as some op of eager code left it") {
  const DeviceMesh mesh = cpu_mesh({{"dp", 2}});
  for (uint64_t seed = 0; seed < 60; ++seed) {
    const DeviceMapping on =
        seed % 3 == 0 ? DeviceMapping(cpu()) : DeviceMapping(mesh, {Sharded{0}});
    const Shape shape{seed % 3 == 1 ? 3 : 130, 64};  // Three rows make shards that are no team.
    const Tensor weight = ones({64, 64}, {.on = on.mesh()});
    Tensors kept, pool;
    const auto start = [&] {
      kept = {full(shape, 1.0, {.on = on}), full(shape, -2.0, {.on = on})};
      pool = {full(shape, 3.0, {.on = on}), kept[0], kept[1]};  // The program may drop the first.
    };
    const auto program = [&](const std::function<void()>& after_op) {
      Dice dice(seed);
      for (int i = 0; i < 8; ++i) {
        after_op();
        random_op(dice, pool, weight);
      }
      after_op();
      return Tensors{std::exchange(pool, {}).back()};
    };
    std::array<std::vector<Numbers>, 2> states;
    start();
    const Tensor wanted = program([&] {
      for (size_t i = 0; i < 2; ++i) states[i].push_back(kept[i].to_vector<double>());
    })[0];

    const Compiled compiled = compile([&](const Tensors& /*in*/) { return program([] {}); });
    for (int64_t trial = 0; trial == 0 || Refusal::left < 0; ++trial) {
      INFO("seed ", seed, ", trial ", trial);
      start();
      Tensors results;
      try {
        const Refusal refusal(trial / 2, trial % 2 == 0);
        results = compiled();
      } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): either end is right.
      }
      if (!results.empty()) CHECK_VALUES(results[0], wanted, 0);
      for (size_t i = 0; i < 2; ++i) {
        const std::span allowed = std::span(states[i]).last(results.empty() ? states[i].size() : 1);
        CHECK(std::ranges::count(allowed, kept[i].to_vector<double>()) > 0);
      }
    }
  }
}

TEST_CASE("a full device leaves the target of a fused product all old or all new") {
  const Threads threads(2);
  const Device device = cpu(5);
  const Tensor rows = ones({512, 512}, {.on = device}), x = ones({512, 32}, {.on = device});
  int failures = 0;
  for (int64_t room = 0; room <= 160 << 10; room += 16 << 10) {
    const Tensor w = zeros({512, 32}, {.on = device});
    const auto update = [&](const Tensors& /*in*/) {
      w -= matmul(transpose(rows, 0, 1), x);
      return Tensors{};
    };
    double expected = -512;
    try {
      const MemoryLimit limit(device, room);
      compile(update)();
    } catch (const OutOfMemory&) {
      expected = 0;
      ++failures;
    }
    CHECK_VALUES(w, Numbers(w.numel(), expected));
  }
  CHECK((failures > 0 && failures < 11));
}

TEST_CASE("working memory that is refused halfway leaves no tensor half written") {
  const Threads threads(1);
  const Tensor x = ones({1536, 4}), weight = ones({2048, 4}), strided = ones({2048, 2})(Slice{}, 0);
  const Tensor huge = x.clone(), signs = tensor({1.0F, 1.0F, -1.0F, 0.0F}) * weight;
  huge(Slice{1200, 1201}).fill_(3e38);  // Only that part of the product is made again in float64.
  const std::vector<std::function<void(const Tensor&)>> updates{
      [&](const Tensor& total) { total += linear(x, weight, strided); },
      [&](const Tensor& total) { total.copy_(clamp(linear(huge, signs), 0, 1) + 1); },
      [&](const Tensor& total) { total += layer_norm(total, {2048}, strided, strided); }};
  for (const auto& update : updates) {
    for (int64_t allowed = 0; allowed == 0 || (Refusal::left < 0 && allowed < 8); ++allowed) {
      const Tensor total = zeros({1536, 2048});
      const Compiled function = compile([&](const Tensors& /*in*/) {
        update(total);
        return Tensors{};
      });
      bool has_failed = false;
      try {
        const Refusal refusal(allowed, false);
        function();
      } catch (const OutOfMemory&) {
        has_failed = true;
      }
      CAPTURE(allowed);
      CHECK(sum(ne(total, 0)).item<int64_t>() == (has_failed ? 0 : total.numel()));
    }
  }
}

TEST_CASE("a full device leaves all the shards of a tensor old, or all new") {
  const DeviceMesh mesh = cpu_mesh({{"dp", 2}});
  const DeviceMapping by_rows(mesh, {Sharded{0}});
  const Tensor x = ones({257, 8}, {.on = by_rows}), weight = ones({8, 256}, {.on = mesh});
  const std::vector<std::function<Tensors(const Tensors&)>> updates{
      [&](const Tensors& in) { return Tensors{in[0] += matmul(x, weight)}; },
      [](const Tensors& in) { return Tensors{sum(in[0] += 1, 0)}; },
      [](const Tensors& in) {
        const Tensor before = in[0] * 2;
        in[0] += 1;
        return Tensors{cumsum(before, 1)};
      },
      [](const Tensors& in) { return Tensors{exp(in[0] += in[0] * 2 + 1)}; }};
  for (size_t i = 0; i < updates.size(); ++i) {
    for (const int64_t room : {0, 1000, 140'000, 270'000}) {
      CAPTURE(i);
      CAPTURE(room);
      const Tensor total = zeros({257, 256}, {.on = by_rows});
      std::optional<Profiler> profiler;  // It runs one shard at a time.
      if (room % 10'000 == 0) profiler.emplace();
      try {
        const MemoryLimit limit(cpu(1), room);
        compile(updates[i])({total});
      } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): either end is right.
      }
      CHECK_VALUES(amin(total), amax(total));
    }
  }
}

TEST_CASE("writes have happened if a later kernel finds no working memory") {
  const Device device = cpu(5);
  const Tensor total = zeros({1024, 128}, {.on = device});
  const Tensor halves = ones({128, 128}, {.dtype = DType::bfloat16, .on = device});
  const Compiled multiply = compile([&](const Tensors& /*in*/) {
    total += 1;
    const Tensor product = matmul(halves, halves);
    total *= 3;
    return Tensors{product};
  });
  const Compiled add_up =
      compile([&](const Tensors& /*in*/) { return Tensors{sum(total += 1, 0)}; });
  {
    const MemoryLimit limit(device, 40'000);
    CHECK_ERROR(OutOfMemory, multiply(), "matmul: ");
  }
  {
    const MemoryLimit limit(device, 1000);
    CHECK_ERROR(OutOfMemory, add_up(), "sum: ");
  }
  CHECK_VALUES(total, Numbers(total.numel(), 2));
}

TEST_CASE("after an error that could not be thrown at once, no old value is read") {
  const Device device = cpu(5);
  const Tensor large = ones({1 << 16}, {.on = device}), count = zeros({}, {.on = device});
  double seen = -1;
  const Compiled function = compile([&](const Tensors& /*in*/) {
    const Tensor sums = cumsum(large, 0);
    count += 1;
    std::ignore = memory_stats(device);
    seen = count.item<double>();
    return Tensors{sums};
  });
  const MemoryLimit limit(device, 1000);
  CHECK_ERROR(OutOfMemory, function(), "cumsum: ");
  CHECK(seen == -1);
}

TEST_CASE("a failed call leaves a tensor's exposed shards, and its history, as they were") {
  const Device device = cpu(5);
  const Tensor large = ones({1 << 16}, {.on = device});
  const auto fails_before = [&](const std::function<Tensor()>& body) {
    const MemoryLimit limit(device, 1000);
    const auto function = [&](const Tensors& /*in*/) { return Tensors{cumsum(large, 0), body()}; };
    CHECK_ERROR(OutOfMemory, compile(function)(), "cumsum: ");
  };
  const Tensor split = zeros({2}, {.on = DeviceMapping(cpu_mesh({{"dp", 2}}), {Sharded{0}})});
  std::ignore = split.local(0).at<const float>(0);
  fails_before([&] {
    Tensor read = split.local(1) * 2;
    split += 1;
    return read;
  });
  CHECK_VALUES(split, {0, 0});

  const Tensor weight = ones({2}, {.requires_grad = true}), hidden = weight + 0;
  fails_before([&] { return hidden *= 3; });
  sum(hidden).backward();
  CHECK_VALUES(hidden, {1, 1});
  CHECK_VALUES(weight.grad(), {1, 1});
}

TEST_CASE("wherever memory is refused, a pipeline leaves whole gradients or none") {
  const DeviceMesh mesh = cpu_mesh({{"pp", 2}, {"dp", 2}});
  const DeviceMesh first = submesh(mesh, "pp", 0), second = submesh(mesh, "pp", 1);
  const Tensor weight = ones({6, 6}, {.on = first, .requires_grad = true});
  const Tensor last = ones({6, 6}, {.on = second, .requires_grad = true}), x = ones({12, 6});
  const std::vector<Stage> stages{{DeviceMapping(first, {Sharded{0}}),
                                   [&](const Tensors& /*previous*/, const Tensors& batch) {
                                     return Tensors{linear(batch[0], weight)};
                                   }},
                                  {second, [&](const Tensors& previous, const Tensors& /*batch*/) {
                                     return Tensors{sum(linear(previous[0], last)), full({}, 4.0)};
                                   }}};
  const Compiled step =
      compile([&](const Tensors& in) { return Tensors{pipeline_backward(stages, in, 3)}; });
  for (int64_t allowed = 0; allowed == 0 || Refusal::left < 0; ++allowed) {
    CAPTURE(allowed);
    weight.set_grad({});
    last.set_grad({});
    try {
      const Refusal refusal(allowed, true);
      step({x});
    } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): either end is right.
    }
    if (weight.grad().defined()) CHECK_VALUES(weight.grad(), Numbers(36, 6));
  }
  CHECK(weight.grad().defined());
}

TEST_CASE("an optimizer that makes new state on a mesh does not hold all of it at once") {
  const DeviceMesh mesh = cpu_mesh({{"dp", 2}});
  Tensors weights, means;
  for (int i = 0; i < 24; ++i) {
    for (Tensors* list : {&weights, &means}) list->push_back(ones({128, 128}, {.on = mesh}));
  }
  const int64_t before = memory_stats(cpu(1)).live_bytes;
  reset_peak_memory(cpu(1));
  compile([&](const Tensors& /*in*/) {
    for (size_t i = 0; i < weights.size(); ++i) {
      weights[i] *= 0.5;
      means[i] = means[i] * 0.5 + 1;
      weights[i] -= means[i];
    }
    return Tensors{};
  })();
  CHECK(memory_stats(cpu(1)).peak_bytes - before <= int64_t{2} * 128 * 128 * 4);
  CHECK_VALUES(weights.back(), Numbers(weights.back().numel(), -1));
}

TEST_SUITE_END();

}  // namespace
