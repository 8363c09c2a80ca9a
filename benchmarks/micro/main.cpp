// Benchmarks of single ops in float32, through the public API. Each time includes the making of the
// result's tensor.
//
//   micro --benchmark_filter='gemm.*threads:2'
#include <shardgrad/shardgrad.h>

#include <array>
#include <cstdio>
#include <ctime>
#include <thread>

#include "baselines.h"
#include "compiled.h"
#include "growth.h"
#include "measure.h"

using namespace micro;
using namespace shardgrad;

namespace {

std::string size_text(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : "x") + std::to_string(size);
  return text;
}

// Matrix products, named m x n x k.

struct Operands {
  Operands(Transposed how, const Shape& mnk)
      : transposed(how),
        a(randn(how == Transposed::tn ? Shape{mnk[2], mnk[0]} : Shape{mnk[0], mnk[2]})),
        b(randn(how == Transposed::nt ? Shape{mnk[1], mnk[2]} : Shape{mnk[2], mnk[1]})),
        flops(2.0 * mnk[0] * mnk[1] * mnk[2]) {}

  [[nodiscard]] Tensor left() const {
    return transposed == Transposed::tn ? transpose(a, 0, 1) : a;
  }
  [[nodiscard]] Tensor right() const {
    return transposed == Transposed::nt ? transpose(b, 0, 1) : b;
  }

  Transposed transposed;
  Tensor a, b;  // As they are stored.
  double flops;
};

void our_gemm(State& state, const Operands& operands) {
  const Tensor a = operands.left(), b = operands.right();
  measure_flops(state, operands.flops, calls_of([&] { return matmul(a, b); }));
}

// Each thread keeps to its own rows and never waits for the others, which favours Eigen a little.
void eigen_gemm(State& state, const Operands& operands) {
  const Tensor ours = matmul(operands.left(), operands.right()), c = zeros_like(ours);
  const Product product{operands.transposed,
                        c.size(0),
                        c.size(1),
                        operands.left().size(1),
                        operands.a.unsafe_ptr<float>(),
                        operands.b.unsafe_ptr<float>(),
                        c.unsafe_ptr<float>()};
  const int threads = num_threads();
  const auto multiply_rows = [&](int thread) {
    const int64_t first = product.m * thread / threads, end = product.m * (thread + 1) / threads;
    eigen_product(product, first, end - first);
  };
  measure_flops(state, operands.flops, on_each_thread(multiply_rows));
  if (!allclose(ours, c, 1e-3, 1e-2)) state.SkipWithError("Eigen's product and ours differ");
}

void add_gemms(int threads) {
  const std::array kinds{std::pair{"nn", Transposed::nn}, std::pair{"nt", Transposed::nt},
                         std::pair{"tn", Transposed::tn}};
  for (const Shape& mnk : {Shape{64, 64, 64}, Shape{128, 512, 784}, Shape{333, 517, 259},
                           Shape{1024, 1024, 1024}, Shape{2048, 2048, 2048}}) {
    for (const auto& kind : kinds) {
      const std::string name = "gemm/" + size_text(mnk) + "/" + kind.first;
      add_benchmark(name + "/shardgrad", threads,
                    [=](State& state) { our_gemm(state, {kind.second, mnk}); });
      add_benchmark(name + "/eigen", threads,
                    [=](State& state) { eigen_gemm(state, {kind.second, mnk}); });
    }
  }
}

// Layers: forward alone, and with the gradients of all the inputs, which is twice the work more.

using Layer = std::function<Tensor(const Tensors&)>;

void add_layer(const std::string& name, int threads, double forward_flops,
               const std::function<Tensors()>& make_inputs, const Layer& layer) {
  add_benchmark(name + "/forward", threads, [=](State& state) {
    const Tensors inputs = make_inputs();
    measure_flops(state, forward_flops, calls_of([&] { return layer(inputs); }));
  });
  add_benchmark(name + "/and_backward", threads, [=](State& state) {
    Tensors inputs = make_inputs();
    const Tensor upstream = sin(layer(inputs));  // Dense, and laid out like the result.
    for (Tensor& input : inputs) input.set_requires_grad();
    const auto both = [&] { return grad({layer(inputs)}, inputs, {upstream}); };
    measure_flops(state, 3 * forward_flops, calls_of(both));
  });
}

// 3 x 3 filters that double the channels. The images are channels-last, as between layers.
void add_convolutions(int threads) {
  for (const Shape& images : {Shape{64, 32, 14, 14}, Shape{8, 64, 56, 56}, Shape{16, 3, 97, 97}}) {
    const int64_t n = images[0], channels = images[1], side = images[2];
    add_layer(
        "conv2d/" + size_text(images), threads, 2.0 * n * side * side * channels * channels * 2 * 9,
        [=] {
          return Tensors{permute(randn({n, side, side, channels}), {0, 3, 1, 2}),
                         randn({2 * channels, channels, 3, 3})};
        },
        [](const Tensors& x) { return conv2d(x[0], x[1], {}, {.padding = 1}); });
  }
}

// Only the scores that the mask keeps count as FLOPs.
void add_attentions(int threads) {
  for (const Shape& shape : {Shape{8, 4, 128, 64}, Shape{1, 8, 1024, 64}}) {
    for (const bool causal : {false, true}) {
      const int64_t scores = causal ? shape[2] * (shape[2] + 1) / 2 : shape[2] * shape[2];
      add_layer(
          "attention/" + size_text(shape) + (causal ? "/causal" : "/full"), threads,
          4.0 * shape[0] * shape[1] * scores * shape[3],
          [=] { return Tensors{randn(shape), randn(shape), randn(shape)}; },
          [=](const Tensors& x) {
            return scaled_dot_product_attention(x[0], x[1], x[2], {.causal = causal});
          });
    }
  }
}

// Ops that do little but move memory.

struct Pass {
  std::string name;
  int tensors;  // The large ones that it must read or write.
  Tensor (*op)(const Tensor&, const Tensor&);
};

void add_passes(int threads) {
  using T = const Tensor&;
  const Pass passes[] = {
      {"elementwise/add", 3, [](T x, T y) { return x + y; }},
      {"elementwise/add_row", 2, [](T x, T y) { return x + y(0); }},
      {"elementwise/scale", 2, [](T x, T) { return x * 2; }},
      {"elementwise/relu", 2, [](T x, T) { return relu(x); }},
      {"elementwise/exp", 2, [](T x, T) { return exp(x); }},
      {"elementwise/tanh", 2, [](T x, T) { return tanh(x); }},
      {"elementwise/gelu", 2, [](T x, T) { return gelu(x); }},
      {"elementwise/gelu_tanh", 2, [](T x, T) { return gelu(x, Gelu::tanh); }},
      {"elementwise/add_transposed", 3, [](T x, T y) { return x + transpose(y, 0, 1); }},
      {"elementwise/transpose", 2, [](T x, T) { return transpose(x, 0, 1).contiguous(); }},
      {"reduce/sum", 1, [](T x, T) { return sum(x); }},
      {"reduce/sum_dim0", 1, [](T x, T) { return sum(x, 0); }},
      {"reduce/sum_dim1", 1, [](T x, T) { return sum(x, 1); }},
      {"reduce/amax_dim1", 1, [](T x, T) { return amax(x, 1); }},
      {"reduce/argmax_dim1", 1, [](T x, T) { return argmax(x, 1); }},
      {"reduce/softmax", 2, [](T x, T) { return softmax(x, 1); }},
      {"reduce/layer_norm", 2, [](T x, T) { return layer_norm(x, {x.size(1)}); }},
  };
  for (const Pass& pass : passes) {
    for (const Shape& shape : {Shape{512, 512}, Shape{4096, 4096}}) {  // In the cache, and not.
      add_benchmark(pass.name + "/" + size_text(shape), threads, [=](State& state) {
        const Tensor x = randn(shape), y = randn(shape);
        measure_traffic(state, x.numel() * 4 * pass.tensors,
                        calls_of([&] { return pass.op(x, y); }));
      });
    }
  }
}

// Between two devices. GB/s counts the whole value once.
void add_collectives(int threads) {
  struct Move {
    Collective kind;
    Placement from, to;
  };
  for (const Move& move : {Move{Collective::all_reduce, Partial{}, Replicated{}},
                           Move{Collective::all_gather, Sharded{0}, Replicated{}},
                           Move{Collective::reduce_scatter, Partial{}, Sharded{0}},
                           Move{Collective::all_to_all, Sharded{0}, Sharded{1}}}) {
    for (const Shape& shape : {Shape{16, 16}, Shape{512, 512}, Shape{2048, 2048}}) {
      const std::string name = "collective/" + to_string(move.kind) + "/" + size_text(shape);
      add_benchmark(name, threads, [=](State& state) {
        const DeviceMesh mesh = cpu_mesh({{"x", 2}});
        const DeviceMapping from(mesh, {move.from}), to(mesh, {move.to});
        const Tensor x = randn(shape).to(from);
        const double seconds = run_loop(state, calls_of([&] { return x.to(to); }));
        state.counters["GB/s"] = 4.0 * x.numel() / seconds / 1e9;
      });
    }
  }
}

// An add of two 8-element tensors is all overhead.
void add_small_ops(int threads) {
  const auto add_case = [threads](const std::string& name, const TensorOptions& options) {
    const auto body = [options](State& state) {
      const Tensor x = randn({8}, options), y = randn({8}, options);
      run_loop(state, calls_of([&] { return x + y; }));
    };
    add_benchmark("small_add/" + name, threads, body, benchmark::kNanosecond);
  };
  add_case("plain", {});
  add_case("recorded", {.requires_grad = true});
  add_case("split", {.on = {cpu_mesh({{"x", 2}}), {Sharded{0}}}});
}

// The share of a core that the process uses in the tenth of a second after a threaded op.
void add_idle_pool(int threads) {
  add_benchmark("idle_pool", threads, [](State& state) {
    const Tensor x = ones({1024, 1024});
    std::clock_t used = 0;
    const double seconds = run_loop(state, calls_of([&] {
                                      benchmark::DoNotOptimize(x + x);
                                      const std::clock_t before = std::clock();
                                      std::this_thread::sleep_for(std::chrono::milliseconds(100));
                                      return used = std::clock() - before;
                                    }));
    state.counters["cpu%"] = 100.0 * static_cast<double>(used) / CLOCKS_PER_SEC / seconds;
  });
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
    std::fputs("error: Eigen and the FMA peak are built for AVX2 and FMA, which this CPU lacks\n",
               stderr);
    return 1;
  }
  benchmark::AddCustomContext("Eigen", "compiled with -mavx2 -mfma");
#endif
  for (const auto add_group : {add_gemms, add_convolutions, add_attentions, add_passes}) {
    for (const int threads : {1, 2}) add_group(threads);
  }
  add_collectives(2);
  add_small_ops(2);
  add_idle_pool(2);
  add_compiled(2);
  add_growth(2);
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
