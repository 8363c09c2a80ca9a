// An op of one's own: a running sum that decays, at a learnt rate for each channel.
//
//   y[b][t][d] = x[b][t][d] + decay[d] * y[b][t - 1][d]
//
// In ordinary ops that is two kernels for each time step. Here it is one in all, and its rule lets
// it be split by batch and by channel. own_op_gpu runs the kernel in own_op.cu instead.
#include <shardgrad/shardgrad.h>

#include <cstdio>

using namespace shardgrad;

void decaying_sum_on_gpu(const KernelContext& shard);

namespace {

void decaying_sum_on_cpu(const KernelContext& shard) {
  const Shape shape = shard.input(0).spec().shape;
  const int64_t steps = shape[1];
  const int64_t channels = shape[2];
  const auto* x = static_cast<const float*>(shard.input(0).data());
  const auto* decay = static_cast<const float*>(shard.input(1).data());
  auto* y = static_cast<float*>(shard.output(0).data());
  for (int64_t row = 0; row < shape[0] * steps; ++row) {
    for (int64_t d = 0; d < channels; ++d) {
      const int64_t at = row * channels + d;
      y[at] = x[at] + (row % steps == 0 ? 0 : decay[d] * y[at - channels]);
    }
  }
}

Tensors decaying_sum_backward(const Tensors& inputs, const Tensors& outputs, const Tensors& grads);

const Op& decaying_sum_op() {
  static const Op op = define_op({.name = "decaying_sum",
                                  .rule = "btd,d->btd; whole t",
                                  .cpu = decaying_sum_on_cpu,
#ifdef EXAMPLES_HAVE_CUDA
                                  .cuda = decaying_sum_on_gpu,
#endif
                                  .backward = decaying_sum_backward});
  return op;
}

// The kernels know only float32.
Tensor decaying_sum(const Tensor& x, const Tensor& decay) {
  return decaying_sum_op()({x.to(DType::float32), decay.to(DType::float32)})[0];
}

// The gradient of x is the same sum, taken backwards in time.
Tensors decaying_sum_backward(const Tensors& inputs, const Tensors& outputs, const Tensors& grads) {
  const Tensor x_grad = flip(decaying_sum(flip(grads[0], 1), inputs[1]), 1);
  return {x_grad, sum(x_grad(Slice{}, Slice{1}) * outputs[0](Slice{}, Slice{0, -1}), {0, 1})};
}

// Finds the rates from examples of what they do, and returns the largest error.
double learn_rates(const DeviceMesh& mesh) {
  const DeviceMapping by_channel = DeviceMapping::from_spec(mesh, {"tp"});
  const DeviceMapping by_both = DeviceMapping::from_spec(mesh, {"dp", {}, "tp"});
  const Tensor rates = linspace(0.1, 0.8, 8, {.on = by_channel});
  const Tensor decay = zeros({8}, {.on = by_channel, .requires_grad = true});
  optim::Adam optimizer({decay}, {.lr = 0.03});
  const Compiled train_step = compile([&](const Tensors& x) {
    optimizer.zero_grad();
    mse_loss(decaying_sum(x[0], decay), decaying_sum(x[0], rates)).backward();
    optimizer.step();
    return Tensors();
  });
  for (int step = 0; step < 150; ++step) train_step({randn({4, 16, 8}, {.on = by_both})});
  std::printf("the rates: %s\n", to_string(decay.detach().to(cpu())).c_str());
  return amax(abs(decay - rates)).item<double>();
}

}  // namespace

int main() try {
#ifdef EXAMPLES_HAVE_CUDA
  const Device device = gpu();
#else
  const Device device = cpu();
#endif
  manual_seed(0);
  check_op(decaying_sum_op(), {randn({3, 5, 4}, {.on = device}), rand({4}, {.on = device})});
  const double error = learn_rates(DeviceMesh(std::vector(4, device), {2, 2}, {"dp", "tp"}));
  std::printf("the largest error: %.4f\n", error);
  return error < 0.01 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
