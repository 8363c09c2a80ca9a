// Arithmetic on shapes and dimensions.
#pragma once

#include <shardgrad/backends/dtype.h>
#include <shardgrad/backends/shape.h>

#include <cstdint>

namespace shardgrad::detail {

inline constexpr int64_t kMaxRank = 16;

inline int64_t rank(const Shape& shape) { return static_cast<int64_t>(shape.size()); }

constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0 ? 1 : 0); }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

/// The product of the sizes, for a shape that `check_shape` has passed.
inline int64_t numel(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

/// ValueError for a negative size, too many dimensions, or more bytes than 63 bits can count.
void check_shape(const Shape& shape);

/// a + b and a * b for sizes that a user gave; ValueError on overflow.
int64_t checked_add(int64_t a, int64_t b);
int64_t checked_mul(int64_t a, int64_t b);

Shape filled(int64_t count, int64_t value);
/// 0, 1, ..., count - 1.
Shape identity_order(int64_t count);
/// The entries in [start, stop).
Shape sub_shape(const Shape& shape, int64_t start, int64_t stop);
Shape concat(Shape first, const Shape& second);
/// result[i] = shape[order[i]].
Shape permuted(const Shape& shape, const Shape& order);
Shape inverse_order(const Shape& order);
Shape row_major_strides(const Shape& shape);

/// NumPy's broadcast of two shapes; ValueError if there is none.
Shape broadcast_shapes(const Shape& a, const Shape& b);

/// `dim` as an index from the front; IndexError if the shape has no such dimension. As in PyTorch,
/// a 0-d shape accepts 0 and -1.
int64_t wrap_dim(int64_t dim, const Shape& shape);

/// A set of dimensions of one tensor.
class DimSet {
 public:
  DimSet() = default;
  /// ValueError if a dimension is named twice.
  DimSet(const Dims& dims, const Shape& shape);

  [[nodiscard]] bool has(int64_t dim) const { return (bits_ >> dim & 1U) != 0; }
  [[nodiscard]] bool empty() const { return bits_ == 0; }
  void add(int64_t dim) { bits_ |= 1U << dim; }

  [[nodiscard]] Dims dims() const;
  /// The product of these dimensions' sizes.
  [[nodiscard]] int64_t count_in(const Shape& shape) const;
  /// The shape with these dimensions dropped, or set to 1 if `keepdim`.
  [[nodiscard]] Shape reduce(const Shape& shape, bool keepdim) const;

 private:
  uint32_t bits_ = 0;
};

}  // namespace shardgrad::detail
