// What a training step asks of the GPU: no wasted passes, and products that suit tensor cores.
#include "backends/cuda/tensor_cores.h"
#include "common/models.h"
#include "framework/tensor/tensor_impl.h"
#include "tests/cuda/gpus.h"
#include "tests/cuda/stand_in/hooks.h"

using namespace testing;
using stand_in::Cost;

namespace {

std::vector<Cost> costs_of(const std::function<void()>& work) {
  synchronize(gpu());
  return stand_in::costs_of(work);
}

double bytes_of(const std::function<void()>& work) {
  int64_t bytes = 0;
  for (const Cost& cost : costs_of(work)) bytes += cost.bytes;
  return static_cast<double>(bytes);
}

Tensor on_gpu(const Shape& shape, DType dtype = DType::float32) {
  return randn(shape, {.dtype = dtype, .on = gpu()});
}

Tensor under_autocast(const std::function<Tensor()>& forward) {
  const AutocastGuard guard(DType::bfloat16);
  return forward();
}

const detail::Strided& array_of(const Tensor& x) { return detail::value_of(x)->shards[0]; }

}  // namespace

TEST_SUITE_BEGIN("costs");

TEST_CASE("cross entropy passes over 16-bit logits once each way, and keeps no copy") {
  const Tensor logits = leaf(on_gpu({8, 5001}, DType::bfloat16));
  const Tensor target = randint(0, 5001, {8}, {.on = gpu()});
  constexpr double kLogits = 8 * 5001 * 2;
  reset_peak_memory(gpu());
  const int64_t before = memory_stats(gpu()).live_bytes;
  Tensor loss;
  CHECK_LT(bytes_of([&] { loss = under_autocast([&] { return cross_entropy(logits, target); }); }),
           1.1 * kLogits);
  CHECK_LT(bytes_of([&] { loss.backward(); }), 2.1 * kLogits);
  CHECK_LT(memory_stats(gpu()).peak_bytes - before, 1.1 * kLogits);
}

TEST_CASE("with a window, attention's cost is linear in the sequence") {
  const auto bytes_for = [](int64_t positions) {
    const Tensor x = leaf(on_gpu({1, 1, positions, 8}, DType::bfloat16));
    return bytes_of([&] {
      scaled_dot_product_attention(x, x, x, {.causal = true, .window = 4}).backward(x.detach());
    });
  };
  CHECK_LT(bytes_for(512), 2.1 * bytes_for(256));
}

TEST_CASE("decoding passes over a cache once") {
  const Tensor prompt = on_gpu({2, 2, 200, 64}, DType::bfloat16);
  const Tensor next = on_gpu({2, 2, 1, 64}, DType::bfloat16);
  nn::KeyValueCache cache(256);
  cache.append(prompt, prompt);
  const double bytes = bytes_of([&] {
    const auto [keys, values] = cache.append(next, next);
    scaled_dot_product_attention(next, keys, values, {.causal = true, .query_offset = 200});
  });
  constexpr double kCache = 2 * 2 * 2 * 200 * 64 * 2;
  CHECK_LT(bytes, 1.2 * kCache);
}

TEST_CASE("logits that are split by class need three small all-reduces") {
  const DeviceMesh mesh = mesh_of_gpus({{"x", 2}});
  const Tensor logits = leaf(on_gpu({8, 501}, DType::bfloat16).to(split_on(mesh, 1)));
  const Tensor target = randint(0, 501, {8}, {.on = DeviceMapping{mesh, {Replicated{}}}});
  const CollectiveLog log;
  under_autocast([&] { return cross_entropy(logits, target); }).backward();
  CHECK_EQ(log.records().size(), 3);
  CHECK_EQ(count_of(log, Collective::all_reduce), 3);
  CHECK_LE(bytes_of(log, Collective::all_reduce), 3 * 8 * 4);
}

TEST_CASE("a linear layer's backward is its products, however many parts a gradient has") {
  const Tensor x = leaf(on_gpu({16, 32}));
  const Tensors weights{leaf(on_gpu({8, 32})), leaf(on_gpu({8, 32}))};
  const Tensor g = on_gpu({16, 8}, DType::bfloat16);
  for (int pass = 0; pass < 2; ++pass) {  // The second adds to the weights' gradients.
    x.set_grad({});
    const Tensor y = under_autocast([&] { return linear(x, weights[0]) + linear(x, weights[1]); });
    const std::vector<Cost> costs = costs_of([&] { y.backward(g); });
    CHECK_EQ(costs.size(), 4);
    for (const Cost& cost : costs) CHECK_GT(cost.flops, 0);
  }
}

TEST_CASE("after Adam, a norm and the products that read it need no cast") {
  nn::Linear first(32, 8);
  nn::Linear second(32, 8);
  first.to(gpu());
  second.to(gpu());
  optim::Adam optimizer({first.weight, first.bias, second.weight, second.bias});
  const Tensor x = on_gpu({16, 32});
  const auto forward = [&] {
    const Tensor h = layer_norm(x, {32});
    return first(h) * second(h);
  };
  sum(under_autocast(forward)).backward();
  optimizer.step();
  CHECK_EQ(costs_of([&] { under_autocast(forward); }).size(), 4);
}

TEST_CASE("a norm's backward reads its input and the gradient once") {
  const Tensor x = leaf(on_gpu({256, 64}));
  const Tensor y = layer_norm(x, {64}, leaf(on_gpu({64})), leaf(on_gpu({64})));
  const Tensor g = on_gpu({256, 64});
  const std::vector<Cost> costs = costs_of([&] { y.backward(g); });
  constexpr int64_t kInputBytes = int64_t{256} * 64 * 4;
  CHECK_EQ(std::ranges::count_if(costs, [](const Cost& cost) { return cost.bytes >= kInputBytes; }),
           1);
}

TEST_CASE("an odd vocabulary and a width of 100 leave no large product misaligned") {
  examples::Gpt model({.vocabulary = 1001, .sequence = 64, .width = 100, .heads = 4, .layers = 1});
  model.to(gpu());
  const Tensor ids = randint(0, 1001, {8, 64}, {.on = gpu()});
  const auto large = static_cast<int64_t>(2 * detail::cuda::Thresholds().to_align);
  int64_t products = 0;
  for (const Cost& cost :
       costs_of([&] { under_autocast([&] { return model.loss(ids, ids); }).backward(); })) {
    if (cost.flops < large) continue;
    ++products;
    CHECK(cost.aligned);
  }
  CHECK_EQ(products, 9);  // Of the MLP's two layers, and of the logits.
}

TEST_CASE("a product that is cut into whole vectors has no ragged part") {
  for (const auto& [m, n, k] : {std::array<int64_t, 3>{16, 1027, 1029}, {512, 512, 19}}) {
    const Tensor a = on_gpu({m, k}, DType::bfloat16);
    const Tensor b = on_gpu({k, n}, DType::bfloat16);
    const Tensor out = on_gpu({m, n}, DType::bfloat16);
    int64_t flops = 0;
    for (const Cost& cost : costs_of([&] {
           detail::cuda::multiply_on_tensor_cores({array_of(out), array_of(a), array_of(b)},
                                                  {.to_align = 0, .to_cut = 0});
         })) {
      CHECK(cost.aligned);
      CHECK_FALSE(cost.ragged);
      flops += cost.flops;
    }
    CHECK_GE(flops, 2 * m * n * k);
  }
}

TEST_CASE("products are brought into whole vectors on each side, and in each orientation") {
  Dice dice(6);
  for (const auto& [m, n, k] : {std::array<int64_t, 3>{1029, 16, 24},
                                {17, 1027, 16},
                                {16, 21, 1031},
                                {512, 512, 19},
                                {512, 19, 512}}) {
    const Tensor a = whole_numbers(dice, {m, k});
    const Tensor b = whole_numbers(dice, {k, n});
    const Tensor start = whole_numbers(dice, {m, n});
    const Tensor bias = whole_numbers(dice, {n});
    const Tensor product = matmul(a, b);
    for (unsigned flips = 0; flips < 8; ++flips) {
      INFO(m, " x ", n, " x ", k, ", flips ", flips);
      const auto placed = [&](const Tensor& x, unsigned flip, DType dtype) {
        const Tensor there = x.to(dtype).to(gpu());
        return (flips & flip) == 0 ? there : transpose(transpose(there, 0, 1).clone(), 0, 1);
      };
      const bool accumulate = flips % 3 == 0;
      const bool has_bias = flips % 3 == 1;
      const Tensor left = placed(a, 1, DType::bfloat16);
      const Tensor right = placed(b, 2, DType::bfloat16);
      const Tensor out = placed(start, 4, m == 512 ? DType::float32 : DType::bfloat16);
      const Tensor row = bias.to(DType::bfloat16).to(gpu());
      detail::cuda::multiply_on_tensor_cores({array_of(out), array_of(left), array_of(right),
                                              has_bias ? &array_of(row) : nullptr, accumulate},
                                             {.to_align = 0, .to_cut = 0});
      CHECK_VALUES(out.to(DType::float64),
                   accumulate ? product + start
                   : has_bias ? product + bias
                              : product,
                   0);
    }
  }
}

TEST_SUITE_END();
