#include <numbers>

#include "tests/ops/training_support.h"

namespace testing {
namespace {

using doctest::Contains;

double weighted_sum(const Tensor& x, double phase) {
  return sum(x * wave(x.shape(), phase)).item<double>();
}

// From PyTorch, with the i-th parameter by name set to wave(shape, i + 1).
struct Recorded {
  std::string entries;
  Shape shape;
  double output;     // weighted_sum(y, 0.5)
  double gradients;  // The total of weighted_sum(gradient, 0.25), for that loss.
};

template <class M, class... Args>
M check_layer(M layer, const Recorded& recorded, const Args&... args) {
  CAPTURE(recorded.entries);
  CHECK(entries_of(layer) == recorded.entries);
  StateDict by_name;
  for (const Tensor& parameter : layer.parameters())
    by_name[parameter.name().value_or("")] = parameter;
  double phase = 0;
  for (const auto& [name, parameter] : by_name) {
    parameter.detach().copy_(wave(parameter.shape(), ++phase));
  }
  const Tensor y = layer(args...);
  REQUIRE(y.shape() == recorded.shape);
  const Tensor loss = sum(y * wave(y.shape(), 0.5));
  loss.backward();
  double gradients = 0;
  for (const Tensor& parameter : layer.parameters())
    gradients += weighted_sum(parameter.grad(), 0.25);
  CHECK_VALUES(loss, {recorded.output}, 1e-4);
  CHECK(gradients == doctest::Approx(recorded.gradients).epsilon(1e-4));
  return layer;
}

TEST_CASE("layers give PyTorch's names, shapes, values and gradients") {
  check_layer(nn::Linear(3, 2), {"bias[2] weight[2, 3]", {4, 2}, -0.255869, 0.581544},
              wave({4, 3}));
  check_layer(nn::Linear(3, 2, false), {"weight[2, 3]", {4, 2}, -1.17291, 0.204381}, wave({4, 3}));
  check_layer(nn::Conv1d(4, 6, 3, {.stride = 2, .padding = 1, .groups = 2}),
              {"bias[6] weight[6, 2, 3]", {2, 6, 4}, 18.8549, 9.59498}, wave({2, 4, 7}));
  check_layer(nn::Conv2d(2, 3, {3, 2}, {.padding = 1, .dilation = {1, 2}}),
              {"bias[3] weight[3, 2, 3, 2]", {2, 3, 5, 4}, 26.1305, 0.057116}, wave({2, 2, 5, 4}));
  check_layer(nn::ConvTranspose2d(4, 6, 3, {.stride = 2, .groups = 2}, true, 1),
              {"bias[6] weight[4, 3, 3, 3]", {2, 6, 8, 6}, 22.08, 19.1932}, wave({2, 4, 3, 2}));
  check_layer(nn::Embedding(5, 3, 1), {"weight[5, 3]", {4, 3}, -0.180714, -1.60702},
              tensor({4, 1, 0, 4}, {4}));
  check_layer(nn::LayerNorm(5, 0.1), {"bias[5] weight[5]", {2, 3, 5}, 2.31517, 2.63047},
              wave({2, 3, 5}));
  check_layer(nn::RMSNorm(5, 0.1), {"weight[5]", {2, 3, 5}, 4.31659, 2.35527}, wave({2, 3, 5}));
  check_layer(nn::GroupNorm(2, 4, 0.1), {"bias[4] weight[4]", {2, 4, 3}, 1.7961, 6.07617},
              wave({2, 4, 3}));
  check_layer(nn::BatchNorm1d(3),
              {"bias[3] num_batches_tracked[] running_mean[3] running_var[3] weight[3]",
               {5, 3},
               2.94249,
               5.58796},
              wave({5, 3}));
  check_layer(nn::Sequential(nn::Linear(3, 4), relu, nn::Linear(4, 2)),
              {"0.bias[4] 0.weight[4, 3] 2.bias[2] 2.weight[2, 4]", {5, 2}, -1.85544, 0.607726},
              wave({5, 3}));
  check_layer(nn::MultiheadAttention(6, 2),
              {"in_proj_bias[18] in_proj_weight[18, 6] out_proj.bias[6] out_proj.weight[6, 6]",
               {2, 3, 6},
               2.84108,
               -7.61486},
              wave({2, 3, 6}), AttentionOptions{.causal = true});
  check_layer(nn::MultiheadAttention(6, 3, 0, false),
              {"in_proj_weight[18, 6] out_proj.weight[6, 6]", {2, 3, 6}, 8.63956, 11.5082},
              wave({2, 3, 6}), wave({2, 4, 6}, 7), wave({2, 4, 6}, 8));
}

TEST_CASE("batch norm keeps PyTorch's running statistics, and uses them in eval mode") {
  const Tensor x = wave({3, 2, 2, 2});
  nn::BatchNorm2d norm =
      check_layer(nn::BatchNorm2d(2, 0.1, 0.3),
                  {"bias[2] num_batches_tracked[] running_mean[2] running_var[2] weight[2]",
                   {3, 2, 2, 2},
                   13.0371,
                   5.54301},
                  x);
  norm.eval();
  CHECK(weighted_sum(norm(x), 0.5) == doctest::Approx(10.698723));
  CHECK_VALUES(norm.running_mean, {0.03245502, 0.01719872});
  CHECK_VALUES(norm.running_var, {0.8459413, 0.7819797});
  CHECK(norm.num_batches_tracked.item<int>() == 1);

  norm.train();
  sum(square(recompute([&](const Tensors& in) { return Tensors{norm(in[0])}; }, {x})[0]))
      .backward();
  CHECK(norm.num_batches_tracked.item<int>() == 2);
}

TEST_CASE("dropout acts only in training, which reaches every child") {
  nn::Sequential net{nn::Dropout(0.5)};
  const nn::MultiheadAttention& attention = net.push_back(nn::MultiheadAttention(4, 2, 0.5));
  const Tensor x = wave({2, 8, 4});
  CHECK_FALSE(allclose(attention(x), attention(x)));
  net.eval();
  CHECK_FALSE(attention.is_training());
  CHECK(allclose(net(x), attention(x)));
  const Tensor dropped = nn::Dropout(0.5)(ones({4000}));
  CHECK_VALUES(amax(dropped), Numbers{2});
  CHECK_VALUES(mean(dropped), Numbers{1}, 0.04);
}

TEST_CASE("initial values have PyTorch's distributions") {
  manual_seed(3);
  const auto check_normal = [](const Tensor& x, double deviation) {
    CHECK_VALUES(stddev(x) / deviation, Numbers{1}, 0.02);
    CHECK_VALUES(mean(x) / deviation, Numbers{0}, 0.05);
    CHECK(amax(x).item<double>() > 3 * deviation);
  };
  const auto check_uniform = [](const Tensor& x, double bound) {
    CHECK_VALUES(stack({amin(x), amax(x), stddev(x) * std::numbers::sqrt3}) / bound, {-1, 1, 1},
                 0.02);
  };
  const nn::Linear dense(25, 4000);
  check_uniform(dense.weight, 0.2);
  check_uniform(dense.bias, 0.2);
  check_uniform(nn::Conv1d(10, 400, 5, {.groups = 2}).weight, 0.2);
  check_uniform(nn::Conv2d(4, 400, 5).weight, 0.1);
  check_uniform(nn::ConvTranspose2d(400, 4, 5).weight, 0.1);
  check_normal(nn::Embedding(100, 100).weight, 1);
  CHECK_VALUES(nn::Embedding(3, 2, -1).weight(2), {0, 0});
  const nn::MultiheadAttention attention(96, 2);
  check_uniform(attention.in_proj_weight, 0.125);
  CHECK_VALUES(sum(abs(attention.out_proj.bias)) + sum(abs(attention.in_proj_bias)), Numbers{0});

  const Tensor w = zeros({100, 50, 4}, {.requires_grad = true});  // Fan in 200, fan out 400.
  check_uniform(nn::init::uniform(w, 1, 5) - 3, 2);
  check_normal(nn::init::normal(w, 1, 5) - 1, 5);
  check_uniform(nn::init::xavier_uniform(w, 2), 0.2);
  check_normal(nn::init::xavier_normal(w), 0.057735);
  check_uniform(nn::init::kaiming_uniform(w), 0.173205);
  check_normal(nn::init::kaiming_normal(w, 1, nn::init::Fan::out), 0.05);

  manual_seed(3);
  const Tensor whole = nn::init::xavier_normal(zeros({5, 3}));
  manual_seed(3);
  CHECK(
      allclose(nn::init::xavier_normal(zeros({5, 3}, {.on = split_on(line(2), 0)})), whole, 0, 0));
}

TEST_CASE("layers refuse bad sizes and options by name") {
  CHECK_THROWS_WITH_AS(nn::Linear(-1, 2), Contains("Linear"), ValueError);
  CHECK_THROWS_WITH_AS(nn::Conv2d(3, 4, 3, {.groups = 2}), Contains("2 groups"), ValueError);
  CHECK_THROWS_WITH_AS(nn::Conv1d(3, 4, {3, 3}), Contains("kernel size"), ValueError);
  CHECK_THROWS_AS(nn::Conv2d(3, 4, 0), ValueError);
  CHECK_THROWS_AS(nn::GroupNorm(0, 4), ValueError);
  CHECK_THROWS_AS(nn::LayerNorm(4, -1), ValueError);
  CHECK_THROWS_AS(nn::Dropout(1.5), ValueError);
  CHECK_THROWS_WITH_AS(nn::MultiheadAttention(6, 4), Contains("4 heads"), ValueError);
  CHECK_THROWS_AS(nn::MultiheadAttention(6, 2)(ones({3, 6})), ValueError);
  CHECK_THROWS_AS(nn::BatchNorm2d(3)(ones({2, 3})), ValueError);
  CHECK_THROWS_AS(nn::BatchNorm1d(3)(ones({2, 3, 1, 1})), ValueError);
  CHECK_THROWS_AS(nn::init::xavier_normal(zeros({3})), ValueError);
  CHECK_THROWS_AS(nn::init::uniform(arange(3)), ValueError);
}

TEST_CASE("an encoder layer is attention and a feed-forward net, each with a residual and a norm") {
  const Tensor x = randn({2, 3, 8});
  nn::TransformerEncoderLayer after(8, 2, {.hidden = 5});
  after.eval();
  Tensor h = after.norm1(x + after.self_attn(x, {.causal = true}));
  CHECK_VALUES(after(x, {.causal = true}), after.norm2(h + after.linear2(relu(after.linear1(h)))));
  const nn::TransformerEncoderLayer before(
      8, 2, {.hidden = 5, .dropout = 0, .norm_first = true, .gelu = true});
  h = x + before.self_attn(before.norm1(x));
  CHECK_VALUES(before(x), h + before.linear2(gelu(before.linear1(before.norm2(h)))));
}

TEST_CASE("PyTorch's causal mask over cached keys is refused too") {
  const nn::MultiheadAttention attention(8, 2);
  const Tensor queries = randn({1, 3, 8}), keys = randn({1, 5, 8});
  const Tensor future = arange(5) > unsqueeze(arange(2, 5), 1);
  CHECK_ERROR(ValueError, attention(queries, keys, keys, {.mask = future}), "logical_not");
  CHECK_VALUES(attention(queries, keys, keys, {.mask = !future}),
               attention(queries, keys, keys, {.causal = true, .query_offset = 2}));
  CHECK_NOTHROW(attention(queries, keys, keys, {.mask = expand(arange(5) > 1, {3, 5})}));
}

}  // namespace
}  // namespace testing
