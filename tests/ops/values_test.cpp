// Each op against an answer worked out by hand or by libm. sweep_test.cpp carries these over to
// gradients, strides, dtypes and layouts.
#include "tests/support/tensors.h"

using namespace testing;

namespace {

Tensor grid(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return reshape(arange(1.0, count + 1), shape);
}

}  // namespace

TEST_CASE("unary ops") {
  CHECK_VALUES(round(floats({-0.5, 1.5, 2.5})), {0, 2, 2});
  const Tensor x = floats({-2, 0, 3});
  CHECK_VALUES(cat({abs(x), sign(x), relu(x)}), {2, 0, 3, -1, 0, 1, 0, 0, 3});
  CHECK_VALUES(cat({leaky_relu(x, 0.1), elu(x, 2)}), {-0.2, 0, 3, 2 * std::expm1(-2), 0, 3});
  CHECK_VALUES(gelu(floats({1}), Gelu::tanh), Numbers{0.841192});
  CHECK_VALUES(clamp(x, -1, 1), {-1, 0, 1});
  const Tensor ends = leaf(floats({-INFINITY, INFINITY}));
  CHECK_VALUES(grad({sum(clamp(ends, 0))}, {ends})[0], {0, 1});
  CHECK_VALUES(cat({isnan(x / 0), isinf(x / 0), logical_not(x)}), {0, 1, 0, 1, 0, 1, 0, 1, 0});
}

TEST_CASE("binary ops") {
  const Tensor a = floats({-7, 2, NAN});
  const Tensor b = floats({3, 2, 1});
  CHECK_VALUES(cat({a + b, a - b, a * b, a / b}),
               {-4, 4, NAN, -10, 0, NAN, -21, 4, NAN, -7 / 3.0, 1, NAN});
  CHECK_VALUES(cat({pow(a, b), remainder(a, b)}), {-343, 4, NAN, 2, 0, NAN});
  CHECK_VALUES(cat({maximum(a, b), minimum(b, a)}), {3, 2, NAN, -7, 2, NAN});
  CHECK_VALUES(atan2(a, b), {std::atan2(-7, 3), std::atan(1), NAN});
  CHECK_VALUES(cat({eq(a, b), ne(a, b), a<b, a <= b, a> b, a >= b}),
               {0, 1, 0, 1, 0, 1, 1, 0, 0, 1, 1, 0, 0, 0, 0, 0, 1, 0});
  CHECK_VALUES(cat({logical_and(b - 2, 1), logical_or(b - 2, 0)}), {1, 0, 1, 1, 0, 1});
  CHECK_VALUES(cat({where(a > 0, a, b), masked_fill(b, a > 0, 9)}), {3, 2, 1, 3, 9, 1});
  CHECK_VALUES(cat({remainder(integers({-7, 7}), -3), pow(integers({-2}), 5)}), {-1, -2, -32});
  CHECK(allclose(b, b + 1e-6));
  CHECK_FALSE(allclose(b, b + 1e-3));
  CHECK_FALSE(allclose(a, a));
}

TEST_CASE("dtypes promote as in PyTorch") {
  const auto of = [](DType dtype, const Shape& shape = {1}) {
    return ones(shape, {.dtype = dtype});
  };
  CHECK((of(DType::uint8) + of(DType::int32)).dtype() == DType::int32);
  CHECK((of(DType::int64) + of(DType::float16)).dtype() == DType::float16);
  CHECK((of(DType::bfloat16) + of(DType::float16)).dtype() == DType::float32);
  CHECK((of(DType::float32) + of(DType::float64, {})).dtype() == DType::float32);
  CHECK((of(DType::int32) + of(DType::float64, {})).dtype() == DType::float64);
  CHECK((of(DType::uint8) * 2).dtype() == DType::uint8);
  CHECK((of(DType::boolean) * 2).dtype() == DType::int64);
  CHECK((of(DType::int32) * 2.0).dtype() == DType::float32);
  CHECK((of(DType::int64) / 2).dtype() == DType::float32);
  CHECK(sum(of(DType::boolean)).dtype() == DType::int64);
}

TEST_CASE("reductions") {
  const Tensor x = floats({1, 5, 3, 4, 2, 6}, Shape{2, 3});
  CHECK_VALUES(cat({sum(x, 0), mean(x, 1), prod(x, 1), amax(x, 0), amin(x, 1)}),
               {5, 7, 9, 3, 4, 15, 48, 4, 5, 6, 1, 2});
  CHECK_VALUES(sum(x, std::vector<int64_t>{}), x);
  CHECK_VALUES(cat({var(x, 1), stddev(x, 0, {.correction = 0})}), {4, 4, 1.5, 1.5, 1.5});
  CHECK_VALUES(stack({vector_norm(x), vector_norm(x, 1), vector_norm(x, 3)}),
               {std::sqrt(91), 21, std::cbrt(441)});
  CHECK_VALUES(cat({argmax(x, 1), argmin(x, 0), any(x > 5, 1), all(x > 1, 1)}),
               {1, 2, 0, 1, 0, 0, 1, 0, 1});
  CHECK_VALUES(logsumexp(floats({1000, 1000})), Numbers{1000 + std::log(2)}, 1e-7);
  CHECK_VALUES(softmax(log(x), 0), {0.2, 5 / 7.0, 1 / 3.0, 0.8, 2 / 7.0, 2 / 3.0});
  CHECK_VALUES(exp(log_softmax(log(x), 1)), {1 / 9.0, 5 / 9.0, 3 / 9.0, 4 / 12.0, 2 / 12.0, 0.5});
  CHECK_VALUES(cumsum(x, 1), {1, 6, 9, 4, 6, 12});
  CHECK_VALUES(sort(floats({2, NAN, 1, 2})).indices, {2, 0, 3, 1});
  CHECK_VALUES(topk(x, 2).values, {5, 3, 6, 4});
  const Tensor with_zero = leaf(floats({2, 0, 3}));
  CHECK_VALUES(grad({prod(with_zero)}, {with_zero})[0], {0, 6, 0});
}

TEST_CASE("rearranging and indexing") {
  const Tensor x = grid({2, 3});
  CHECK_VALUES(permute(x, {1, 0}), {1, 4, 2, 5, 3, 6});
  CHECK_VALUES(repeat(x, {1, 2}), {1, 2, 3, 1, 2, 3, 4, 5, 6, 4, 5, 6});
  CHECK_VALUES(cat({flip(x, 1), roll(x, 1, 1)}), {3, 2, 1, 6, 5, 4, 3, 1, 2, 6, 4, 5});
  CHECK_VALUES(stack(chunk(flatten(x), 2), 1), {1, 4, 2, 5, 3, 6});
  CHECK_VALUES(cat({zeros({0}), x}, 1), x);
  CHECK_VALUES(pad(x, {1, -1, 0, 1}, 9), {9, 1, 2, 9, 4, 5, 9, 9, 9});
  CHECK_VALUES(cat({tril(x), triu(x, 1)}), {1, 0, 0, 4, 5, 0, 0, 2, 3, 0, 0, 6});
  CHECK_VALUES(slice_scatter(x, zeros({2, 2}), 1, Slice{0, 3, 2}), {0, 2, 0, 0, 5, 0});
  CHECK_VALUES(index_select(x, 1, integers({2, 0})), {3, 1, 6, 4});
  CHECK_VALUES(index_add(x, 0, integers({1, 1}), x), {1, 2, 3, 9, 12, 15});
  CHECK_VALUES(gather(x, 0, integers({1, 0}, Shape{1, 2})), {4, 2});
  CHECK_VALUES(scatter_add(x, 1, integers({2, 2}, Shape{1, 2}), x), {1, 2, 6, 4, 5, 6});
  CHECK_VALUES(one_hot(integers({2, 0}), -1), {0, 0, 1, 1, 0, 0});
}

TEST_CASE("products, convolutions and pooling") {
  const Tensor x = grid({2, 3});
  CHECK_VALUES(matmul(x, grid({3, 2})), {22, 28, 49, 64});
  CHECK_VALUES(matmul(x.to(DType::int32), grid({3}).to(DType::int32)), {14, 32});
  CHECK_VALUES(linear(x, x, floats({10, 20})), {24, 52, 42, 97});
  CHECK_VALUES(einsum(" ij , kj -> ki ", {x, x(Slice{0, 1})}), {14, 32});
  CHECK_VALUES(einsum("ii", {grid({3, 3})}), Numbers{15});
  const Tensor image = grid({1, 1, 3, 3});
  const Tensor filter = floats({1, 0, 0, -2}, Shape{1, 1, 2, 2});
  CHECK_VALUES(conv2d(image, filter, floats({1})), {-8, -9, -11, -12});
  CHECK_VALUES(
      conv1d(grid({1, 4}), floats({1, 10}, Shape{1, 1, 2}), {}, {.stride = 2, .padding = 1}),
      {10, 32, 4});
  CHECK_VALUES(conv_transpose2d(grid({1, 1, 2, 2}), filter), {1, 2, 0, 3, 2, -4, 0, -6, -8});
  CHECK_VALUES(max_pool2d(image, 2, {.stride = 1}), {5, 6, 8, 9});
  CHECK_VALUES(avg_pool2d(image, 2, {.padding = 1}), {0.25, 1.25, 2.75, 7});
  CHECK_VALUES(adaptive_avg_pool2d(image, 2), {3, 4, 6, 7});
}

TEST_CASE("two matrices multiply with any of the three transposed") {
  const auto turned = [](const Tensor& x, bool turns) {
    return turns ? transpose(x, 0, 1).clone() : x;
  };
  for (const Shape& sizes : {Shape{2, 3, 4}, {1, 3, 4}, {2, 1, 4}, {2, 3, 1}, {2, 0, 4}}) {
    const Tensor a = grid({sizes[0], sizes[1]}), b = grid({sizes[1], sizes[2]});
    const Tensor wanted = sum(unsqueeze(a, 2) * b, 1);
    for (int turns = 0; turns < 8; ++turns) {
      const bool of_a = (turns & 1) != 0, of_b = (turns & 2) != 0, of_out = (turns & 4) != 0;
      const std::string equation =
          std::string(of_a ? "km," : "mk,") + (of_b ? "nk->" : "kn->") + (of_out ? "nm" : "mn");
      CAPTURE(equation);
      CHECK_VALUES(einsum(equation, {turned(a, of_a), turned(b, of_b)}), turned(wanted, of_out));
    }
  }
  CHECK_VALUES(einsum("ij,ji->ij", {grid({2, 2}), grid({2, 2})}), {1, 6, 6, 16});
}

TEST_CASE("norms, attention and losses") {
  const Tensor x = floats({1, 3, 0, 8}, Shape{2, 2});
  CHECK_VALUES(layer_norm(x, {2}, floats({2, 3}), floats({1, 1}), 0), {-1, 4, -1, 4});
  CHECK_VALUES(rms_norm(floats({1, 7}), {2}, {}, 0), {0.2, 1.4});
  CHECK_VALUES(group_norm(reshape(x, {1, 4}), 2, floats({1, 2, 3, 4}), {}, 0), {-1, 2, -3, 4});
  CHECK_VALUES(batch_norm(x, floats({1, 0}), floats({1, 4}), {}, {}, false, 0.1, 0),
               {0, 1.5, -1, 4});
  CHECK_VALUES(scaled_dot_product_attention(zeros({2, 1}), zeros({3, 1}), grid({3, 1}),
                                            {.causal = true, .query_offset = 1}),
               {1.5, 2});

  const Tensor log_p = log(floats({0.25, 0.75, 0.5, 0.5}, Shape{2, 2}));
  const double ln2 = std::log(2);
  CHECK_VALUES(nll_loss(log_p, integers({0, 1}), {.weight = floats({1, 3})}), Numbers{5 * ln2 / 4});
  CHECK_VALUES(cross_entropy(log_p + 5, integers({0, 1}),
                             {.reduction = Reduction::none, .label_smoothing = 0.2}),
               {0.9 * 2 * ln2 - 0.1 * std::log(0.75), ln2});
  CHECK_VALUES(cross_entropy(log_p, floats({1, 0, 0.5, 0.5}, Shape{2, 2})), Numbers{1.5 * ln2});
  const Tensor target = ones({2, 2});
  CHECK_VALUES(
      stack({mse_loss(x, target), l1_loss(x, target), huber_loss(x, target, Reduction::sum, 2)}),
      {13.5, 2.5, 14.5});
  CHECK_VALUES(binary_cross_entropy_with_logits(floats({0, -100}), floats({1, 1}), Reduction::none),
               {ln2, 100});
}

TEST_CASE("sampling") {
  manual_seed(4);
  const Tensor order = randperm(100, {.on = split_on(line(3), 0)});
  CHECK_VALUES(sort(order).values, arange(100));
  CHECK_LT(sum(eq(order, arange(100))).item<int>(), 8);

  const Tensor weights = floats({1, 0, 3, 6, 0});
  const auto shares = [](const Tensor& picks) { return mean(one_hot(picks, 5) * 1.0, 0); };
  CHECK_VALUES(shares(multinomial(weights, 20000, true)), {0.1, 0, 0.3, 0.6, 0}, 0.01);
  const Tensor pairs = multinomial(expand(weights, {20000, 5}), 2);
  CHECK_VALUES(shares(pairs(Slice{}, 0)), {0.1, 0, 0.3, 0.6, 0}, 0.01);
  CHECK_VALUES(shares(pairs(Slice{}, 1)), {0.1929, 0, 0.4833, 0.3238, 0}, 0.01);
  CHECK_ERROR(ValueError, multinomial(weights, 4), "at least 4");
  CHECK_ERROR(ValueError, multinomial(-weights, 1), "negative");

  CHECK_VALUES(mean(eq(dropout(ones({20000}), 0.2), 1.25) * 1.0), Numbers{0.8}, 0.01);
  CHECK_VALUES(cat({dropout(ones({2}), 1), dropout(ones({2}), 0.9, false)}), {0, 0, 1, 1});
}

TEST_CASE("bad input is a typed error that names the op and what it got") {
  const Tensor x = zeros({2, 4});
  CHECK_ERROR(ValueError, x + zeros({5}), "add:", "[2, 4]", "[5]");
  CHECK_ERROR(ValueError, -(x > 0), "neg:", "boolean");
  CHECK_ERROR(ValueError, maximum(x.to(DType::uint8), 300), "maximum:", "300", "uint8");
  CHECK_ERROR(ValueError, gelu(arange(2)), "gelu:", "int64");
  CHECK_ERROR(ValueError, remainder(arange(2), 0), "remainder:", "zero");
  CHECK_ERROR(ValueError, matmul(x, x), "matmul:", "[2, 4] and [2, 4]");
  CHECK_ERROR(ValueError, linear(x, zeros({3, 5})), "linear:", "[2, 4]", "[3, 5]");
  CHECK_ERROR(ValueError, linear(x, x.to(DType::float64)), "linear:", "float32", "float64");
  CHECK_ERROR(ValueError, linear(x, {}), "linear:", "undefined");
  CHECK_ERROR(IndexError, mean(x, 2), "mean:", "dimension 2", "[2, 4]");
  CHECK_ERROR(ValueError, sum(x, {1, -1}), "sum:", "twice");
  CHECK_ERROR(ValueError, argmax(zeros({2, 0}), 1), "argmax:", "[2, 0]");
  CHECK_ERROR(ValueError, reshape(x, {3, -1}), "reshape:", "[2, 4]", "[3, -1]");
  CHECK_ERROR(ValueError, cat({x, zeros({3, 5})}), "cat:", "[2, 4]", "[3, 5]");
  CHECK_ERROR(ValueError, split(x, {5, -1}, 1), "split:", "negative");
  CHECK_ERROR(ValueError, pad(x, {INT64_MAX, 1}), "pad:", "overflows");
  CHECK_ERROR(ValueError, einsum("ij,j$->i", {x, x}), "einsum:", "character 5");
  CHECK_ERROR(ValueError, conv2d(zeros({1, 3, 4, 4}), zeros({2, 2, 3, 3})),
              "conv2d:", "[1, 3, 4, 4]", "[2, 2, 3, 3]");
  CHECK_ERROR(ValueError, layer_norm(x, {5}), "layer_norm:", "[2, 4]", "[5]");
  CHECK_ERROR(IndexError, cross_entropy(x, integers({0, 4})), "cross_entropy:", "4");
  CHECK_ERROR(ValueError, cross_entropy(x, integers({0})), "cross_entropy:", "[2, 4]", "[1]");
  CHECK_ERROR(ValueError, mse_loss(x, zeros({3})), "mse_loss:", "[2, 4]", "[3]");
}
