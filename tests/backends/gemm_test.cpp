#include <numeric>

#include "tests/backends/arrays.h"

namespace shardgrad::detail::test {
namespace {

// Of (m, k) and (k, n). The tests' values are such that every float32 sum is exact.
Values product(const double* a, const double* b, int64_t m, int64_t n, int64_t k) {
  Values c(m * n);
  for (int64_t i = 0; i < m; ++i) {
    double* row = c.data() + i * n;
    for (int64_t p = 0; p < k; ++p) {
      for (int64_t j = 0; j < n; ++j) row[j] += a[i * k + p] * b[p * n + j];
    }
  }
  return c;
}

void check_product(int64_t m, int64_t n, int64_t k, DType dtype) {
  INFO(m, " x ", n, " x ", k, " in ", to_string(dtype));
  const Values a = values_of(random_array({m, k}, dtype, Order::row_major, 1));
  const Values b = values_of(random_array({k, n}, dtype, Order::row_major, 2));
  const Array bias = random_array({n}, dtype, Order::scattered);
  const Values shifts = values_of(bias);
  const Values plain = product(a.data(), b.data(), m, n, k);
  Values start(m * n);
  Values shifted = plain;
  for (int64_t i = 0; i < m * n; ++i) shifted[i] += start[i] = shifts[i % n];

  constexpr std::array kLayouts{Order::row_major, Order::column_major, Order::scattered};
  for (size_t i = 0; i < 9; ++i) {
    CAPTURE(i);
    const Array left({m, k}, a, dtype, kLayouts[i / 3]);
    const Array right({k, n}, b, dtype, kLayouts[i % 3]);
    for_each_isa([&] {
      const Array with_bias({m, n}, dtype);
      backend().gemm(with_bias, left, right, &bias);
      CHECK_VALUES(with_bias, shifted);
      const Array out({m, n}, dtype, kLayouts[i % 2 + 1]);
      backend().gemm(out, left, right, nullptr);
      CHECK_VALUES(out, plain);
      const Array total({m, n}, start, dtype, kLayouts[(i + i / 3) % 3]);
      const Strided& sum = total;
      backend().gemm(sum, left, right, &sum);
      CHECK_VALUES(total, shifted);
    });
  }
}

}  // namespace

TEST_CASE("gemm handles every edge of a tile") {
  for (int64_t m = 1; m <= 13; ++m) check_product(m, 3 * m + 1, 18 - m, DType::float32);
  for (const int64_t n : {1, 8, 16, 17, 65}) check_product(7, n, 21, DType::float32);
}

TEST_CASE("gemm handles sizes beyond one block") {
  check_product(103, 35, 293, DType::float32);
  check_product(13, 225, 288, DType::float32);  // Only its padding takes it past one block.
  check_product(8, 290, 250, DType::float32);
  check_product(3, 267, 19, DType::float32);
  check_product(2, 5, 4200, DType::float32);
  check_product(260, 3, 5, DType::float64);
}

TEST_CASE("gemm multiplies a few rows by a large matrix") {
  for (int64_t m = 1; m <= 9; ++m) {
    check_product(m, 41 + m, 131 + m, m % 2 == 0 ? DType::bfloat16 : DType::float16);
  }
  check_product(7, 259, 131, DType::float32);
  check_product(5, 131, 257, DType::float32);
  check_product(1, 128, 300, DType::bfloat16);
  check_product(5, 257, 129, DType::float64);
}

TEST_CASE("gemm adds up a long sum in halves") {
  check_product(51, 67, 701, DType::float32);
  check_product(35, 41, 1501, DType::bfloat16);
}

TEST_CASE("gemm reads 16-bit factors of any size") {
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    check_product(11, 291, 288, dtype);
    check_product(11, 19, 293, dtype);
    check_product(70, 1, 45, dtype);
    check_product(2, 5, 4200, dtype);
  }
}

TEST_CASE("gemm widens every 16-bit value exactly") {
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    const Array b({1, 65536}, dtype);
    std::iota(b.as<uint16_t>(), b.as<uint16_t>() + 65536, 0);
    Values expected(65536);
    converter(DType::float64, dtype)(expected.data(), 1, b.data, 1, 65536);
    for_each_isa([&] {
      const Array out(b.shape);
      backend().gemm(out, Array({1, 1}, Values{1}, dtype), b, nullptr);
      CHECK(distance(values_of(out), expected) == 0);
    });
  }
}

TEST_CASE("a product that is cut into slices has the same bits on any number of threads") {
  for (const Shape& sizes : {Shape{1, 701, 300}, Shape{6, 701, 300}, Shape{61, 150, 1301}}) {
    const int64_t m = sizes[0], n = sizes[1], k = sizes[2];
    for (const Order order : {Order::row_major, Order::column_major}) {
      Values thirds = values_of(random_array({m, k}, DType::float32, Order::row_major));
      for (double& value : thirds) value /= 3;  // So that the order of a sum shows.
      const Array a({m, k}, thirds, DType::float32, m > 8 ? Order::column_major : Order::row_major);
      const Array b = random_array({k, n}, DType::bfloat16, order);
      const auto product_on = [&](int count) {
        const Threads threads(count);
        const Array out({m, n});
        backend().gemm(out, a, b, nullptr);
        return values_of(out);
      };
      for (const int count : {2, 3, 4}) CHECK(product_on(1) == product_on(count));
    }
  }
}

TEST_CASE("gemm copies an a that meets several blocks of b, some rows at a time") {
  const Threads threads(1);
  const int64_t m = 1107, n = 1801, k = 291;
  // The rows repeat after 7, so that the answer is quick to find.
  const Values rows = values_of(random_array({7, k}, DType::float32, Order::row_major, 1));
  const Array b = random_array({k, n}, DType::float32, Order::row_major, 2);
  const Values products = product(rows.data(), values_of(b).data(), 7, n, k);
  Values a(m * k), expected(m * n);
  for (size_t i = 0; i < a.size(); ++i) a[i] = rows[i % rows.size()];
  for (size_t i = 0; i < expected.size(); ++i) expected[i] = products[i % products.size()];
  const Array by_columns({m, k}, a, DType::float32, Order::column_major), wide({m, 1100});
  const Strided far_apart = wide.sliced(1, 3, k);
  copy(far_apart, by_columns);
  for (const Strided& left : {far_apart, Strided(by_columns)}) {
    const Array out({m, n});
    backend().gemm(out, left, b, nullptr);
    CHECK_VALUES(out, expected);
  }
}

TEST_CASE("gemm takes every dtype and empty sizes") {
  for (const DType dtype : {DType::int32, DType::float16, DType::float32, DType::float64}) {
    check_product(5, 9, 7, dtype);
    check_product(1, 1, 1, dtype);
    check_product(2, 3, 0, dtype);
    check_product(0, 3, 2, dtype);
  }
}

TEST_CASE("gemm broadcasts over batches") {
  for_each_variant([](DType dtype, Order order) {
    const Array a = random_array({2, 1, 5, 4}, dtype, order);
    const Array b = random_array({3, 4, 7}, dtype, order);
    const Values left = values_of(a), right = values_of(b);
    Values expected;
    for (size_t i = 0; i < 6; ++i) {
      const Values one = product(&left[i / 3 * 20], &right[i % 3 * 28], 5, 7, 4);
      expected.insert(expected.end(), one.begin(), one.end());
    }
    const Array out({2, 3, 5, 7}, dtype, order);
    backend().gemm(out, a.broadcast_to({2, 3, 5, 4}), b.broadcast_to({2, 3, 4, 7}), nullptr);
    CHECK_VALUES(out, expected);
  });
}

}  // namespace shardgrad::detail::test
