#include "tests/backends/arrays.h"

namespace shardgrad::detail::test {
namespace {

// Rows `held` of a table of 10 rows, for a walk of (picks, columns). Row 4 is skipped.
IndexedTable rows_of(const Strided& shard, int64_t picks, Range held) {
  Strided first = shard;
  first.shape[0] = picks;
  first.strides[0] = 0;
  return {first, shard.strides[0], held, 10, 4};
}

}  // namespace

TEST_CASE("gather and scatter_add use the entries that are held and not skipped") {
  constexpr int64_t kPicks = 12, kWidth = 11;
  for (const DType dtype : {DType::boolean, DType::uint8, DType::int32, DType::int64,
                            DType::float16, DType::float32, DType::float64}) {
    for (const Order order : kOrders) {
      for (const int64_t index_width : {int64_t{1}, kWidth}) {
        Values picks(kPicks * index_width);
        for (size_t i = 0; i < picks.size(); ++i) picks[i] = i * 7 % 10;
        const Array index({kPicks, index_width}, picks,
                          order == Order::row_major ? DType::int32 : DType::int64, order);
        const Array shard = random_array({5, kWidth}, dtype, order);
        const Array in = random_array({kPicks, kWidth}, dtype, order);
        const Values entries = values_of(shard), added = values_of(in);
        Values gathered(kPicks * kWidth), sums = entries;
        for (int64_t i = 0; i < kPicks * kWidth; ++i) {
          const auto row = static_cast<int64_t>(picks[index_width == 1 ? i / kWidth : i]);
          if (row < 3 || row >= 8 || row == 4) continue;
          gathered[i] = entries[(row - 3) * kWidth + i % kWidth];
          sums[(row - 3) * kWidth + i % kWidth] += added[i];
        }
        const Array out(in.shape, dtype, order);
        backend().gather(out, rows_of(shard, kPicks, {3, 8}), index);
        CHECK(values_of(out) == gathered);
        backend().scatter(rows_of(shard, kPicks, {3, 8}), index, in, Combine::sum);
        CHECK(values_of(shard) == values_of(Array(shard.shape, sums, dtype)));
      }
    }
  }
}

TEST_CASE("a 16-bit scatter_add accumulates in float32") {
  const Array shard({1, 1}, Values{0}, DType::bfloat16);
  const Array ones({1024, 1}, Values(1024, 1), DType::bfloat16);
  backend().scatter(rows_of(shard, 1024, {0, 1}), Array({1}, Values{0}, DType::int64), ones,
                    Combine::sum);
  CHECK(values_of(shard) == Values{1024});
}

TEST_CASE("a bad index is an IndexError, even where nothing is held") {
  const Array shard({0, 3});
  const Array values({1, 3}, {1, 2, 3});
  IndexedTable table = rows_of(shard, 1, {10, 10});
  const Array too_large({1}, Values{12}, DType::int64);
  const Array negative({1}, Values{-100}, DType::int32);
  CHECK_THROWS_WITH_AS(backend().gather(values, table, too_large),
                       "index 12 is out of range for a dimension of size 10", IndexError);
  CHECK_THROWS_AS(backend().scatter(table, negative, values, Combine::sum), IndexError);
  table.skipped = -100;
  backend().gather(values, table, negative);
  CHECK(values_of(values) == Values{0, 0, 0});
}

}  // namespace shardgrad::detail::test
