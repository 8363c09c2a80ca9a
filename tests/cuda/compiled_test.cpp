// Compiled functions on a GPU, called often enough to run as graphs.
#include <algorithm>
#include <cstdlib>
#include <future>
#include <thread>

#include "tests/cuda/training.h"
#include "tests/ops/sweep.h"
#include "tests/ops/training_support.h"
#include "tests/support/refusal.h"

using namespace testing;

namespace {

// Several kernels that do not fuse, with a number in each kind of kernel that takes one.
Tensor several_kernels(const Tensor& x, double number) {
  const Tensor y = cumsum(x * number, 0);
  const Tensor whole = cumsum(y.to(DType::int64), 0) + static_cast<int64_t>(number);
  return cumsum((cumsum(whole, 0).to(DType::float32) + number) * x, 0) +
         rand(x.shape(), {.on = x.mapping()});
}

}  // namespace

TEST_SUITE_BEGIN("compiled");

TEST_CASE("training has eager's losses") {
  const auto check = [](const examples::Parallelism& parallelism, std::optional<DType> autocast) {
    constexpr int kSteps = 6;
    const Tensor wanted = Training(parallelism, autocast).losses(kSteps);
    CHECK_VALUES(Training(parallelism, autocast).losses(kSteps, true), wanted,
                 autocast ? 2e-3 : 1e-5);
  };
  check(on_gpus("dp=1", "none"), DType::bfloat16);
  check(on_gpus("dp=2", "fsdp"), {});
}

// Each op needs kernels of its own, so one run takes one in 64: SHARDGRAD_OP_SAMPLE says which.
TEST_CASE("ops give eager's answers between two others") {
  constexpr size_t kSamples = 64;
  const char* const sample = std::getenv("SHARDGRAD_OP_SAMPLE");
  std::vector<OpCase> cases;
  for (size_t i = sample == nullptr ? 0 : std::stoul(sample); i < op_cases().size();
       i += kSamples) {
    cases.push_back(op_cases()[i]);
  }
  const auto check = [](const Function& op, const Tensors& inputs, Dice& dice) {
    const auto scaled = [](double by) {
      return [by](const Tensor& x) { return is_float(x) ? x * by : x; };
    };
    const auto chain = [&](const Tensors& x) { return scaled(2)(op(changed(x, scaled(2)))); };
    const auto both_ways = [&](const Tensors& x) { return evaluate(chain, x, std::identity()); };
    const DType dtype = dice.below(2) == 0 ? DType::float32 : DType::bfloat16;
    const Tensors x = changed(inputs, [&](const Tensor& input) {
      return to_floats_of(dtype)(scaled(0.5)(input)).to(gpu());
    });
    check_same(compile(both_ways)(x), both_ways(x), dtype == DType::float32 ? 1e-5 : 0x1p-7);
  };
  for_each_op(check, cases);
}

TEST_CASE("numbers, draws and inputs may change, while the host runs ahead") {
  const std::array inputs{arange(40).to(DType::float32).to(gpu()), ones({40}, {.on = gpu()})};
  const auto run = [&](bool compiled) {
    manual_seed(3);
    const Tensor results = zeros({12, 40}, {.on = gpu()});
    double number = 0;
    std::function<Tensors(const Tensors&)> function = [&](const Tensors& in) {
      return Tensors{several_kernels(in[0], number)};
    };
    if (compiled) function = compile(function);
    for (int call = 0; call < 12; ++call) {
      number = call + 1;
      results(call).copy_(function({inputs[call / 4 % 2]})[0]);
    }
    return results.to(cpu());
  };
  CHECK_VALUES(run(true), run(false), 0);
}

TEST_CASE("a 16-bit layer with GELU has eager's gradients, also when they add up") {
  const auto gradients = [](bool compiled) {
    manual_seed(4);
    nn::Linear up(16, 64), down(64, 32);
    up.to(gpu());
    down.to(gpu());
    const Tensor x = randn({48, 16}, {.on = gpu()}), target = randn({48, 32}, {.on = gpu()});
    std::function<Tensors(const Tensors&)> step = [&](const Tensors&) {
      const Tensor y = [&] {
        const AutocastGuard guard(DType::bfloat16);
        return down(gelu(up(x), Gelu::tanh));
      }();
      mean(y * target, 0).backward(ones({32}, {.on = gpu()}));
      return Tensors{};
    };
    if (compiled) step = compile(step);
    for (int i = 0; i < 2; ++i) step({});
    return Tensors{up.weight.grad(), up.bias.grad(), down.weight.grad(), down.bias.grad()};
  };
  const Tensors got = gradients(true), wanted = gradients(false);
  for (size_t i = 0; i < got.size(); ++i) CHECK_VALUES(got[i], wanted[i], 5e-3);
}

TEST_CASE("bad input is an error of that call, which names the op, and the next call works") {
  const Tensor table = reshape(arange(10).to(DType::float32), {5, 2}).to(gpu());
  const Tensor ids = integers({4, 0}).to(gpu()), divisors = integers({3, 3}).to(gpu());
  const Compiled lookup = compile([&](const Tensors&) {
    const Tensor rest = remainder(cumsum(ids, 0), divisors);
    return Tensors{cumsum(embedding(ids, table), 0), rest};
  });
  for (int round = 0; round < 3; ++round) {
    CHECK_VALUES(lookup()[0], Numbers{8, 9, 8, 10});
    ids(1).fill_(5);
    CHECK_ERROR(IndexError, lookup(),
                "embedding: index 5 is out of range for a dimension of size 5");
    ids(1).fill_(0);
    divisors(0).fill_(0);
    CHECK_ERROR(ValueError, lookup(), "remainder: integer division by zero");
    divisors(0).fill_(3);
  }
}

TEST_CASE(
    "a bad index is the call's error if its kernel cannot wait, or its plan goes on unfused") {
  const Tensor bad = integers({1, 9}).to(gpu()), good = integers({1, 0}).to(gpu());
  const Tensor table = floats({3, 4}).to(gpu());
  const Compiled pick =
      compile([&](const Tensors& in) { return Tensors{index_select(table, 0, in[0])}; });
  {
    const Refusal once(0, false);
    CHECK_ERROR(IndexError, pick({bad}), "index_select: index 9");
  }
  CHECK_VALUES(pick({good})[0], Numbers{4, 3});
  static_cast<void>(table.unsafe_ptr<float>());
  CHECK_ERROR(IndexError, pick({bad}), "index_select: index 9");
  CHECK_VALUES(pick({good})[0], Numbers{4, 3});
}

TEST_CASE("what a plan computed before its GPU was full can be read") {
  const Tensor small = ones({4}, {.on = gpu()}), large = ones({100000}, {.on = gpu()});
  Tensor early, late;
  const Compiled function = compile([&](const Tensors&) {
    early = cumsum(small, 0);
    late = cumsum(large, 0);
    return Tensors{};
  });
  {
    const Refusal from_the_start(0, false);  // So the plan goes on unfused.
    const MemoryLimit limit(gpu(), 10000);
    CHECK_ERROR(OutOfMemory, function(), "cumsum: ");
  }
  CHECK_VALUES(early, Numbers{1, 2, 3, 4});
  CHECK_ERROR(ValueError, late.to(cpu()), "has no values");
}

TEST_CASE("one thread's bad index is no error of another's call") {
  const Tensor table = floats({3, 4}).to(gpu());
  const Compiled pick =
      compile([&](const Tensors& in) { return Tensors{index_select(table, 0, in[0])}; });
  const auto errors_with = [&](int64_t index) {
    const Tensor ids = integers({index}).to(gpu());
    int errors = 0;
    for (int i = 0; i < 500; ++i) {
      try {
        pick({ids});
      } catch (const IndexError&) {
        ++errors;
      }
    }
    return errors;
  };
  auto other = std::async(std::launch::async, errors_with, 9);
  CHECK_EQ(errors_with(1), 0);
  CHECK_EQ(other.get(), 500);
}

TEST_CASE("threads share a GPU, compiled or not") {
  const auto work = [](int thread) {
    double number = 0;
    std::function<Tensors(const Tensors&)> function = [&](const Tensors& in) {
      Tensor y = in[0];
      for (int i = 0; i < 6; ++i) y = cumsum(y + number, 1);
      return Tensors{y};
    };
    if (thread > 0) function = compile(function);
    const Tensor x = zeros({3, 1}, {.on = gpu()});
    bool is_right = true;
    for (int call = 0; call < 60; ++call) {
      number = 100 * thread + call;
      is_right = is_right && mismatch(function({x})[0], Numbers(3, 6 * number), 0).empty();
    }
    return is_right;
  };
  std::array<bool, 3> are_right{};
  {
    std::vector<std::jthread> threads;
    threads.reserve(are_right.size());
    for (int i = 0; i < 3; ++i) threads.emplace_back([&, i] { are_right[i] = work(i); });
  }
  CHECK_EQ(std::ranges::count(are_right, true), 3);
}
