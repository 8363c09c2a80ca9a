// The workloads of step.py through PyTorch's C++ front end, with its fused AdamW kernel.
//
//   libtorch_step WORKLOAD THREADS [BATCH WIDTH]
//
// Prints one JSON line. Weights and data are random, so losses are not comparable with step.py's.
#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <map>

using torch::Tensor;
using Function = std::function<Tensor(const Tensor&)>;

namespace {

std::vector<Tensor> parameters;

Tensor keep(const Tensor& value) { return parameters.emplace_back(value.requires_grad_()); }

Function linear(int64_t in, int64_t out) {
  return [w = keep(torch::randn({out, in}) / std::sqrt(3.0 * in)),
          b = keep(torch::zeros(out))](const Tensor& x) { return torch::linear(x, w, b); };
}

Function conv_pool(int64_t in, int64_t out) {
  const Tensor w = torch::randn({out, in, 3, 3}) / std::sqrt(27.0 * in);
  return [w = keep(w.clone(torch::MemoryFormat::ChannelsLast)), b = keep(torch::zeros(out))](
             const Tensor& x) { return torch::max_pool2d(torch::conv2d(x, w, b, 1, 1).relu(), 2); };
}

Function norm(int64_t width) {
  return [w = keep(torch::ones(width)), b = keep(torch::zeros(width)), width](const Tensor& x) {
    return torch::layer_norm(x, {width}, w, b);
  };
}

Function block(int64_t w) {
  return [norm1 = norm(w), norm2 = norm(w), q = linear(w, w), k = linear(w, w), v = linear(w, w),
          proj = linear(w, w), up = linear(w, 4 * w),
          down = linear(4 * w, w)](const Tensor& input) {
    const Tensor h = norm1(input);
    const auto heads = [&](const Function& f) {
      return f(h).unflatten(2, {4, -1}).transpose(1, 2);
    };
    const Tensor a = torch::scaled_dot_product_attention(heads(q), heads(k), heads(v), {}, 0, true);
    const Tensor x = input + proj(a.transpose(1, 2).flatten(2));
    return x + down(torch::gelu(up(norm2(x)), "tanh"));
  };
}

std::function<Tensor()> make_loss(const std::string& name, int64_t n, int64_t w) {
  if (name == "tiny") {
    return [f1 = linear(16, w), f2 = linear(w, w), out = linear(w, 1), x = torch::randn({n, 16}),
            y = torch::randn({n, 1})] { return torch::mse_loss(out(f2(f1(x).tanh()).tanh()), y); };
  }
  const Tensor y = torch::randint(10, {n}, torch::kLong);
  if (name == "mlp") {
    return [f1 = linear(784, w), f2 = linear(w, w / 2), out = linear(w / 2, 10),
            x = torch::randn({n, 784}),
            y] { return torch::cross_entropy_loss(out(f2(f1(x).relu()).relu()), y); };
  }
  if (name == "cnn") {
    return [c1 = conv_pool(1, w), c2 = conv_pool(w, 2 * w), f1 = linear(98 * w, 128),
            out = linear(128, 10),
            x = torch::randn({n, 1, 28, 28}).clone(torch::MemoryFormat::ChannelsLast), y] {
      return torch::cross_entropy_loss(out(f1(c2(c1(x)).permute({0, 2, 3, 1}).flatten(1)).relu()),
                                       y);
    };
  }
  return [tokens = keep(torch::randn({4096, w}) / std::sqrt(3.0 * w)),
          positions = keep(torch::randn({128, w}) / std::sqrt(3.0 * w)),
          layers = std::vector{block(w), block(w), block(w), block(w), norm(w)},
          x = torch::randint(4096, {n, 128}, torch::kLong),
          y = torch::randint(4096, {n * 128}, torch::kLong)] {
    Tensor h = torch::embedding(tokens, x) + positions;
    for (const Function& layer : layers) h = layer(h);
    return torch::cross_entropy_loss(torch::linear(h, tokens).flatten(0, 1), y);
  };
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, std::pair<int, int>> sizes = {
      {"tiny", {32, 64}}, {"mlp", {128, 512}}, {"cnn", {64, 32}}, {"gpt", {8, 256}}};
  if ((argc != 3 && argc != 5) || !sizes.contains(argv[1])) {
    std::fputs("usage: libtorch_step tiny|mlp|cnn|gpt THREADS [BATCH WIDTH]\n", stderr);
    return 2;
  }
  torch::set_num_threads(std::stoi(argv[2]));
  at::globalContext().setFlushDenormal(true);  // One repeated batch drives gradients towards zero.
  const auto [batch, width] =
      argc == 5 ? std::pair{std::stoi(argv[3]), std::stoi(argv[4])} : sizes.at(argv[1]);
  const auto loss = make_loss(argv[1], batch, width);

  std::vector<Tensor> means, variances;
  for (const Tensor& p : parameters) {
    means.push_back(torch::zeros_like(p));
    variances.push_back(torch::zeros_like(p));
  }
  Tensor count = torch::zeros({});
  const std::vector<Tensor> counts(parameters.size(), count);

  std::vector<double> times;
  for (double total = 0; total < 2000 || times.size() < 8; total += times.back()) {
    const auto start = std::chrono::steady_clock::now();
    loss().backward();
    const torch::NoGradGuard no_grad;
    std::vector<Tensor> grads;
    for (Tensor& p : parameters) grads.push_back(std::exchange(p.mutable_grad(), Tensor()));
    count += 1;
    at::_fused_adamw_(parameters, grads, means, variances, {}, counts, 1e-3, 0.9, 0.999, 1e-2, 1e-8,
                      false, false);
    times.push_back(
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
            .count());
  }
  std::ranges::sort(times);
  std::printf(R"({"workload": "%s", "peer": "libtorch", "ms_per_step": %.4f, "min_ms": %.4f})"
              "\n",
              argv[1], times[times.size() / 2], times.front());
}
