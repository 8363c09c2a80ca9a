#include "backends/api/staged.h"

#include "tests/backends/arrays.h"

using namespace shardgrad;
using namespace shardgrad::detail;
using namespace shardgrad::detail::test;

TEST_CASE("a staged copy may be padded, and writes back only the array's own elements") {
  const Array matrix({2, 3}, {1, 2, 3, 4, 5, 6}, DType::float32, Order::scattered);
  const Staged padded = Staged::input(matrix, {DType::float64, {3, 4}, {1, 8}});
  CHECK(padded->strides == Shape{1, 8});
  CHECK(values_of(*padded) == Values{1, 2, 3, 0, 4, 5, 6, 0, 0, 0, 0, 0});
  fill(*padded, 7);
  padded.write_back();
  CHECK(values_of(matrix) == Values(6, 7));
}

TEST_CASE("a staged copy holds once what the array repeats") {
  const Array row({2}, {1, 2});
  const Strided rows = row.broadcast_to({1000, 2});
  const int64_t before = memory_stats(cpu()).live_bytes;
  const Staged wide = Staged::input(rows, DType::float64, Staged::Layout::any);
  CHECK_EQ(memory_stats(cpu()).live_bytes - before, 16);
  CHECK(values_of(wide->sliced(0, 999, 1)) == Values{1, 2});
}

TEST_CASE("a staged reshape copies only if it must") {
  const Values values{1, 2, 3, 4, 5, 6};
  for (const Order order : {Order::row_major, Order::column_major}) {
    const Array matrix({2, 3}, values, DType::float32, order);
    const Staged flat = Staged::reshaped(matrix, {6});
    CHECK(flat->shape == Shape{6});
    CHECK(values_of(*flat) == values);
    CHECK_EQ(flat->data == matrix.data, order == Order::row_major);
  }
}
