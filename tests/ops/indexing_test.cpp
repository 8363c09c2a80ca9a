// Indexing as in NumPy. The answers are worked by hand.
#include "tests/support/layouts.h"

using namespace testing;

namespace {

template <class T>
constexpr bool kAddsToSelection = requires(const T& x) { x(x) += 1; };
template <class T>
constexpr bool kFillsSelection = requires(const T& x) { x(x).fill_(0); };
template <class T>
constexpr bool kFillsPartOfSelection = requires(const T& x) { x(x)(0).fill_(0); };
template <class T>
constexpr bool kAssignsSelection = requires(const T& x) { x(x) = x; };
static_assert(!kAddsToSelection<Tensor> && !kFillsSelection<Tensor> &&
              !kFillsPartOfSelection<Tensor> && !kAssignsSelection<Tensor>);

}  // namespace

TEST_CASE("masks and lists of indices pick copies") {
  on_each_layout([](const Tensor& x) {
    CHECK_VALUES(x(x > 2.5), {3, 4, 5, 6});
    CHECK_VALUES(x(tensor({-1, 0}), tensor({0, -1})), {4, 3});
    CHECK_VALUES(x(Ellipsis{}, tensor({true, false, true})), {1, 3, 4, 6});
    CHECK_VALUES(nonzero(x > 4), {1, 1, 1, 2});
    CHECK_VALUES(masked_select(x, tensor({{false}, {true}})), {4, 5, 6});
    CHECK(x(x > 9).shape() == Shape{0});
    auto copy = x(tensor({0}));
    copy += 1;
    CHECK_VALUES(x(0), {1, 2, 3});
    CHECK_ERROR(IndexError, x(tensor({-3})), "-3");
    CHECK_ERROR(IndexError, x(tensor({0}), tensor({3})), "3");
    CHECK_ERROR(IndexError, x(tensor({true})), "mask");
    CHECK_ERROR(ValueError, x(tensor({1.0})), "int64");
  });
}

TEST_CASE("the dimensions of index tensors stay in place, unless others part them") {
  const Tensor x = zeros({2, 3, 4, 5});
  const Tensor list = zeros({7}, {.dtype = DType::int64});
  CHECK(x(Slice{}, list, list).shape() == Shape{2, 7, 5});
  CHECK(x(Slice{}, list, Slice{}, list).shape() == Shape{7, 2, 4});
  CHECK(x(Slice{}, list, 0, list).shape() == Shape{2, 7});
  CHECK(x(list(0), Slice{}, list).shape() == Shape{3, 7, 5});
  CHECK(x(NewAxis{}, Ellipsis{}, 1, NewAxis{}).shape() == Shape{1, 2, 3, 4, 1});
  CHECK_ERROR(IndexError, x(Ellipsis{}, 0, Ellipsis{}), "Ellipsis");
}

TEST_CASE("index_put_ writes through views, and the last value wins") {
  on_each_layout([](const Tensor& x) {
    index_put_(x, {x > 5}, 0);
    index_put_(x(0), {tensor({0, 2, 0})}, tensor({7.0F, 8.0F, 9.0F}));
    CHECK_VALUES(x, {9, 2, 8, 4, 5, 0});
    index_put_(transpose(x, 0, 1), {tensor({1, 1}), tensor({1, 1})}, 10, true);
    CHECK_VALUES(x, {9, 2, 8, 4, 25, 0});
    index_put_(x, {tensor({1, 0})}, x);
    CHECK_VALUES(x, {4, 25, 0, 9, 2, 8});
    CHECK_ERROR(IndexError, index_put_(x, {tensor({0, 2})}, -1), "2");
    CHECK_VALUES(x, {4, 25, 0, 9, 2, 8});
    diagonal(x, 1).fill_(1);
    CHECK_VALUES(x, {4, 1, 0, 9, 2, 1});
  });
}

TEST_CASE("index_put_ of a few rows takes no memory for the rest") {
  const Tensor buffer = zeros({1 << 16, 4}, {.dtype = DType::bfloat16});
  reset_peak_memory(cpu());
  const int64_t before = memory_stats(cpu()).peak_bytes;
  index_put_(buffer, {tensor({5, -1})}, ones({2, 4}));
  CHECK(memory_stats(cpu()).peak_bytes - before < 4096);
  CHECK_VALUES(buffer(Slice{-2}, 0), {0, 1});
}

TEST_CASE("products that are scattered or run along have the right gradient at zeros") {
  const Tensor values = leaf(floats({2, 0, 5, 0, 0, 3}));
  const Tensor products =
      scatter_reduce(full({3}, 7.0), 0, integers({0, 0, 0, 1, 1, 1}), values, Scatter::prod, false);
  CHECK_VALUES(products, {0, 0, 7});
  CHECK_VALUES(grad({sum(products)}, {values})[0], {0, 10, 0, 0, 0, 0});
  CHECK_VALUES(grad({sum(cumprod(values, 0))}, {values})[0], {1, 12, 0, 0, 0, 0});
}

TEST_CASE("an unfolded tensor refuses a write that could not reach its source") {
  const Tensor windows = unfold(arange(5), 0, 3, 2);
  CHECK_VALUES(windows, {0, 1, 2, 2, 3, 4});
  CHECK_ERROR(ValueError, windows.fill_(0), "read-only");
}

TEST_CASE("tensor takes its shape from nested lists") {
  CHECK(tensor({{1, 2, 3}, {4, 5, 6}}).spec() == TensorSpec{DType::int32, {2, 3}});
  CHECK_VALUES(tensor({{{1.0}, {2.0}}, {{3.0}, {4.0}}})(1, 0), {3});
  CHECK(tensor({2.5F}, {.requires_grad = true}).shape() == Shape{1});
  CHECK(tensor({2.5F}, {}).dim() == 0);
  CHECK_ERROR(ValueError, tensor({{1, 2}, {3}}), "different lengths");
}
