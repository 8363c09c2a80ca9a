#include <cmath>
#include <numeric>

#include "tests/backends/arrays.h"

namespace shardgrad::detail::test {
namespace {

Values reduced(const Values& values, const Shape& shape, const Shape& kept, Combine combine) {
  Values totals(numel(kept), identity_of<double>(combine));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    int64_t at = 0;
    for (int64_t d = rank(shape) - 1, rest = i, stride = 1; d >= 0; rest /= shape[d--]) {
      at += rest % kept[d] * stride;
      stride *= kept[d];
    }
    double& total = totals[at];
    if (combine == Combine::sum) total += values[i];
    if (combine == Combine::prod) total *= values[i];
    if (combine == Combine::max) total = std::max(total, values[i]);
    if (combine == Combine::min) total = std::min(total, values[i]);
  }
  return totals;
}

Values reduce(const Strided& in, const Shape& kept, Combine combine, DType dtype) {
  const Array out(kept, dtype, Order::scattered);
  backend().reduce(out, combine, {Formula::identity, compute_type(in.dtype), {in}}, in.shape);
  return values_of(out);
}

}  // namespace

TEST_CASE("reduce combines along any set of dimensions") {
  const Shape shape{3, 9, 11};
  const Values values = values_of(random_array(shape, DType::float32, Order::row_major));
  for (unsigned dims = 0; dims < 8; ++dims) {
    Shape kept = shape;
    for (int d = 0; d < 3; ++d) kept[d] = (dims >> d & 1U) != 0 ? 1 : shape[d];
    for (const Combine combine : {Combine::sum, Combine::prod, Combine::max, Combine::min}) {
      const Values expected = reduced(values, shape, kept, combine);
      for_each_variant([&](DType dtype, Order order) {
        const Values actual = reduce(Array(shape, values, dtype, order), kept, combine, dtype);
        CHECK(distance(actual, expected) <= tolerance(dtype));
      });
    }
  }
}

TEST_CASE("large reductions are cut into chunks and put together") {
  for (const Shape& shape :
       {Shape{70, 1100}, Shape{4001, 19}, Shape{2, 70001}, Shape{30001, 3}, Shape{9001, 7}}) {
    const Array in = random_array(shape, DType::float32, Order::row_major);
    for (const Shape& kept : {Shape{1, 1}, Shape{1, shape[1]}, Shape{shape[0], 1}}) {
      const Values expected = reduced(values_of(in), shape, kept, Combine::sum);
      for_each_isa(
          [&] { CHECK(distance(reduce(in, kept, Combine::sum, DType::float64), expected) == 0); });
    }
  }
}

TEST_CASE("reduce evaluates its expression on broadcast operands") {
  for_each_variant([](DType dtype, Order order) {
    const Array a = random_array({40, 9}, dtype, order);
    const Array b = random_array({9}, dtype, order);
    Values squares = values_of(a);
    const Values means = values_of(b);
    for (size_t i = 0; i < squares.size(); ++i) squares[i] = std::pow(squares[i] - means[i % 9], 2);
    for (const Shape& kept : {Shape{1, 9}, Shape{40, 1}}) {
      const Array out(kept, dtype);
      backend().reduce(out, Combine::sum,
                       {Formula::squared_difference, compute_type(dtype), {a, b}}, a.shape);
      CHECK_VALUES(out, reduced(squares, a.shape, kept, Combine::sum));
    }
  });
}

TEST_CASE("a long float32 sum keeps its digits") {
  const int64_t count = (1 << 24) + 3;
  const Array one({1}, Values{1});
  CHECK(reduce(one.broadcast_to({count}), {1}, Combine::sum, DType::float64)[0] == count);
}

TEST_CASE("NaN wins a max or a min from any place") {
  for_each_isa([] {
    for (int64_t place = 0; place < 75; ++place) {
      Values values(75, 1);
      values[place] = NAN;
      CHECK(std::isnan(reduce(Array({75}, values), {1}, Combine::max, DType::float32)[0]));
      const Values columns = reduce(Array({3, 25}, values), {1, 25}, Combine::min, DType::float32);
      CHECK(std::isnan(columns[place % 25]));
    }
  });
}

TEST_CASE("an empty reduction writes the identity of the output's dtype") {
  const auto empty = [](Combine combine, DType dtype) {
    return reduce(Array({2, 0}, dtype), {2, 1}, combine, dtype)[1];
  };
  CHECK(empty(Combine::sum, DType::float32) == 0);
  CHECK(empty(Combine::prod, DType::int64) == 1);
  CHECK(empty(Combine::max, DType::float16) == -kInfinity);
  CHECK(empty(Combine::max, DType::int32) == INT32_MIN);
  CHECK(empty(Combine::min, DType::uint8) == 255);
  CHECK(empty(Combine::max, DType::boolean) == 0);
  CHECK(empty(Combine::min, DType::boolean) == 1);
}

TEST_CASE("find_first gives the lowest global index of a match or a NaN") {
  for (const Order order : kOrders) {
    const Array in({3, 4}, {1, 7, 7, 0, 7, 2, NAN, 3, 4, 5, 6, 6}, DType::float32, order);
    const Array rows({3, 1}, DType::int64);
    backend().find_first(rows, in, Array({3, 1}, {7, NAN, 9}), {10, {0, 1}});
    CHECK(values_of(rows) == Values{11, 12, 0x1p63});
    const Array all({1, 1}, DType::int64);
    backend().find_first(all, in, Array({1, 1}, Values{7}), {int64_t{1} << 33, {100, 1}});
    CHECK(values_of(all) == Values{0x1p33 + 1});
  }
}

TEST_CASE("cumsum, argsort and softmax work along the last dimension") {
  for (const int64_t width : {1, 13, 1030}) {
    const Shape shape{2, width};
    const Values values = values_of(random_array(shape, DType::float32, Order::row_major));
    Values sums = values, softmax = values, logs = values, rising = values, falling = values;
    for (const int64_t first : {int64_t{0}, width}) {
      const double* row = &values[first];
      std::partial_sum(row, row + width, &sums[first]);
      double total = 0;
      for (int64_t i = 0; i < width; ++i) total += std::exp(row[i]);
      for (int64_t i = 0; i < width; ++i) softmax[first + i] = std::exp(row[i]) / total;
      for (int64_t i = 0; i < width; ++i) logs[first + i] = row[i] - std::log(total);
      for (Values* order : {&rising, &falling}) {
        double* indices = order->data() + first;
        std::iota(indices, indices + width, 0);
        std::stable_sort(indices, indices + width, [&](int64_t a, int64_t b) {
          return order == &rising ? row[a] < row[b] : row[a] > row[b];
        });
      }
    }
    for_each_variant([&](DType dtype, Order order) {
      const Array in(shape, values, dtype, order);
      const Array out(shape, dtype, order);
      backend().scan(out, in, Combine::sum);
      CHECK_VALUES(out, sums);
      backend().softmax(out, in, false);
      CHECK_VALUES(out, softmax);
      backend().softmax(out, in, true);
      CHECK_VALUES(out, logs);
      const Array indices(shape, DType::int64, order);
      backend().argsort(indices, in, false);
      CHECK_VALUES(indices, rising);
      backend().argsort(indices, in, true);
      CHECK_VALUES(indices, falling);
    });
  }
}

TEST_CASE("argsort takes NaN as the largest") {
  const Array in({5}, {NAN, 1, kInfinity, NAN, -1});
  const Array out({5}, DType::int64);
  backend().argsort(out, in, false);
  CHECK(values_of(out) == Values{4, 1, 2, 0, 3});
  backend().argsort(out, in, true);
  CHECK(values_of(out) == Values{0, 3, 2, 1, 4});
}

TEST_CASE("the start of a long line's order is that of its whole order") {
  Values values = values_of(random_array({3000}, DType::float32, Order::row_major));
  values[2000] = NAN;  // In one run with the least value.
  values[2001] = -9;
  values[2900] = 9;
  const Array in({3000}, values), start({5}, DType::int64), all({3000}, DType::int64);
  for (const bool descending : {false, true}) {
    backend().argsort(start, in, descending);
    backend().argsort(all, in, descending);
    CHECK(values_of(start) == values_of(all.sliced(0, 0, 5)));
    CHECK(values_of(start)[0] == (descending ? 2000 : 2001));
  }
}

TEST_CASE("softmax copes with extreme scores") {
  for_each_isa([] {
    const Array in({4, 2}, {1e30, 1e30, -1e30, -kInfinity, -kInfinity, -kInfinity, 0, NAN});
    const Array out(in.shape);
    backend().softmax(out, in, false);
    CHECK_VALUES(out, (Values{0.5, 0.5, 1, 0, NAN, NAN, NAN, NAN}));
    backend().softmax(out, in, true);
    CHECK_VALUES(out, (Values{-M_LN2, -M_LN2, 0, -kInfinity, NAN, NAN, NAN, NAN}));
  });
}

}  // namespace shardgrad::detail::test
