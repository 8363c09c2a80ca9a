// Estimates against real steps: bytes are exact, and peak memory is within 5%.
#include "ops/hardware_probes.h"
#include "tests/support/estimates.h"
#include "tests/support/running.h"

using namespace testing;
using namespace examples;

namespace {

// As `measure` would find it in one process, but for the rates.
Hardware this_cpu() {
  Hardware hardware = Hardware::a100();
  hardware.is_gpu = false;
  hardware.cores = num_threads();
  hardware.devices_per_machine = hardware.devices_per_process = 64;
  return hardware;
}

void check_against_real(const EstimatedStep& how) {
  check_estimate(how, cpu_mesh(parse_mesh(how.mesh)), this_cpu());
}

}  // namespace

TEST_CASE("estimates have the bytes and the peak memory of real steps") {
  const Threads one(1);
  for (const char* model : {"mlp", "cnn", "gpt"}) {
    check_against_real({model, "dp=1", "data"});
    check_against_real({model, "dp=2", "data"});
    check_against_real({model, "dp=4", "fsdp"});
    check_against_real({model, "dp=2,tp=2", "fsdp,tensor"});
    check_against_real({model, "tp=2", "tensor", true});
    check_against_real({model, "dp=3", "data", false, true});
  }
  check_against_real({"gpt", "tp=4", "sequence"});
  check_against_real({"gpt", "cp=2", "none"});
}

TEST_CASE("kernels on meta take the workspace that the CPU's take") {
  const Threads one(1);
  using Function = std::function<Tensor(const Tensors&)>;
  const auto check = [](const char* name, DType dtype, const std::vector<Shape>& shapes,
                        const Function& function) {
    INFO(std::string(name), " in ", dtype);
    const auto step_on = [&](Device device) -> Step {
      Tensors inputs;
      for (const Shape& shape : shapes) {
        inputs.push_back(rand(shape, {.dtype = dtype, .on = device, .requires_grad = true}));
      }
      return [=] {
        const Tensor y = function(inputs);
        static_cast<void>(grad({y}, inputs, {y.detach()}));
      };
    };
    const int64_t before = memory_stats(cpu(1)).live_bytes;
    const int64_t peak = real_peak(step_on(cpu(1)), cpu(1), before);
    CHECK_EQ(estimate(step_on(meta(1)), this_cpu()).peak_bytes,
             doctest::Approx(peak).epsilon(0.05));
  };
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    check("linear", dtype, {{48, 40}, {56, 40}},
          [](const Tensors& in) { return linear(in[0], in[1]); });
    check("a long batch", dtype, {{600, 64}, {64, 64}},
          [](const Tensors& in) { return linear(in[0], in[1]); });
    check("one column", dtype, {{200, 300}, {300, 1}},
          [](const Tensors& in) { return matmul(in[0], in[1]); });
    check("attention", dtype, {{1, 2, 64, 8}}, [](const Tensors& in) {
      return scaled_dot_product_attention(in[0], in[0], in[0], {.causal = true});
    });
    check("layer_norm", dtype, {{256, 64}, {64}},
          [](const Tensors& in) { return layer_norm(in[0], {64}, in[1]); });
    check("Winograd", dtype, {{2, 32, 10, 10}, {32, 32, 3, 3}},
          [](const Tensors& in) { return conv2d(in[0], in[1], {}, {.padding = 1}); });
    check("strides", dtype, {{2, 8, 20, 20}, {16, 8, 3, 3}},
          [](const Tensors& in) { return conv2d(in[0], in[1], {}, {.stride = 2, .padding = 1}); });
    check("max_pool2d", dtype, {{2, 8, 20, 20}},
          [](const Tensors& in) { return max_pool2d(in[0], 2); });
  }
}

TEST_CASE("measuring a CPU mesh gives hardware that estimates accept, and disturbs nothing") {
  manual_seed(1);
  const Tensor first_draw = rand({4});
  manual_seed(1);
  const int64_t before = memory_stats(cpu()).live_bytes;
  const CollectiveLog log;
  const Hardware hardware = [] {
    const NoGradGuard no_grad;
    return detail::measure_hardware(line(2), detail::hardware_probes, 0, 1);
  }();
  CHECK_EQ(memory_stats(cpu()).live_bytes, before);
  CHECK(log.records().empty());
  CHECK_VALUES(rand({4}), first_draw, 0);
  CHECK_FALSE(hardware.is_gpu);
  CHECK_EQ(hardware.cores, num_threads());
  CHECK_GE(hardware.devices_per_process, 2);
  CHECK_GT(estimate(training_step({"mlp", "", "data"}, meta_mesh({{"dp", 2}})), hardware).seconds,
           0);
  CHECK_ERROR(ValueError, Hardware::measure(meta_mesh({{"dp", 2}})), "meta");
}
