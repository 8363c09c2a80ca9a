#include "tests/backends/arrays.h"

namespace shardgrad::detail::test {

// The answers that come with the authors' Random123 library.
TEST_CASE("Philox gives its known answers") {
  CHECK(philox({0, 0}, 0) == RandomWords{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  CHECK(philox({UINT64_MAX, UINT64_MAX}, UINT64_MAX) ==
        RandomWords{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd});
  CHECK(philox({0x299f31d0a4093822, 0x0370734413198a2e}, 0x85a308d3243f6a88) ==
        RandomWords{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1});
}

TEST_CASE("a random element depends on its global index alone") {
  using enum Distribution::Kind;
  const Draw draw{0x123456789abcdef, 0xfedcba9876};
  const auto check = [&](const Distribution& distribution, DType dtype, const auto& value_at) {
    for (const int64_t step : {1, 3}) {
      // The first row passes from block 2^32 - 1 to the next.
      const GlobalIndex index{(int64_t{1} << 34) - 21, {1001, step}};
      Values expected;
      for (int64_t i = 0; i < 450; ++i) {
        expected.push_back(value_at(index.first + i / 150 * 1001 + i % 150 * step));
      }
      for_each_isa([&] {
        for (const Order order : kOrders) {
          const Array out({3, 150}, dtype, order);
          backend().random(out, distribution, index);
          CHECK(distance(values_of(out), expected) < 1e-14);
        }
      });
    }
  };
  const auto word = [&](int64_t i) { return philox(draw, i / 4)[i % 4]; };
  const auto wide = [&](int64_t i) { return wide_word(philox(draw, i / 2), i % 2); };
  check({uniform, draw}, DType::float32, [&](int64_t i) { return (word(i) >> 8) * 0x1p-24; });
  check({uniform, draw}, DType::float16, [&](int64_t i) { return (word(i) >> 21) * 0x1p-11; });
  check({uniform, draw}, DType::bfloat16, [&](int64_t i) { return (word(i) >> 24) * 0x1p-8; });
  check({uniform, draw}, DType::float64, [&](int64_t i) { return (wide(i) >> 11) * 0x1p-53; });
  check({integer, draw, -5, 11}, DType::int32, [&](int64_t i) { return (wide(i) >> 60) - 5.0; });
  check({normal, draw}, DType::float64,
        [&](int64_t i) { return standard_normals(philox(draw, i / 2))[i % 2]; });
  for (const double p : {0.0, 0.3, 1.0}) {
    check({bernoulli, draw, 0, 0, p}, DType::boolean,
          [&](int64_t i) { return word(i) * 0x1p-32 < p; });
  }
}

TEST_CASE("normal draws are the Box-Muller transform of their blocks") {
  const Draw draw{7, 3};
  Values expected;
  for (int64_t i = 5; i < 2505; ++i)
    expected.push_back(standard_normals(philox(draw, i / 2))[i % 2]);
  for_each_isa([&] {
    const Array out({2500}, DType::float64);
    backend().random(out, {Distribution::Kind::normal, draw}, {5, {1}});
    CHECK(distance(values_of(out), expected) < 1e-15);
  });
}

TEST_CASE("normal draws have mean 0 and variance 1") {
  const Array out({40000});
  backend().random(out, {Distribution::Kind::normal, {1, 2}}, {0, {1}});
  double sum = 0, squares = 0;
  for (const double value : values_of(out)) {
    sum += value;
    squares += value * value;
  }
  CHECK(std::abs(sum / 40000) < 0.02);
  CHECK(std::abs(squares / 40000 - 1) < 0.03);
}

}  // namespace shardgrad::detail::test
