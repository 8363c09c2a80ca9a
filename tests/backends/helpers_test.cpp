// SmallVector, Strided, hashes and the conversions between dtypes.
#include <cmath>
#include <set>

#include "backends/base/hash.h"
#include "tests/backends/arrays.h"

namespace shardgrad::detail::test {

TEST_CASE("each set of the first 12 ranks has a hash of its own") {
  std::set<uint64_t> hashes;
  for (int members = 0; members < 4096; ++members) {
    uint64_t hash = 0;
    for (int rank = 0; rank < 12; ++rank) {
      if ((members >> rank & 1) != 0) hash = hash_next(hash, rank);
    }
    hashes.insert(hash);
  }
  CHECK(hashes.size() == 4096);
}

TEST_CASE("a SmallVector keeps and destroys its elements, on the heap and off it") {
  const auto token = std::make_shared<int>();
  for (const int count : {0, 2, 3, 20}) {
    SmallVector<std::shared_ptr<int>, 2> first;
    for (int i = 0; i < count; ++i) first.push_back(token);
    auto second = first;
    CHECK(second == first);
    CHECK(token.use_count() == 1 + 2 * count);
    second = std::move(first);
    CHECK(std::ssize(second) == count);
    CHECK(token.use_count() == 1 + count);
  }
  CHECK(token.use_count() == 1);
  SmallVector<int, 2> numbers{1, 2, 3};
  const SmallVector<int, 2> shorter{4};
  numbers = shorter;
  CHECK(numbers == SmallVector<int, 2>{4});
}

TEST_CASE("reshaped gives a view exactly when the elements need not move") {
  const Array base = random_array({4, 6, 2}, DType::float32, Order::row_major);
  const Strided transposed = base.permuted({2, 0, 1});
  const Strided cut = base.sliced(1, 0, 3);
  const Strided repeated = base.sliced(0, 0, 1).broadcast_to({4, 6, 2});
  const auto views = [](const Strided& array, const Shape& shape) {
    const std::optional<Strided> view = array.reshaped(shape);
    if (view) CHECK(values_of(*view) == values_of(array));
    return view.has_value();
  };
  CHECK(views(base, {3, 1, 16}));
  CHECK(views(transposed, {2, 3, 8}));
  CHECK(views(cut, {2, 2, 1, 6}));
  CHECK(views(repeated, {2, 2, 12}));
  CHECK(views(base.sliced(0, 0, 0), {0, 5}));
  CHECK_FALSE(views(transposed, {8, 6}));
  CHECK_FALSE(views(cut, {12, 2}));
  CHECK_FALSE(views(repeated, {48}));
}

TEST_CASE("conversions round to nearest even, and truncate to integers") {
  const auto through = [](DType dtype, const Values& values) {
    const Array in({std::ssize(values)}, values), out(in.shape, dtype), back(in.shape);
    copy(out, in);
    copy(back, out);
    return values_of(back);
  };
  CHECK(distance(through(DType::bfloat16, {257, 259, 261.5, -kInfinity, NAN, 3.4e38}),
                 {256, 260, 262, -kInfinity, NAN, kInfinity}) == 0);
  CHECK(distance(through(DType::float16, {2049, 2051, 65519, 65520, 0x1p-24, 0x1p-25, NAN}),
                 {2048, 2052, 65504, kInfinity, 0x1p-24, 0, NAN}) == 0);
  CHECK(through(DType::int32, {2.9, -2.9, NAN}) == Values{2, -2, 0});
  CHECK(through(DType::int64, {1e30, -kInfinity}) == Values{0x1p63, -0x1p63});
  CHECK(through(DType::boolean, {0.25, -0.0, NAN}) == Values{1, 0, 1});
  CHECK(values_of(Array({1}, DType::boolean)) == Values{1});  // Its byte is 255.
}

}  // namespace shardgrad::detail::test
