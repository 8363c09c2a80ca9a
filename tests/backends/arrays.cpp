#include "tests/backends/arrays.h"

#include <cmath>
#include <random>

#include "backends/cpu/simd/isa.h"

namespace shardgrad::detail::test {
namespace {

// Calls `row(first, address, step, length)` for each row, without the help of Loop.
template <class Row>
void for_each_last_row(const Strided& array, const Row& row) {
  if (array.rank() == 0) return row(0, array.data, 1, 1);
  const int64_t count = array.numel();
  for (int64_t first = 0; first < count; first += array.shape[-1]) {
    const Shape position = position_of(first, array.shape);
    int64_t offset = 0;
    for (int64_t d = 0; d < array.rank(); ++d) offset += position[d] * array.strides[d];
    row(first, array.at(offset), array.strides[-1], array.shape[-1]);
  }
}

}  // namespace

Array::Array(const Shape& sizes, DType type, Order order)
    : Strided{&LocalDevice::of(cpu()), nullptr, type, sizes, sizes} {
  std::vector<int64_t> inner_first = identity_order(rank()).to_vector();
  if (order != Order::column_major) std::ranges::reverse(inner_first);
  if (order == Order::second_last && rank() > 1) {
    std::rotate(inner_first.begin(), inner_first.end() - 2, inner_first.end() - 1);
  }
  int64_t span = order == Order::scattered ? 2 : 1;
  for (const int64_t d : inner_first) {
    strides[d] = span;
    span = span * shape[d] + (order == Order::scattered ? 1 : 0);
  }
  memory_ = std::make_shared<std::vector<std::byte>>(span * element_size(dtype), std::byte{0xFF});
  data = memory_->data();
  if (order == Order::scattered && rank() > 0 && numel() > 0) {
    data = at((shape[-1] - 1) * strides[-1]);
    strides[-1] *= -1;
  }
}

Array::Array(const Shape& sizes, const Values& values, DType type, Order order)
    : Array(sizes, type, order) {
  REQUIRE(std::ssize(values) == numel());
  for_each_last_row(*this, [&](int64_t first, std::byte* row, int64_t step, int64_t length) {
    converter(dtype, DType::float64)(row, step, &values[first], 1, length);
  });
}

Values values_of(const Strided& array) {
  Values values(array.numel());
  for_each_last_row(array, [&](int64_t first, std::byte* row, int64_t step, int64_t length) {
    converter(DType::float64, array.dtype)(&values[first], 1, row, step, length);
  });
  return values;
}

Array random_array(const Shape& shape, DType dtype, Order order, unsigned seed) {
  std::minstd_rand generator(numel(shape) * 7919 + seed + 1);
  Values values(numel(shape));
  for (double& value : values) value = static_cast<double>(generator() % 257) / 64 - 2;
  return {shape, values, dtype, order};
}

Backend& backend() { return LocalDevice::of(cpu()).backend(); }

void for_each_isa(const std::function<void()>& body) {
  const Isa chosen = active_isa();
  for (const Isa isa : supported_isas()) {
    INFO("instruction set ", static_cast<int>(isa));
    set_isa(isa);
    body();
  }
  set_isa(chosen);
}

void for_each_variant(const std::function<void(DType, Order)>& body) {
  for_each_isa([&] {
    for (const DType dtype : kFloatTypes) {
      for (const Order order : kOrders) {
        INFO(to_string(dtype), " in order ", static_cast<int>(order));
        body(dtype, order);
      }
    }
  });
}

Shape position_of(int64_t flat, const Shape& shape) {
  Shape position = shape;
  for (int64_t d = rank(shape) - 1; d >= 0; flat /= shape[d--]) position[d] = flat % shape[d];
  return position;
}

double distance(const Values& actual, const Values& expected) {
  if (actual.size() != expected.size()) return kInfinity;
  double largest = 0;
  const double* next = expected.data();
  for (const double a : actual) {
    const double b = *next++;
    if (a == b || (std::isnan(a) && std::isnan(b))) continue;
    if (!std::isfinite(a - b)) return kInfinity;
    largest = std::fmax(largest, std::fabs(a - b) / (1 + std::fabs(b)));
  }
  return largest;
}

double tolerance(DType dtype) {
  if (!is_floating_point(dtype)) return 0;
  if (is_half(dtype)) return 0x1p-8;
  return dtype == DType::float32 ? 2e-5 : 1e-12;
}

}  // namespace shardgrad::detail::test
