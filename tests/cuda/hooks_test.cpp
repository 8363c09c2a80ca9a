// What only the stand-in can show: the calls that the back end makes, and how it takes failures.
#include "tests/cuda/stand_in/hooks.h"

#include <shardgrad/backends/gpu.h>

#include "tests/cuda/training.h"

using namespace testing;
using stand_in::calls;

namespace {

// After each test, every gap between allocations must still be whole.
struct GapChecker : doctest::IReporter {
  explicit GapChecker(const doctest::ContextOptions& /*options*/) {}
  void test_case_end(const doctest::CurrentTestCaseStats& /*stats*/) override {
    stand_in::check_gaps();
  }

  void report_query(const doctest::QueryData& /*query*/) override {}
  void test_run_start() override {}
  void test_run_end(const doctest::TestRunStats& /*stats*/) override {}
  void test_case_start(const doctest::TestCaseData& /*test*/) override {}
  void test_case_reenter(const doctest::TestCaseData& /*test*/) override {}
  void test_case_exception(const doctest::TestCaseException& /*exception*/) override {}
  void subcase_start(const doctest::SubcaseSignature& /*subcase*/) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData& /*check*/) override {}
  void log_message(const doctest::MessageData& /*message*/) override {}
  void test_case_skipped(const doctest::TestCaseData& /*test*/) override {}
};

}  // namespace

REGISTER_LISTENER("gaps", 1, GapChecker);

TEST_SUITE_BEGIN("calls");

TEST_CASE("the styles use NCCL between GPUs, and not within one") {
  const auto calls_in_a_step = [](const char* function, const examples::Parallelism& parallelism) {
    Training training(parallelism);
    const int64_t before = calls(function);
    (void)training.find_gradients();
    return calls(function) - before;
  };
  CHECK_GT(calls_in_a_step("ncclAllReduce", on_gpus("dp=2", "data")), 0);
  CHECK_GT(calls_in_a_step("ncclAllReduce", on_gpus("tp=2", "tensor")), 0);
  CHECK_GT(calls_in_a_step("ncclAllGather", on_gpus("dp=2", "fsdp")), 0);
  CHECK_GT(calls_in_a_step("ncclReduceScatter", on_gpus("dp=2", "fsdp")), 0);
  CHECK_EQ(calls_in_a_step("ncclGroupEnd", on_gpus("dp=2", "fsdp", 1)), 0);
}

TEST_CASE("a training step neither waits for the GPU nor allocates") {
  for (const auto& parallelism :
       {on_gpus("dp=1", "none"), on_gpus("dp=2", "data"), on_gpus("dp=2,tp=2", "fsdp,tensor")}) {
    INFO(to_string(parallelism.batch_mapping()));
    Training training(parallelism, DType::bfloat16);
    (void)training.losses(2);
    const int64_t waits = stand_in::host_waits(), allocations = calls("cudaMalloc");
    const Tensor loss = training.find_gradients();
    training.update();
    CHECK_EQ(stand_in::host_waits(), waits);
    CHECK_EQ(calls("cudaMalloc"), allocations);
    CHECK(std::isfinite(loss.item<double>()));
    CHECK_GT(stand_in::host_waits(), waits);
  }
}

TEST_CASE("an upload does not wait for the GPU") {
  const Tensor batch = ones({64, 64});
  CHECK_EQ(sum(batch.to(gpu())).item<double>(), 4096);
  const int64_t waits = stand_in::host_waits();
  const Tensor total = sum(batch.to(gpu()) + batch.to(gpu()));
  CHECK_EQ(stand_in::host_waits(), waits);
  CHECK_EQ(total.item<double>(), 8192);
}

TEST_CASE("AdamW updates all of a model's parameters in one launch") {
  Training training(on_gpus("dp=1", "none"));
  (void)training.losses(1);
  (void)training.find_gradients();
  synchronize(gpu());
  const int64_t launches = calls("launch");
  training.update();
  synchronize(gpu());
  CHECK_EQ(calls("launch") - launches, 1);
}

TEST_CASE("a linear layer is one call, with no copies, whichever way its operands lie") {
  const Tensor x = ones({8, 16}, {.on = gpu()}), bias = ones({8}, {.on = gpu()});
  const Tensor y = transpose(ones({16, 8}, {.on = gpu()}), 0, 1);
  const int64_t launches = calls("launch"), products = calls("cublasLtMatmul");
  const Tensors results{linear(x, x, bias), linear(x, y, bias), linear(y, x, bias)};
  CHECK_EQ(calls("launch"), launches);
  CHECK_EQ(calls("cublasLtMatmul") - products, 3);
  for (const Tensor& result : results) CHECK_VALUES(result, Numbers(64, 17));
}

TEST_CASE("a bias is still added where cuBLASLt has no algorithm") {
  stand_in::fail_next("cublasLtMatmulAlgoGetHeuristic");
  const TensorOptions options{.on = gpu()};
  CHECK_VALUES(linear(ones({3, 11}, options), ones({13, 11}, options), ones({13}, options)),
               Numbers(39, 12));
  stand_in::fail_next("");
}

TEST_CASE("products use TF32 while it is allowed") {
  const Tensor x = full({4, 4}, 1 + 0x1p-12, {.on = gpu()}), identity = eye(4, {.on = gpu()});
  set_gpu_tf32(true);
  CHECK_VALUES(matmul(x, identity), Numbers(16, 1), 0);
  set_gpu_tf32(false);
  CHECK_VALUES(matmul(x, identity), x, 0);
}

TEST_CASE("a full GPU gives up its cached memory before it reports OutOfMemory") {
  constexpr int64_t kMebibyte = 1 << 20;
  const TensorOptions bytes{.dtype = DType::uint8, .on = gpu()};
  release_cached_memory(gpu());
  stand_in::set_capacity(0, stand_in::allocated_bytes(0) + 3 * kMebibyte);
  {
    const Tensor first = ones({2 * kMebibyte}, bytes);
    CHECK_ERROR(OutOfMemory, ones({3 * kMebibyte / 2}, bytes));
    CHECK_EQ(first(-1).item<int>(), 1);
  }
  CHECK_EQ(ones({3 * kMebibyte / 2}, bytes)(-1).item<int>(), 1);
  stand_in::set_capacity(0, stand_in::kDefaultCapacity);
}

TEST_CASE("a failing call is a DeviceError, and later work is right") {
  const auto work = [] {
    const Tensor x = ones({4, 4}).to(gpu());
    return sum(linear(matmul(x, x).to(gpu(1)), x.to(gpu(1)), x(0).to(gpu(1)))).item<double>();
  };
  REQUIRE_EQ(work(), 272);
  for (const char* function :
       {"launch", "cudaMemcpyAsync", "cudaEventRecord", "cudaStreamWaitEvent",
        "cublasGemmStridedBatchedEx_64", "cublasLtMatmul"}) {
    INFO(std::string(function));
    stand_in::fail_next(function);
    CHECK_ERROR(DeviceError, work());
    CHECK_EQ(work(), 272);
  }
}

TEST_SUITE_END();
