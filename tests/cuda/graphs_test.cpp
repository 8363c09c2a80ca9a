// What only the stand-in can show of compiled functions: their graphs, and what NVRTC is asked.
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <regex>
#include <thread>

#include "backends/cuda/context.h"
#include "tests/cuda/stand_in/hooks.h"
#include "tests/cuda/training.h"

using namespace testing;
using stand_in::calls;

namespace {

// The kernels and library calls that `step` launches one by one, once it has been called a few
// times.
int64_t outside_graphs(const std::function<void()>& step) {
  for (int i = 0; i < 5; ++i) step();
  const int64_t captures = calls("cudaStreamBeginCapture"), graphs = calls("cudaGraphLaunch");
  const std::vector<stand_in::Cost> costs = stand_in::costs_of(step);
  CHECK_EQ(calls("cudaStreamBeginCapture"), captures);
  CHECK_GT(calls("cudaGraphLaunch"), graphs);
  return std::ranges::count_if(costs, [](const stand_in::Cost& cost) {
    return !cost.in_graph && (cost.name == nullptr || std::string_view(cost.name) != "copy");
  });
}

// x + count, by `count` launches.
Compiled counting(int count) {
  return compile([count](const Tensors& in) {
    Tensor y = in[0];
    for (int i = 0; i < count / 2; ++i) y = cumsum(y + 2, 1);
    return Tensors{y};
  });
}

Compiled chain() {
  return compile([](const Tensors& in) { return Tensors{relu(in[0] * 3 - 4)}; });
}

}  // namespace

TEST_SUITE_BEGIN("graphs");

TEST_CASE("a training step becomes graphs, though its draws and Adam's numbers change") {
  Training training(on_gpus("dp=1", "none"), DType::bfloat16);
  const Compiled step = compile([&](const Tensors&) { return Tensors{training.step()}; });
  const int64_t outside = outside_graphs([&] { step(); });
  CHECK_GT(step.counts().launched, 100);
  CHECK_LT(outside, 8);  // Each of its two plans may end in a stretch that is too short for one.
}

TEST_CASE("collectives run between graphs") {
  Training training(on_gpus("dp=2", "fsdp"));
  const Compiled step = compile([&](const Tensors&) { return Tensors{training.step()}; });
  const int64_t outside = outside_graphs([&] { step(); });
  CHECK_LT(outside, step.counts().launched / 2);
}

TEST_CASE("every family of kernels repeats its arguments to the byte") {
  const Tensor images = leaf(randn({2, 8, 6, 6}, {.on = gpu()})),
               filters = leaf(randn({8, 8, 3, 3}, {.on = gpu()}));
  double number = 1;
  const Compiled step = compile([&](const Tensors&) {
    Tensors results;
    for (const DType dtype : {DType::float64, DType::bfloat16}) {
      const Tensor x = conv2d(images.to(dtype), filters.to(dtype), {}, {.padding = 1});
      const Tensor pooled = cat({max_pool2d(x, 2), avg_pool2d(x, 2)}, 1);
      const Tensor q = narrow(softmax(reshape(x, {2, 1, 8, 36}) * ++number, -1), 3, 0, 16).clone();
      results.insert(results.end(),
                     {argmax(pooled, 1), topk(pooled, 2).values, layer_norm(pooled, {3}),
                      scaled_dot_product_attention(q, q, q, {.causal = true})});
    }
    return results;
  });
  const NoGradGuard no_grad;
  CHECK_LT(outside_graphs([&] { step(); }), 4);
}

TEST_CASE("cuBLASLt takes GELU, its gradient and the biases' gradients, if it has the kernels") {
  manual_seed(6);
  nn::Linear up(16, 64), down(64, 32);
  up.to(gpu());
  down.to(gpu());
  optim::AdamW optimizer({up.weight, up.bias, down.weight, down.bias});
  const Tensor x = randn({48, 16}, {.on = gpu()});
  const Tensor grad = randn({48, 32}, {.dtype = DType::bfloat16, .on = gpu()});
  const Compiled step = compile([&](const Tensors&) {
    optimizer.zero_grad();
    const AutocastGuard guard(DType::bfloat16);
    const Tensor y = down(gelu(up(x), Gelu::tanh));
    y.backward(grad);
    return Tensors{y, up.bias.grad(), down.bias.grad()};
  });
  const int64_t with_epilogues = calls("cublasLtMatmul");
  const Tensors wanted = step();
  CHECK_EQ(calls("cublasLtMatmul") - with_epilogues, 5);  // Two forward, and three backward.

  for (int refused = 0; refused < 5; ++refused) {
    stand_in::fail_next("cublasLtMatmulAlgoGetHeuristic", refused);
    const Tensors got = step();
    // A sum has 48 terms, which the separate kernels round to bfloat16 once more.
    for (size_t i = 0; i < got.size(); ++i) CHECK_VALUES(got[i], wanted[i], 3e-2);
  }
}

TEST_CASE("a long plan is several graphs, and the host does not wait for them") {
  const Tensor x = zeros({2, 1}, {.on = gpu()});
  const Compiled add = counting(300);
  CHECK_EQ(outside_graphs([&] { add({x}); }), 0);
  synchronize(gpu());
  const int64_t graphs = calls("cudaGraphLaunch"), waits = stand_in::host_waits();
  const Tensor y = add({x})[0];
  CHECK_EQ(calls("cudaGraphLaunch") - graphs, 3);
  CHECK_EQ(stand_in::host_waits(), waits);
  CHECK_VALUES(y, Numbers(2, 300), 0);
}

TEST_CASE("only so many graphs are kept") {
  const int64_t made = calls("cudaGraphInstantiate"), destroyed = calls("cudaGraphExecDestroy");
  const Compiled add = counting(4);
  for (int rows = 1; rows <= 600; ++rows) {
    const Tensor x = zeros({rows, 1}, {.on = gpu()});
    for (int call = 0; call < 3; ++call) add({x});
  }
  CHECK_GE(calls("cudaGraphInstantiate") - made, 600);
  CHECK_GE(calls("cudaGraphExecDestroy") - destroyed, 600 - 512);
  CHECK_VALUES(add({zeros({1, 1}, {.on = gpu()})})[0], Numbers{4}, 0);
}

TEST_CASE("a plan that cannot be captured runs all the same") {
  int count = 6;
  for (const char* call :
       {"cudaStreamBeginCapture", "launch", "cudaStreamEndCapture", "cudaGraphInstantiate"}) {
    INFO(call);
    const Tensor x = zeros({2, 1}, {.on = gpu()});
    const Compiled add = counting(count += 2);
    add({x});
    const int64_t captures = calls("cudaStreamBeginCapture"), graphs = calls("cudaGraphLaunch");
    stand_in::fail_next(call);
    for (int i = 0; i < 3; ++i) CHECK_VALUES(add({x})[0], Numbers(2, count), 0);
    CHECK_EQ(calls("cudaStreamBeginCapture") - captures, 1);
    CHECK_EQ(calls("cudaGraphLaunch"), graphs);
  }
}

TEST_CASE("a launch that fails is an error of that call, and leaves no result to read") {
  const Tensor x = zeros({2, 1}, {.on = gpu()});
  Tensor escaped;
  const Compiled add = compile([&](const Tensors&) {
    escaped = cumsum(cumsum(cumsum(x + 1, 1), 1), 1);
    return Tensors{};
  });
  for (const char* call : {"launch", "cudaGraphLaunch"}) {
    stand_in::fail_next(call);
    CHECK_ERROR(DeviceError, add(), "aunch failed");
    CHECK_ERROR(ValueError, escaped.to(cpu()), "has no values");
    for (int i = 0; i < 6; ++i) add();
    CHECK_VALUES(escaped, Numbers(2, 1), 0);
  }
}

TEST_CASE("a kernel serves every size, and another GPU finds it on disk") {
  std::string folder = std::filesystem::temp_directory_path() / "shardgrad-kernels-XXXXXX";
  REQUIRE(mkdtemp(folder.data()) != nullptr);
  const Compiled function =
      compile([](const Tensors& in) { return Tensors{abs(square(in[0]) - 7)}; });
  setenv("SHARDGRAD_KERNEL_CACHE", folder.c_str(), 1);
  const int64_t compiled = calls("nvrtcCompileProgram"), loaded = calls("cudaLibraryLoadData");

  stand_in::fail_next("nvrtcCompileProgram");
  CHECK_ERROR(DeviceError, function({ones({8}, {.on = gpu()})}), "NVRTC");
  for (const int index : {0, 1}) {
    for (const int64_t size : {8, 4000}) {
      CHECK_VALUES(function({ones({size}, {.dtype = DType::bfloat16, .on = gpu(index)})})[0],
                   Numbers(size, 6));
    }
  }
  CHECK_EQ(calls("nvrtcCompileProgram") - compiled, 2);
  CHECK_EQ(calls("cudaLibraryLoadData") - loaded, 2);
  unsetenv("SHARDGRAD_KERNEL_CACHE");
  std::filesystem::remove_all(folder);
}

TEST_CASE("the pool's cache makes way for a kernel that finds no room") {
  static_cast<void>(zeros({1 << 20}, {.on = gpu()}));
  stand_in::fail_next("cudaFuncGetAttributes");
  const Compiled function =
      compile([](const Tensors& in) { return Tensors{square(abs(in[0] - 9) + 1)}; });
  CHECK_VALUES(function({floats({1, 2}).to(gpu())})[0], Numbers{81, 64});
  CHECK_LT(memory_stats(gpu()).cached_bytes, 1 << 20);
}

TEST_CASE("cuBLASLt gets no bias that is badly aligned") {
  const Tensor x = ones({16, 16}, {.dtype = DType::bfloat16, .on = gpu()}), all = flatten(x);
  for (const int64_t start : {0, 1}) {
    const int64_t before = calls("cublasLtMatmul");
    CHECK_VALUES(linear(x, x, narrow(all, 0, start, 16)), Numbers(256, 17));
    CHECK_EQ(calls("cublasLtMatmul") - before, start == 0 ? 1 : 0);
  }
}

TEST_CASE("two threads' calls of a library, which share a workspace, never overlap") {
  std::atomic<int> inside = 0, overlaps = 0;
  const auto launch = [&](detail::cuda::Target /*target*/) {
    if (inside++ > 0) ++overlaps;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    --inside;
  };
  const auto submit_many = [&] {
    for (int i = 0; i < 50; ++i) detail::cuda::Context::of(0).submit({.run = launch});
  };
  synchronize(gpu());
  std::thread other(submit_many);
  submit_many();
  other.join();
  CHECK_EQ(overlaps.load(), 0);
}

TEST_CASE("NVRTC gives aligned rows 16-byte accesses, and no local memory") {
  chain()({ones({4}, {.on = gpu()})});  // The first use of NVRTC has a trial too.
  setenv("SHARDGRAD_KERNEL_CACHE", "", 1);
  for (const int64_t width : {1536, 1535}) {
    const Tensor whole = ones({4, 1536}, {.dtype = DType::float16, .on = gpu()});
    const Tensor x = narrow(whole, 1, 0, width);
    const int64_t compiled = calls("nvrtcCompileProgram");
    compile([&](const Tensors&) {
      const Tensor out = cumsum(whole, 1);
      narrow(out, 1, 0, width).copy_(layer_norm(x * x, {width}));
      return Tensors{out};
    })();
    REQUIRE_EQ(calls("nvrtcCompileProgram") - compiled, 1);
    const std::string ptx = stand_in::last_ptx();
    for (const std::string access : {"ld", "st"}) {
      CHECK(std::regex_search(ptx, std::regex(access + R"(\.global\.v4\.[bu]32)")));
    }
    CHECK_EQ(ptx.find(".local"), std::string::npos);
  }
  unsetenv("SHARDGRAD_KERNEL_CACHE");
}

TEST_SUITE_END();

// It needs a process of its own.
TEST_CASE("without NVRTC, the kernels run unfused" * doctest::skip()) {
  stand_in::hide_nvrtc();
  const Tensor x = floats({1, 2, 3}).to(gpu());
  CHECK_VALUES(relu(x * 3 - 4), Numbers{0, 2, 5});
  CHECK_EQ(calls("dlopen"), 0);

  const Compiled function = chain();
  CHECK_VALUES(function({x})[0], Numbers{0, 2, 5});
  CHECK_EQ(calls("dlopen"), 1);
  CHECK_EQ(function.counts().launched, 3);
  const Compiled add = counting(4);
  const Tensor column = zeros({2, 1}, {.on = gpu()});
  CHECK_EQ(outside_graphs([&] { add({column}); }), 0);
}
