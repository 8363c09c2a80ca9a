// Huge, tiny, infinite and signed-zero inputs: an answer that the dtype holds must come out.
#include <cfloat>

#include "tests/ops/sweep.h"

namespace testing {
namespace {

constexpr double kInf = INFINITY;

Tensor doubles(const Numbers& values) { return tensor(values, {std::ssize(values)}); }

// Relative to the answer, which `mismatch` is not for small ones.
#define CHECK_RATIO(got, wanted) CHECK_VALUES((got).to(DType::float64) / (wanted), Numbers{1})

TEST_CASE("every op gives float64's answers for huge and tiny inputs") {
  for (const double scale : {1e-40, 1e-25, 1e19, 1e30}) {
    check_at_scale(scale, std::identity(), {});
  }
  // Here the loss of a single row overflows, as does the first of two products, and the scores that
  // a float mask's gradient is made from. So do singular values and the R of QR, and a
  // difference of pixels in a grid's gradient.
  check_at_scale(3e38, std::identity(),
                 {"cross_entropy", "binary_cross", "kl_div", "einsum(\"bij",
                  "attention(x, {.mask = x[3], .scale", "attention(x, {.mask = x[3], .key",
                  "signless(linalg::svd", "signless(linalg::qr", "grid_sample"});
}

TEST_CASE("means, variances and norms keep huge and tiny values, on any layout") {
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(3), 0)}) {
    const auto of = [&](const Numbers& values) { return floats(values).to(on); };
    CHECK_RATIO(mean(of({3e38, 3e38, 2.4e38, 2.4e38})), 2.7e38);
    CHECK_RATIO(mean(of({0x1p-148, 0x1p-148})), 0x1p-148);
    CHECK_RATIO(stddev(of({3e-25, -3e-25})), 4.242641e-25);
    CHECK_RATIO(stddev(of({3e38, 3e38, -3e38, 3e38})), 3e38);
    CHECK_RATIO(var(of({2e19, -2e19, 0, 0, 0})), 2e38);
    CHECK_VALUES(var(of(Numbers(7, 1.1e30))), Numbers{0});
    CHECK_RATIO(prod(of({1e30, 1e30, 1e30, 1e-30, 1e-30, 1e-30, 2})), 2);
    CHECK_RATIO(mse_loss(of({2e19, 0, 0, 0}), zeros({4})), 1e38);
    for (const double unit : {1e-30, 1e30}) {
      const Tensor x = leaf(of({3 * unit, 4 * unit}));
      CHECK_RATIO(vector_norm(x), 5 * unit);
      CHECK_RATIO(vector_norm(x, 500), 4 * unit);
      CHECK_RATIO(vector_norm(x, -2), 2.4 * unit);
      CHECK_VALUES(grad({vector_norm(x)}, {x})[0], {0.6, 0.8});
    }
    for (const double unit : {1e-300, 1e300}) {
      const Tensor x = leaf(doubles({3 * unit, 4 * unit}).to(on));
      CHECK_RATIO(vector_norm(x), 5 * unit);
      CHECK_RATIO(stddev(x, {}, {.correction = 0}), unit / 2);
      CHECK_VALUES(grad({vector_norm(x)}, {x})[0], {0.6, 0.8});
    }
    CHECK_RATIO(mean(doubles({1.5e308, 1.5e308, 1.5e308, 1.5e308}).to(on)), 1.5e308);
  }
  CHECK_RATIO(sum(floats({3e38, 3e38, 3e38, -3e38, -3e38})), 3e38);
}

TEST_CASE("normalization does not depend on the size of the values") {
  const Tensor pattern = reshape(doubles({3, 3, -3, 1, 2}), {1, 5});
  const std::vector<Function> norms{
      [](const Tensors& x) { return layer_norm(x[0], {5}, {}, {}, 0); },
      [](const Tensors& x) { return rms_norm(x[0], {5}, {}, 0); },
      [](const Tensors& x) { return group_norm(x[0], 1, {}, {}, 0); }};
  for (const Function& norm : norms) {
    const Tensors wanted = evaluate(norm, {pattern}, std::identity());
    for (const double unit : {1e-300, 1e-30, 1e20, 1e38, 5e307}) {
      INFO(unit);
      const DType dtype = unit < FLT_MIN || unit > FLT_MAX ? DType::float64 : DType::float32;
      const Tensors got = evaluate(norm, {pattern * unit}, to_floats_of(dtype));
      check_same({got[0], got[1].to(DType::float64) * unit}, wanted, 1e-4);
    }
    const Tensor split = (pattern * 1e30).to(DType::float32).to(split_on(line(2), 1));
    CHECK_VALUES(norm({split}), wanted[0]);
  }
  for (const double value : {1.1e20, 3.3e38}) {
    CHECK_VALUES(layer_norm(full({7}, value), {7}), Numbers(7, 0));
  }
}

TEST_CASE("activations have their limits in the far tails") {
  const std::vector<Tensor (*)(const Tensor&)> activations{
      relu, silu, [](const Tensor& x) { return gelu(x); },
      [](const Tensor& x) { return gelu(x, Gelu::tanh); },
      [](const Tensor& x) { return softplus(x); }};
  for (const auto activation : activations) {
    for (const DType dtype : {DType::float32, DType::float64}) {
      const Tensor x = leaf(floats({-kInf, -3e38, -1e20, 1e20, 3e38, kInf}).to(dtype));
      const Tensor y = activation(x);
      CHECK_VALUES(y, relu(x));
      CHECK_VALUES(grad({sum(y)}, {x})[0], {0, 0, 0, 1, 1, 1});
    }
  }
}

TEST_CASE("a zero keeps its sign") {
  const Tensor zero = floats({-0.0, 0.0});
  for (const Tensor& y : {sqrt(zero), sin(zero), tanh(zero), erf(zero), expm1(zero), log1p(zero),
                          floor(zero), ceil(zero), round(zero), silu(zero), gelu(zero),
                          atan2(zero, 1), pow(zero, 3), neg(-zero)}) {
    CHECK_VALUES(1 / y, {-kInf, kInf});
  }
  CHECK_VALUES(1 / abs(zero), {kInf, kInf});
  CHECK_VALUES(atan2(zero, -1), {-3.141593, 3.141593});
}

TEST_CASE("a class of probability or weight 0 may have a logit of -inf") {
  const Tensor logits = leaf(floats({-kInf, 0, 1}, Shape{1, 3}));
  const Tensor loss = cross_entropy(logits, floats({0, 0.25, 0.75}, Shape{1, 3}));
  CHECK_VALUES(loss, Numbers{0.563262});
  CHECK_VALUES(grad({loss}, {logits})[0], {0, 0.018941, -0.018941});
  CHECK_VALUES(cross_entropy(logits, floats({0.5, 0.25, 0.25}, Shape{1, 3})), Numbers{kInf});
  const Tensor weight = floats({0, 1, 1});
  CHECK_VALUES(cross_entropy(logits, integers({2}), {.weight = weight, .label_smoothing = 0.3}),
               Numbers{0.381936});
  CHECK_VALUES(cross_entropy(cat({logits, logits}), integers({0, 2}), {.weight = weight}),
               Numbers{0.313262});
}

TEST_CASE("an ignored row has no gradient, whatever it holds") {
  for (const double junk : {-kInf, kInf, double{NAN}}) {
    for (const DType dtype : {DType::float32, DType::bfloat16}) {
      for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 1)}) {
        for (const auto& [smoothing, recorded] :
             {std::pair{0.0, false}, {0.0, true}, {0.5, false}}) {
          const Tensor logits = leaf(floats({junk, junk, 0, 0}, Shape{2, 2}).to(dtype).to(on));
          const Tensor loss =
              cross_entropy(logits, integers({-100, 1}), {.label_smoothing = smoothing});
          CHECK_VALUES(loss, {0.693147}, 1e-2);
          const double slope = (1 - smoothing) / 2;
          CHECK_VALUES(grad({loss}, {logits}, {}, {.create_graph = recorded})[0],
                       {0, 0, slope, -slope});
        }
      }
    }
  }
}

TEST_CASE("losses of huge and infinite logits") {
  CHECK_RATIO(cross_entropy(floats({3e38, 0, 3e38, 0}, Shape{2, 2}), integers({1, 1})), 3e38);
  CHECK_RATIO(
      cross_entropy(floats({0, -3e38, -3e38}), integers({0}, Shape{}), {.label_smoothing = 0.3}),
      6e37);
  const Tensor x = leaf(floats({-kInf, kInf, kInf, -kInf}));
  const Tensor losses = binary_cross_entropy_with_logits(x, floats({0, 1, 0, 1}), Reduction::none);
  CHECK_VALUES(losses, {0, 0, kInf, kInf});
  CHECK_VALUES(grad({sum(losses)}, {x})[0], {0, 0, 1, -1});
  CHECK_RATIO(binary_cross_entropy_with_logits(floats({-30}), zeros({1})), 9.357623e-14);
}

TEST_CASE("clipping measures huge and tiny gradients") {
  for (const double unit : {1e-200, 1e-30, 1e19, 1e200}) {
    const DType dtype = unit < FLT_MIN || unit > FLT_MAX ? DType::float64 : DType::float32;
    for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 0)}) {
      const Tensor w = zeros({2}, {.dtype = dtype, .on = on, .requires_grad = true});
      w.set_grad(doubles({3 * unit, 4 * unit}).to(dtype));
      CHECK_RATIO(nn::clip_grad_norm({w}, 1), 5 * unit);
      CHECK_VALUES(w.grad() / std::min(1.0, 5 * unit), {0.6, 0.8});
    }
  }
}

TEST_CASE("uniform values stay within their bounds in every dtype") {
  manual_seed(1);
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32, DType::float64}) {
    const Tensor w = zeros({20000}, {.dtype = dtype});
    CHECK(amax(rand(w.shape(), {.dtype = dtype})).item<double>() < 1);
    for (const auto& [low, high] :
         {std::pair{0.0, 1.0}, {-0.3, 0.3}, {-1.0, 0.0}, {1000.0, 1016.0}}) {
      nn::init::uniform(w, low, high);
      CHECK(amin(w).item<double>() >= low);
      CHECK(amax(w).item<double>() < high);
      CHECK((amax(w) - amin(w)).item<double>() > 0.7 * (high - low));
    }
    CHECK_VALUES(amax(nn::init::uniform(w, 2, 2)), Numbers{2});
  }
  CHECK_VALUES(stddev(nn::init::uniform(zeros({20000}), -3e38, 3e38)) / 1e38, {1.732}, 2e-2);
}

TEST_CASE("autocast keeps powers, exponentials and logarithms in float32") {
  const Tensor h = leaf(full({2}, 300, {.dtype = DType::float16}));
  Tensor loss;
  {
    const AutocastGuard guard(DType::float16);
    loss = mean(pow(h, 2));
    CHECK_VALUES(loss, Numbers{90000});
    CHECK_VALUES(exp(h(0) / 25), Numbers{162754.79});
    for (const Tensor& y : {exp(h), expm1(h), log(h), log1p(h), reciprocal(h), 2 / h, rsqrt(h),
                            square(h), pow(h, 0.5), pow(h, 1.7), pow(2, h), pow(h, h), softplus(h),
                            sum(h), prod(h), cumsum(h, 0), logsumexp(h), vector_norm(h)}) {
      CHECK(y.dtype() == DType::float32);
    }
    for (const Tensor& y : {h / 2, h / h, h * h, sqrt(h), tanh(h), gelu(h)}) {
      CHECK(y.dtype() == DType::float16);
    }
  }
  loss.backward();
  CHECK(h.grad().dtype() == DType::float16);
  CHECK_VALUES(h.grad(), {300, 300});
  CHECK(exp(h).dtype() == DType::float16);
}

}  // namespace
}  // namespace testing
