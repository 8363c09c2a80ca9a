// Rotary positions, attention's window and the key-value cache.
#include "tests/support/tensors.h"

namespace testing {
namespace {

// Of (batch, heads, positions, width).
std::vector<DeviceMapping> head_layouts() {
  const DeviceMesh grid = cpu_mesh({{"dp", 2}, {"tp", 2}});
  return {cpu(),
          line(2),
          split_on(line(3), 0),
          split_on(line(2), 1),
          split_on(line(3), 2),
          split_on(line(2), 3),
          DeviceMapping(grid, {Sharded{0}, Sharded{1}})};
}

}  // namespace

TEST_CASE("rotary_embedding turns element i with element i + width / 2") {
  const Tensor x = floats({1, 2, 3, 4, 5, 6, 7, 8}, Shape{2, 4});
  const Tensor cos = floats({1, 0, 0.6, -1}, Shape{2, 2});
  const Tensor sin = floats({0, 1, 0.8, 0}, Shape{2, 2});
  const Numbers wanted{1, -4, 3, 2, 5 * 0.6 - 7 * 0.8, -6, 7 * 0.6 + 5 * 0.8, -8};
  CHECK_VALUES(rotary_embedding(x, cos, sin), wanted);
  const Tensor narrow = rotary_embedding(x.to(DType::bfloat16), cos, sin);
  CHECK(narrow.dtype() == DType::bfloat16);
  CHECK_VALUES(narrow, floats(wanted, Shape{2, 4}).to(DType::bfloat16), 0);
  CHECK(rotary_embedding(x.to(meta()), cos.to(meta()), sin.to(meta())).shape() == x.shape());
  CHECK(rotary_embedding(zeros({2, 0}), ones({1}), ones({1})).shape() == Shape{2, 0});

  CHECK_ERROR(ValueError, rotary_embedding(zeros({2, 3}), cos, sin), "rotary_embedding", "even");
  CHECK_ERROR(ValueError, rotary_embedding(x, x, sin), "cos", "[2, 4]", "[2, 2]");
  CHECK_ERROR(ValueError, rotary_embedding(x, cos, zeros({3, 2, 2})), "sin", "[3, 2, 2]");
  CHECK_ERROR(ValueError, rotary_embedding(x.to(DType::int64), cos, sin), "floats");
}

TEST_CASE("a window is a band of the causal mask, on every layout") {
  Dice dice(1);
  const Tensor q = dice.uniform({2, 4, 70, 4});
  const Tensor k = dice.uniform({2, 2, 75, 4});
  const Tensor v = dice.uniform({2, 2, 75, 4});
  for (const auto& [offset, window] :
       {std::pair<int64_t, int64_t>{5, 9}, {0, 69}, {0, 70}, {90, 30}, {90, 3}}) {
    const Tensor age = unsqueeze(arange(70) + offset, 1) - arange(75);
    const Tensor wanted =
        scaled_dot_product_attention(q, k, v, {.mask = logical_and(age >= 0, age < window)});
    for (const DeviceMapping& on : head_layouts()) {
      INFO(offset, " ", window, " ", to_string(on));
      CHECK_VALUES(
          scaled_dot_product_attention(q.to(on), k.to(on), v.to(on),
                                       {.causal = true, .query_offset = offset, .window = window}),
          wanted);
    }
  }
  CHECK_VALUES(
      scaled_dot_product_attention(
          q, k, v, {.causal = true, .query_offset = INT64_MAX, .window = INT64_MAX - 9}),
      scaled_dot_product_attention(q, k, v, {.causal = true, .query_offset = 100, .window = 91}));
  CHECK_ERROR(ValueError, scaled_dot_product_attention(q, k, v, {.window = 3}), "causal");
  CHECK_ERROR(ValueError, scaled_dot_product_attention(q, k, v, {.causal = true, .window = -1}),
              "window", "-1");
}

TEST_CASE("what a window hides has no effect, even if it is infinite") {
  Dice dice(2);
  const Tensor q = dice.uniform({1, 1, 9, 2});
  const Tensor keys = dice.uniform({1, 1, 9, 2});
  const auto later_queries = [&](const Tensor& k) {
    const Tensor query = leaf(q);
    const Tensor y = scaled_dot_product_attention(query, k, k, {.causal = true, .window = 3});
    sum(y).backward();
    return narrow(cat({y, query.grad()}), 2, 3, 6);
  };
  const Tensor spoilt = keys.clone();
  spoilt(0, 0, 0).fill_(INFINITY);
  CHECK_VALUES(later_queries(spoilt), later_queries(keys));
}

TEST_CASE("decoding through a cache equals attention over the whole sequence") {
  Dice dice(3);
  const Tensor q = dice.uniform({2, 4, 12, 4});
  const Tensor k = dice.uniform({2, 2, 12, 4});
  const Tensor v = dice.uniform({2, 2, 12, 6});
  for (const int64_t window : {0, 4}) {
    const Tensor wanted = scaled_dot_product_attention(q, k, v, {.causal = true, .window = window});
    for (const DeviceMapping& on : head_layouts()) {
      INFO(window, " ", to_string(on));
      nn::KeyValueCache cache(window);
      Tensors parts;
      for (const int64_t count : {3, 1, 0, 1, 6, 1}) {
        const int64_t first = cache.length();
        const auto next = [&](const Tensor& x) { return narrow(x, 2, first, count).to(on); };
        const auto [keys, values] = cache.append(next(k), next(v));
        parts.push_back(
            scaled_dot_product_attention(next(q), keys, values,
                                         {.causal = true, .query_offset = first, .window = window})
                .to(cpu()));
      }
      CHECK(cache.length() == 12);
      CHECK_VALUES(cat(parts, 2), wanted);
    }
  }
}

TEST_CASE("a cache is written in place, and on a mesh nothing moves") {
  const NoGradGuard no_grad;
  const DeviceMapping on(cpu_mesh({{"dp", 2}, {"tp", 2}}), {Sharded{0}, Sharded{1}});
  const Tensor x = ones({2, 2, 1, 4}, {.on = on});
  nn::KeyValueCache cache(3);
  const CollectiveLog log;
  const Tensor first = cache.append(x, x).first;
  const auto [keys, values] = cache.append(x * 2, x * 2);
  CHECK(keys.mapping() == on);
  CHECK(scaled_dot_product_attention(x, keys, values).mapping() == on);
  CHECK(log.records().empty());
  first.fill_(7);
  CHECK_VALUES(keys(0, 0, Slice{}, 0), Numbers{7, 2});
}

TEST_CASE("decoding copies neither a 16-bit weight nor a cache") {
  const TensorOptions narrow{.dtype = DType::bfloat16};
  const auto extra_bytes = [](const auto& work) {
    reset_peak_memory(cpu());
    const int64_t before = memory_stats(cpu()).live_bytes;
    static_cast<void>(work());
    return memory_stats(cpu()).peak_bytes - before;
  };
  constexpr int64_t kBytes = int64_t{1024} * 1024 * 2;  // Of the weight, and of the keys.
  const Tensor weight = ones({1024, 1024}, narrow);
  for (const int64_t rows : {1, 8, 12}) {
    const Tensor x = ones({rows, 1024}, narrow);
    CHECK(extra_bytes([&] { return linear(x, weight); }) < kBytes / 4);
    CHECK(extra_bytes([&] { return matmul(x, weight); }) < kBytes / 4);
  }
  const Tensor vector = ones({1024}, narrow);
  CHECK(extra_bytes([&] { return matmul(weight, vector); }) < kBytes / 4);

  nn::KeyValueCache cache(2100);
  const Tensor prompt = ones({2, 4, 2048, 64}, narrow);
  cache.append(prompt, prompt);
  const Tensor next = ones({2, 4, 1, 64}, narrow);
  const Tensor query = ones({2, 8, 1, 64}, narrow);
  CHECK(extra_bytes([&] {
          const auto [keys, values] = cache.append(next, next);
          return scaled_dot_product_attention(query, keys, values);
        }) < kBytes / 4);
}

TEST_CASE("a copy of a cache goes its own way") {
  const auto step = [](nn::KeyValueCache& cache, double value) {
    return flatten(cache.append(full({1, 1, 1, 1}, value), zeros({1, 1, 1, 1})).first);
  };
  nn::KeyValueCache cache(8);
  step(cache, 1);
  nn::KeyValueCache other = cache;
  const Tensor left = step(cache, 2);
  CHECK_VALUES(step(other, 3), Numbers{1, 3});
  CHECK_VALUES(left, Numbers{1, 2});
  cache = nn::KeyValueCache();
  CHECK_VALUES(step(cache, 4), Numbers{4});
}

TEST_CASE("gradients reach all that was appended to a cache") {
  const Tensor a = leaf(full({1, 1, 2, 1}, 2.0));
  const Tensor b = leaf(full({1, 1, 1, 1}, 5.0));
  nn::KeyValueCache cache;
  cache.append(a, a * 3);
  const auto [keys, values] = cache.append(b, b * 3);
  sum(keys * values).backward();
  CHECK_VALUES(a.grad(), Numbers{12, 12});
  CHECK_VALUES(b.grad(), Numbers{30});
}

TEST_CASE("a cache keeps its history if it grows or moves while no gradient is recorded") {
  for (const DeviceMapping& on : {DeviceMapping(cpu()), DeviceMapping(line(2))}) {
    for (const int64_t capacity : {1, 16}) {
      nn::KeyValueCache cache(capacity);
      const Tensor first = leaf(ones({1, 1, 1, 1})), other = ones({1, 1, 1, 1}, {.on = on});
      cache.append(first * 2, first);
      {
        const NoGradGuard no_grad;
        cache.append(other, other);
      }
      CHECK_VALUES(grad({sum(cache.append(first * 3, first).first)}, {first})[0], {5});
    }
  }
}

TEST_CASE("a cache refuses what does not continue it, and stays as it was") {
  const Tensor x = ones({2, 1, 3, 4});
  nn::KeyValueCache cache;
  cache.append(x, x);
  CHECK_ERROR(ValueError, cache.append(x(0), x(0)), "KeyValueCache", "(batch, heads");
  CHECK_ERROR(ValueError, cache.append(x, ones({2, 1, 2, 4})), "agree");
  CHECK_ERROR(ValueError, cache.append(ones({1, 1, 3, 4}), ones({1, 1, 3, 4})), "keys",
              "[2, 1, 3, 4]");
  CHECK_ERROR(ValueError, cache.append(x, x.to(DType::bfloat16)), "values", "float32");
  CHECK_ERROR(ShardingError, cache.append(x.to(line(2)), x.to(line(3))), "different devices");
  nn::KeyValueCache on_mesh;
  on_mesh.append(x.to(line(2)), x.to(line(2)));
  CHECK_ERROR(ShardingError, on_mesh.append(x.to(line(3)), x.to(line(3))), "different devices");
  CHECK_ERROR(ValueError, nn::KeyValueCache(-1), "capacity");
  CHECK(cache.length() == 3);
  CHECK_VALUES(cache.append(x, x).second, ones({2, 1, 6, 4}));
  CHECK(nn::KeyValueCache().append(x.to(meta()), x.to(meta())).first.device().is_meta());
}

TEST_CASE("a cache takes keys from the CPU before or after those on a mesh") {
  const Tensor on_cpu = zeros({2, 1, 1, 1});
  const Tensor split = ones({2, 1, 1, 1}, {.on = split_on(line(2), 0)});
  nn::KeyValueCache cache(8);
  cache.append(on_cpu, on_cpu);
  cache.append(split, split);
  const Tensor keys = cache.append(on_cpu, on_cpu).first;
  CHECK(keys.mapping() == split.mapping());
  CHECK_VALUES(keys, {0, 1, 0, 0, 1, 0});
}

}  // namespace testing
