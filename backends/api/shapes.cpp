#include "backends/api/shapes.h"

#include <algorithm>

#include "backends/base/fail.h"

namespace shardgrad {

void Shape::out_of_range(int64_t index) const {
  detail::fail<IndexError>("index {} is out of range for {}", index, *this);
}

std::string to_string(const Shape& shape) { return "[" + detail::join(shape) + "]"; }
std::string to_string(const Dims& dims) { return dims.all() ? "all" : to_string(dims.list()); }
std::string to_string(const Range& range) {
  return detail::format("{}:{}", range.start, range.stop);
}

namespace detail {

void check_shape(const Shape& shape) {
  if (rank(shape) > kMaxRank) {
    fail<ValueError>("a tensor has at most {} dimensions, not {}", kMaxRank, rank(shape));
  }
  int64_t bytes = element_size(DType::float64);
  for (const int64_t size : shape) {
    if (size < 0) fail<ValueError>("shape {} has a negative size", shape);
    // An empty tensor has strides too, and they must not overflow either.
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) {
      fail<ValueError>("shape {} is too large: the limit is 2^60 elements", shape);
    }
  }
}

int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) fail<ValueError>("the size {} + {} overflows", a, b);
  return sum;
}

int64_t checked_mul(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) fail<ValueError>("the size {} * {} overflows", a, b);
  return product;
}

Shape filled(int64_t count, int64_t value) {
  Shape shape;
  for (int64_t i = 0; i < count; ++i) shape.push_back(value);
  return shape;
}

Shape identity_order(int64_t count) {
  Shape order;
  for (int64_t i = 0; i < count; ++i) order.push_back(i);
  return order;
}

Shape sub_shape(const Shape& shape, int64_t start, int64_t stop) {
  Shape part;
  for (int64_t i = start; i < stop; ++i) part.push_back(shape[i]);
  return part;
}

Shape concat(Shape first, const Shape& second) {
  for (const int64_t size : second) first.push_back(size);
  return first;
}

Shape permuted(const Shape& shape, const Shape& order) {
  Shape result = order;
  for (int64_t dim = 0; dim < rank(order); ++dim) result[dim] = shape[order[dim]];
  return result;
}

Shape inverse_order(const Shape& order) {
  Shape inverse = order;
  for (int64_t i = 0; i < rank(order); ++i) inverse[order[i]] = i;
  return inverse;
}

Shape row_major_strides(const Shape& shape) {
  Shape strides = shape;
  int64_t stride = 1;
  for (int64_t dim = rank(shape) - 1; dim >= 0; --dim) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  }
  return strides;
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  const Shape& shorter = rank(a) < rank(b) ? a : b;
  Shape result = rank(a) < rank(b) ? b : a;
  for (int64_t dim = -rank(shorter); dim < 0; ++dim) {
    if (result[dim] == 1) {
      result[dim] = shorter[dim];
    } else if (shorter[dim] != 1 && shorter[dim] != result[dim]) {
      fail<ValueError>("shapes {} and {} do not broadcast", a, b);
    }
  }
  return result;
}

int64_t wrap_dim(int64_t dim, const Shape& shape) {
  const int64_t count = std::max<int64_t>(rank(shape), 1);
  if (dim < -count || dim >= count) {
    fail<IndexError>("dimension {} is out of range for shape {}", dim, shape);
  }
  return dim < 0 ? dim + count : dim;
}

DimSet::DimSet(const Dims& dims, const Shape& shape) {
  const uint32_t every = (1U << rank(shape)) - 1;
  for (const int64_t given : dims.list()) {
    const int64_t dim = wrap_dim(given, shape);
    if (has(dim)) fail<ValueError>("{} names dimension {} of shape {} twice", dims, dim, shape);
    add(dim);
  }
  bits_ = dims.all() ? every : bits_ & every;
}

Dims DimSet::dims() const {
  std::vector<int64_t> list;
  for (int64_t dim = 0; dim < kMaxRank; ++dim) {
    if (has(dim)) list.push_back(dim);
  }
  return list;
}

int64_t DimSet::count_in(const Shape& shape) const {
  int64_t count = 1;
  for (int64_t dim = 0; dim < rank(shape); ++dim) {
    if (has(dim)) count *= shape[dim];
  }
  return count;
}

Shape DimSet::reduce(const Shape& shape, bool keepdim) const {
  Shape result;
  for (int64_t dim = 0; dim < rank(shape); ++dim) {
    if (!has(dim)) {
      result.push_back(shape[dim]);
    } else if (keepdim) {
      result.push_back(1);
    }
  }
  return result;
}

}  // namespace detail
}  // namespace shardgrad
