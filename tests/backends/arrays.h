// Arrays for calling kernels directly, and for checking them one element at a time.
#pragma once

#include <doctest/doctest.h>
#include <shardgrad/backends/error.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "backends/api/backend.h"
#include "backends/api/dtypes.h"
#include "tests/support/running.h"

namespace shardgrad::detail::test {

using testing::Threads;

enum class Order : uint8_t {
  row_major,
  column_major,
  second_last,  // The second dimension is innermost, as in a channels-last image.
  scattered,    // With gaps, and backwards along the last dimension.
};
inline constexpr std::array kOrders{Order::row_major, Order::column_major, Order::second_last,
                                    Order::scattered};
inline constexpr std::array kFloatTypes{DType::float32, DType::float64, DType::bfloat16};

/// Values in row-major order.
using Values = std::vector<double>;

/// A Strided that owns its memory, which starts as all one bits: NaN, in any float.
class Array : public Strided {
 public:
  explicit Array(const Shape& sizes, DType type = DType::float32, Order order = Order::row_major);
  Array(const Shape& sizes, const Values& values, DType type = DType::float32,
        Order order = Order::row_major);

 private:
  std::shared_ptr<std::vector<std::byte>> memory_;
};

Values values_of(const Strided& array);
/// Seeded by the shape and `seed`: multiples of 1/64 in [-2, 2], which every float dtype holds.
Array random_array(const Shape& shape, DType dtype, Order order, unsigned seed = 0);

Backend& backend();
void for_each_isa(const std::function<void()>& body);
/// For each instruction set, each of kFloatTypes and each of kOrders.
void for_each_variant(const std::function<void(DType, Order)>& body);

/// The position of element `flat` of `shape`, in row-major order.
Shape position_of(int64_t flat, const Shape& shape);

/// The largest |a - b| / (1 + |b|), which is infinite if NaNs, infinities or sizes differ.
double distance(const Values& actual, const Values& expected);
double tolerance(DType dtype);

#define CHECK_VALUES(array, expected) \
  CHECK(distance(values_of(array), expected) <= tolerance((array).dtype))

}  // namespace shardgrad::detail::test
