#include <bit>
#include <cmath>

#include "backends/cpu/simd/isa.h"
#include "tests/backends/arrays.h"

namespace shardgrad::detail::test {
namespace {

const Values kSpecial{0.0,    -0.0,   1,     -1,    0.5,   -2.5,  kInfinity, -kInfinity,
                      NAN,    1e-45,  1e-39, -1e-9, 88.72, 88.73, -87.5,     -103,
                      -104.5, 3.4e38, -3e38, 4,     1e5,   -1e20, 32768};

// How many floats lie between the two, where 0 and -0 count as far apart.
int64_t ulps_apart(float a, float b) {
  if (std::isnan(a) && std::isnan(b)) return 0;
  if (std::isnan(a) || std::isnan(b) || std::signbit(a) != std::signbit(b)) return INT64_MAX;
  if (std::isinf(a) != std::isinf(b)) return INT64_MAX;
  return std::abs(int64_t{std::bit_cast<int32_t>(a)} - std::bit_cast<int32_t>(b));
}

}  // namespace

TEST_CASE("vector maths is within a few ulp of libm, special values too") {
  Values inputs = kSpecial;
  for (uint64_t bits = 0; bits < uint64_t{1} << 32; bits += 858'983) {
    inputs.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  }
  for (int i = -3000; i <= 3000; ++i) inputs.push_back(i / 601.0);
  for (int i = -300; i <= 300; ++i) inputs.push_back(i * 37 * M_PI_2);
  const Array in({std::ssize(inputs)}, inputs);
  const Array out(in.shape);
  const std::vector<std::pair<Formula, double (*)(double)>> functions{
      {Formula::exp, std::exp},     {Formula::expm1, std::expm1},     {Formula::log, std::log},
      {Formula::log1p, std::log1p}, {Formula::sin, std::sin},         {Formula::cos, std::cos},
      {Formula::tanh, std::tanh},   {Formula::erf, std::erf},         {Formula::sqrt, std::sqrt},
      {Formula::floor, std::floor}, {Formula::round, std::nearbyint}, {Formula::ceil, std::ceil},
      {Formula::log2, std::log2},   {Formula::log10, std::log10},     {Formula::atan, std::atan},
      {Formula::asin, std::asin},   {Formula::acos, std::acos},       {Formula::atanh, std::atanh}};
  for_each_isa([&] {
    for (const auto& function : functions) {
      backend().map(out, {function.first, DType::float32, {in}});
      std::pair<int64_t, float> worst{0, 0};
      for (size_t i = 0; i < inputs.size(); ++i) {
        const float x = in.as<float>()[i];
        const int64_t error = ulps_apart(out.as<float>()[i], function.second(x));
        if (error > worst.first) worst = {error, x};
      }
      INFO("formula ", static_cast<int>(function.first), " at ", worst.second);
      CHECK(worst.first <= 4);
    }
  });
}

TEST_CASE("a float32 power is within an ulp of libm's, over the whole range of results") {
  Values bases, exponents;
  for (uint32_t bits = 1; bits < 0x7F800000; bits += 3'000'017) {
    const double base = std::bit_cast<float>(bits);
    for (const double logarithm : {-200.0, -103.0, -80.0, -0.3, 1e-3, 7.0, 88.5, 1e6}) {
      bases.push_back(base);
      exponents.push_back(static_cast<float>(logarithm / std::log(base)));
    }
  }
  const Array a({std::ssize(bases)}, bases), b(a.shape, exponents), out(a.shape);
  for_each_isa([&] {
    backend().map(out, {Formula::pow, DType::float32, {a, b}});
    int64_t worst = 0;
    for (size_t i = 0; i < bases.size(); ++i) {
      worst = std::max(worst, ulps_apart(out.as<float>()[i], std::pow(bases[i], exponents[i])));
    }
    CHECK(worst <= 1);
  });
}

TEST_CASE("float64 maths is within a few ulp of libm in long double") {
  Values inputs = kSpecial;
  inputs.insert(inputs.end(), {5e-324, 1e-310, 709.7, 709.9, -708.5, -745, -746, 1.7e308});
  for (uint64_t i = 0; i < 2000; ++i)
    inputs.push_back(std::bit_cast<double>(i * 0x9E3779B97F4A7C15));
  for (int i = -1000; i <= 1000; ++i) inputs.insert(inputs.end(), {i / 201.0, i * 7 * M_PI_2});
  const Array in({std::ssize(inputs)}, inputs, DType::float64);
  const Array out(in.shape, DType::float64);
  using Long = long double;
  const std::vector<std::tuple<Formula, double, Long (*)(Long)>> functions{
      {Formula::exp, 0, std::exp},
      {Formula::expm1, 0, std::expm1},
      {Formula::log, 0, std::log},
      {Formula::log1p, 0, std::log1p},
      {Formula::log2, 0, std::log2},
      {Formula::sin, 0, std::sin},
      {Formula::cos, 0, std::cos},
      {Formula::tan, 0, std::tan},
      {Formula::tanh, 0, std::tanh},
      {Formula::erf, 0, std::erf},
      {Formula::sinh, 0, std::sinh},
      {Formula::cosh, 0, std::cosh},
      {Formula::atan, 0, std::atan},
      {Formula::atan2, -0.0, [](Long x) { return std::atan2(x, -0.0L); }},
      {Formula::atan2, -kInfinity, [](Long x) { return std::atan2(x, Long{-kInfinity}); }},
      {Formula::pow, 0.75, [](Long x) { return std::pow(x, 0.75L); }},
      {Formula::pow, -130.5, [](Long x) { return std::pow(x, -130.5L); }}};
  for_each_isa([&] {
    for (const auto& [formula, second, function] : functions) {
      backend().map(out, {formula, DType::float64, {in, Scalar(second)}});
      std::pair<uint64_t, double> worst{0, 0};
      for (size_t i = 0; i < inputs.size(); ++i) {
        const double got = out.as<double>()[i];
        const auto wanted = static_cast<double>(function(inputs[i]));
        if (std::isnan(got) && std::isnan(wanted)) continue;
        const auto [low, high] =
            std::minmax({std::bit_cast<uint64_t>(got), std::bit_cast<uint64_t>(wanted)});
        worst = std::max(worst, {high - low, inputs[i]});
      }
      const int number = static_cast<int>(formula);
      INFO("formula ", number, " at ", worst.second);
      CHECK(worst.first <= 6);
    }
  });
}

TEST_CASE("every formula gives in float32 what it gives in float64") {
  Values values = values_of(random_array({40}, DType::float32, Order::row_major));
  values.insert(values.end(), {0.0, -0.0, 1, -1, kInfinity, -kInfinity, NAN});
  const Shape shape{std::ssize(values), std::ssize(values)};
  const Array a({shape[0]}, values);
  const Array b({shape[0], 1}, values);
  const Array c = random_array(shape, DType::float32, Order::column_major);
  for (size_t i = 0; i < kFormulaCount; ++i) {
    CAPTURE(i);
    const auto run = [&](DType dtype) {
      const Array out(shape, dtype);
      backend().map(out, {static_cast<Formula>(i), dtype, {a, b, c, Scalar(0.75)}});
      return values_of(out);
    };
    const Values expected = run(DType::float64);
    for_each_isa([&] { CHECK(distance(run(DType::float32), expected) < 2e-6); });
  }
}

TEST_CASE("map broadcasts and converts operands of any strides") {
  for (const Shape& shape : {Shape{3, 5, 7}, Shape{2, 1, 1100}, Shape{2, 0, 3}, Shape{1, 1, 1}}) {
    for_each_variant([&](DType dtype, Order order) {
      const Array a = random_array(shape, dtype, order);
      const Array b = random_array({shape[1], 1}, DType::int32, order);
      const Values factors = values_of(b);
      Values expected = values_of(a);
      for (int64_t i = 0; i < a.numel(); ++i) {
        expected[i] = expected[i] * factors[i / shape[2] % shape[1]] + 0.5;
      }
      const Expression expression{Formula::multiply_add, compute_type(dtype), {a, b, Scalar(0.5)}};
      const Array out(shape, dtype);
      backend().map(out, expression);
      CHECK_VALUES(out, expected);
      backend().map(a, expression);
      CHECK_VALUES(a, expected);
    });
  }
}

TEST_CASE("a large map takes operands that each lie in their own order") {
  for (const Shape& shape :
       {Shape{70, 1, 300}, Shape{2, 3, 5500}, Shape{3, 67, 90}, Shape{90, 70, 3}}) {
    for (const DType dtype : kFloatTypes) {
      for (const Order order : kOrders) {
        const Array a = random_array(shape, dtype, order, 1);
        const Array b = random_array(shape, DType::float32, Order::column_major, 2);
        const Array c = random_array({shape[0], 1, shape[2]}, dtype, Order::column_major, 3);
        const Values second = values_of(b), third = values_of(c.broadcast_to(shape));
        Values expected = values_of(a);
        for (size_t i = 0; i < expected.size(); ++i) {
          expected[i] = (expected[i] - third[i]) * second[i] * 0.5;
        }
        const Expression expression{
            Formula::softmax_backward, compute_type(dtype), {a, b, c, Scalar(0.5)}};
        for (const Array& out : {Array(shape, dtype), a}) {
          backend().map(out, expression);
          CHECK_VALUES(out, expected);
        }
      }
    }
  }
}

TEST_CASE("a map writes nothing past the end of a row") {
  for_each_isa([] {
    for (int64_t count = 0; count < 35; ++count) {
      const Array out({count + 16});
      fill(out.sliced(0, 0, count), 3);
      Values expected(count, 3);
      expected.resize(count + 16, NAN);
      CHECK_VALUES(out, expected);
    }
  });
}

TEST_CASE("integer formulas are exact, and refuse to divide by zero") {
  const Array out({2}, DType::int64);
  const Array in({2}, {-7, 0x1p62}, DType::int64);
  backend().map(out, {Formula::add, DType::int64, {in, Scalar(1)}});
  CHECK(out.as<int64_t>()[1] == (int64_t{1} << 62) + 1);
  backend().map(out, {Formula::remainder, DType::int64, {in, Scalar(3)}});
  CHECK(values_of(out) == Values{2, 1});
  CHECK_THROWS_AS(backend().map(out, {Formula::remainder, DType::int64, {in, Scalar(0)}}),
                  ValueError);
  CHECK_THROWS_AS(backend().map(out, {Formula::exp, DType::int64, {in}}), ValueError);
}

TEST_CASE("copy goes between any two arrangements") {
  for (const Shape& shape :
       {Shape{37, 170}, Shape{3, 9, 2, 21}, Shape{10, 5}, Shape{13, 11}, Shape{}, Shape{4, 0}}) {
    for_each_variant([&](DType dtype, Order order) {
      const Array in = random_array(shape, DType::float32, order);
      const Values expected = values_of(in);
      for (const Order other : {Order::row_major, Order::second_last}) {
        const Array out(shape, dtype, other);
        copy(out, in);
        CHECK(distance(values_of(out), expected) == 0);
      }
    });
  }
  const Array out({2, 3}, DType::uint8);
  copy(out, Array({2, 1}, {4, 5}));
  CHECK(values_of(out) == Values{4, 4, 4, 5, 5, 5});
}

TEST_CASE("copy converts rows to and from 16 bits as it does single elements") {
  // Every upper half, with lower halves at and around the ties of both formats.
  std::vector<uint32_t> words;
  for (uint32_t upper = 0; upper < 65536; ++upper) {
    for (const uint32_t lower : {0x1000, 0x3000, 0x8000, 0x8001})
      words.push_back(upper << 16U | lower);
  }
  const int64_t count = std::ssize(words) - 3;
  const Strided wide = host_array(words.data(), DType::float32, {count});
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    const Array expected({count}, dtype);
    converter(dtype, DType::float32)(expected.data, 1, wide.data, 1, count);
    const Values wanted = values_of(expected);
    for_each_isa([&] {
      const Array narrow({count}, dtype), back({count});
      copy(narrow, wide);
      copy(back, narrow);
      CHECK(distance(values_of(narrow), wanted) == 0);
      CHECK(distance(values_of(back), wanted) == 0);
    });
  }
}

TEST_CASE("iota counts in integers when it can") {
  const Array large({3}, DType::int64);
  backend().iota(large, int64_t{1} << 60, -3, 1);
  CHECK(large.as<int64_t>()[2] == (int64_t{1} << 60) - 9);
  const Array reals({2500}, DType::float32, Order::scattered);
  backend().iota(reals, 1, 0.25, 8);
  Values expected;
  for (int i = 0; i < 2500; ++i) expected.push_back(3 + i * 0.25);
  CHECK(values_of(reals) == expected);
}

TEST_CASE("adam follows the published update") {
  for_each_variant([](DType dtype, Order order) {
    const AdamStep step{0.1, 0.9, 0.99, 1e-3, dtype == DType::float64 ? 0.0 : 0.25, 0.5, 3};
    const Shape shape{7, 5};
    const Array parameter = random_array(shape, dtype, order, 1);
    const Array mean = random_array(shape, compute_type(dtype), Order::row_major, 2);
    const Array variance(shape, Values(35, 0.5), compute_type(dtype), order);
    const Array grad = random_array(shape, dtype, order, 3);
    Values p = values_of(parameter), m = values_of(mean), v = values_of(variance);
    const Values grads = values_of(grad);
    for (size_t i = 0; i < p.size(); ++i) {
      p[i] *= 1 - 0.1 * 0.5;
      const double g = grads[i] + step.l2 * p[i];
      m[i] = 0.9 * m[i] + 0.1 * g;
      v[i] = 0.99 * v[i] + 0.01 * g * g;
      p[i] -= 0.1 * m[i] / (1 - 0.729) / (std::sqrt(v[i] / (1 - 0.970299)) + 1e-3);
    }
    backend().adam(parameter, mean, variance, grad, nullptr, step);
    CHECK_VALUES(parameter, p);
    CHECK_VALUES(mean, m);
    CHECK_VALUES(variance, v);
  });
}

TEST_CASE("SHARDGRAD_ISA names an instruction set in any letter case") {
  CHECK(choose_isa(" Portable\r\n") == Isa::portable);
  CHECK(choose_isa("") == supported_isas().back());
  CHECK_THROWS_WITH_AS(choose_isa("sse9"), doctest::Contains("'sse9'"), DeviceError);
  CHECK_THROWS_AS(choose_isa(supported_isas().back() == Isa::neon ? "AVX2" : "NEON"), DeviceError);
}

}  // namespace shardgrad::detail::test
