#include <cmath>

#include "tests/backends/arrays.h"

namespace shardgrad::detail::test {
namespace {

constexpr int64_t kDepth = 5, kValueDepth = 9;
constexpr double kScale = 0.375;

struct Case {
  int64_t batch = 1, heads = 1, key_heads = 1, queries, keys;
  std::optional<int64_t> first_query;
  const Strided* mask = nullptr;
  double keep = 1;
  int64_t window = 0;

  [[nodiscard]] Shape scores() const { return {batch, heads, queries, keys}; }
  // Of q, k, v and out.
  [[nodiscard]] std::array<Shape, 4> shapes() const {
    return {Shape{batch, heads, queries, kDepth}, Shape{batch, key_heads, keys, kDepth},
            Shape{batch, key_heads, keys, kValueDepth}, Shape{batch, heads, queries, kValueDepth}};
  }
  [[nodiscard]] Distribution dropout() const {
    return {Distribution::Kind::bernoulli, {3, 4}, 0, 0, keep};
  }
  [[nodiscard]] GlobalIndex score_index() const { return {7, row_major_strides(scores())}; }
};

// What the mask and causality add to each score.
Values score_offsets(const Case& c) {
  Values offsets(numel(c.scores()));
  if (c.mask != nullptr) offsets = values_of(c.mask->broadcast_to(c.scores()));
  for (int64_t i = 0; i < std::ssize(offsets); ++i) {
    if (c.mask != nullptr && c.mask->dtype == DType::boolean) offsets[i] = std::log(offsets[i]);
    if (!c.first_query) continue;
    const int64_t age = *c.first_query + i / c.keys % c.queries - i % c.keys;
    if (age < 0 || (c.window > 0 && age >= c.window)) offsets[i] = -kInfinity;
  }
  return offsets;
}

// From q, k, v and the gradient of out: the gradients of the three, out, and log_sum.
std::array<Values, 5> reference(const Case& c, const std::array<Values, 4>& given) {
  const auto& [q, k, v, out_grad] = given;
  std::array answers{Values(q.size()), Values(k.size()), Values(v.size()), Values(out_grad.size()),
                     Values(c.batch * c.heads * c.queries)};
  auto& [q_grad, k_grad, v_grad, out, log_sum] = answers;
  const Array draws(c.scores(), DType::boolean);
  backend().random(draws, c.dropout(), c.score_index());
  const Values kept = values_of(draws), offsets = score_offsets(c);
  for (int64_t i = 0; i < std::ssize(log_sum); ++i) {
    const int64_t first_key = i / c.queries / (c.heads / c.key_heads) * c.keys;
    Values weights(c.keys), weight_grads(c.keys);
    double total = 0, expected_grad = 0;
    for (int64_t j = 0; j < c.keys; ++j) {
      double dot = 0;
      for (int d = 0; d < kDepth; ++d) dot += q[i * kDepth + d] * k[(first_key + j) * kDepth + d];
      total += weights[j] = std::exp(dot * kScale + offsets[i * c.keys + j]);
    }
    log_sum[i] = std::log(total);
    if (total == 0) continue;
    for (int64_t j = 0; j < c.keys; ++j) {
      weights[j] /= total;
      const double factor = kept[i * c.keys + j] == 0 ? 0 : 1 / c.keep;
      for (int64_t d = 0, o = i * kValueDepth; d < kValueDepth; ++d, ++o) {
        const int64_t value = (first_key + j) * kValueDepth + d;
        out[o] += weights[j] * factor * v[value];
        v_grad[value] += weights[j] * factor * out_grad[o];
        weight_grads[j] += factor * v[value] * out_grad[o];
      }
      expected_grad += weights[j] * weight_grads[j];
    }
    for (int64_t j = 0; j < c.keys; ++j) {
      const double dot_grad = weights[j] * (weight_grads[j] - expected_grad) * kScale;
      for (int d = 0; d < kDepth; ++d) {
        q_grad[i * kDepth + d] += dot_grad * k[(first_key + j) * kDepth + d];
        k_grad[(first_key + j) * kDepth + d] += dot_grad * q[i * kDepth + d];
      }
    }
  }
  return answers;
}

void check_attention(const Case& c) {
  INFO("scores of ", to_string(c.scores()));
  const std::array shapes = c.shapes();
  std::array<Values, 4> given;
  for (size_t i = 0; i < 4; ++i) {
    given[i] = values_of(random_array(shapes[i], DType::float32, Order::row_major, i));
  }
  const std::array expected = reference(c, given);
  for_each_variant([&](DType dtype, Order order) {
    std::vector<Array> in, results;
    for (size_t i = 0; i < 4; ++i) {
      in.emplace_back(shapes[i], given[i], dtype, order);
      results.emplace_back(shapes[i], dtype, order);
    }
    results.emplace_back(Shape{c.batch, c.heads, c.queries}, compute_type(dtype), order);
    const Attention attention{in[0],       in[1],           in[2],   results[3],
                              results[4],  c.mask,          kScale,  c.first_query,
                              c.dropout(), c.score_index(), c.window};
    backend().attend(attention);
    backend().attend_backward(results[0], results[1], results[2], attention, in[3]);
    for (size_t i = 0; i < results.size(); ++i) {
      CAPTURE(i);
      CHECK_VALUES(results[i], expected[i]);
    }
  });
}

}  // namespace

TEST_CASE("attention and its backward match the definition") {
  check_attention({.batch = 2, .heads = 4, .key_heads = 2, .queries = 7, .keys = 19});
  check_attention({.queries = 101, .keys = 101, .first_query = 0});
  check_attention({.heads = 2, .queries = 1, .keys = 40, .first_query = 33});
  check_attention({.queries = 60, .keys = 9, .first_query = -51});
  check_attention({.batch = 2, .heads = 6, .key_heads = 2, .queries = 1, .keys = 21});
  check_attention({.heads = 2, .queries = 1, .keys = 4, .first_query = -1});
}

TEST_CASE("a window hides a query's older keys") {
  check_attention({.queries = 101, .keys = 101, .first_query = 0, .window = 20});
  check_attention({.queries = 53, .keys = 60, .first_query = 7, .window = 1});
  check_attention({.queries = 60, .keys = 9, .first_query = 2, .window = 3});  // Beyond the keys.
  const Array added = random_array({2, 1, 1, 70}, DType::float32, Order::row_major, 9);
  for (const int64_t queries : {1, 50}) {
    check_attention({.batch = 2,
                     .heads = 4,
                     .key_heads = 2,
                     .queries = queries,
                     .keys = 70,
                     .first_query = 18,
                     .mask = &added,
                     .keep = 0.7,
                     .window = 11});
  }
}

TEST_CASE("attention drops out what a Bernoulli draw over the scores does") {
  check_attention(
      {.batch = 2, .heads = 2, .queries = 9, .keys = 21, .first_query = 5, .keep = 0.7});
  check_attention({.queries = 3, .keys = 4, .keep = 0});
}

TEST_CASE("a query that a mask hides from every key gets zeros") {
  const Array keeps({3, 3}, {1, 0, 1, 0, 0, 0, 0, 1, 1}, DType::boolean, Order::column_major);
  check_attention({.heads = 2, .queries = 3, .keys = 3, .mask = &keeps});
  const Array added({2, 1, 1, 2}, {0.5, -1, -kInfinity, -kInfinity}, DType::float16);
  check_attention({.batch = 2, .queries = 3, .keys = 2, .first_query = 0, .mask = &added});
}

TEST_CASE("attention takes empty shards") {
  check_attention({.heads = 0, .key_heads = 0, .queries = 3, .keys = 4});
  check_attention({.heads = 0, .queries = 3, .keys = 4});
  check_attention({.queries = 0, .keys = 4});
  check_attention({.queries = 3, .keys = 0});
}

TEST_CASE("huge scores keep their weights, forward and backward") {
  for (const double score : {-1e30, 1e9}) {
    for_each_isa([&] {
      const Array q({1, 1, 1, 1}, Values{score}), k({1, 1, 2, 1}, {1, 1}), v(k.shape, {2, 4});
      const Array out(q.shape), log_sum({1, 1, 1}), q_grad(q.shape), k_grad(k.shape),
          v_grad(k.shape);
      const Attention attention{q, k, v, out, log_sum, nullptr, 0.3, {}, {.probability = 1}};
      backend().attend(attention);
      backend().attend_backward(q_grad, k_grad, v_grad, attention, Array(q.shape, Values{1}));
      CHECK(values_of(out) == Values{3});
      CHECK(values_of(v_grad) == Values{0.5, 0.5});
    });
  }
}

}  // namespace shardgrad::detail::test
