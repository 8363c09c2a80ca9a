#pragma once

#include "backends/api/loop.h"
#include "backends/base/fail.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/simd/tables.h"
#include "backends/cpu/tiling.h"

namespace shardgrad::detail {

/// Up to kBlock elements of an array of any dtype and stride, seen as adjacent values of T.
template <class T>
class BlockView {
 public:
  BlockView() {}  // NOLINT(modernize-use-equals-default): {} would zero the buffer.

  /// The elements themselves if they lie so, or else a buffer for `write` to deliver.
  T* place(const Strided& array, int64_t offset, int64_t step) {
    return array.dtype == dtype_of<T>() && step == 1 ? array.as<T>() + offset : buffer();
  }

  T* read(const Strided& array, int64_t offset, int64_t step, int64_t count) {
    T* values = place(array, offset, step);
    if (values != buffer()) return values;
    converter(dtype_of<T>(), array.dtype)(values, 1, array.at(offset), step, step == 0 ? 1 : count);
    if (step == 0) formula_kernels<T>().fill(values, values[0], count);
    return values;
  }

  T* repeat(Scalar number, int64_t count) {
    const bool may_overflow = std::is_integral_v<T> && number.dtype() == DType::float64;
    const T value = (may_overflow ? rounded_to(DType::int64, number) : number).template as<T>();
    formula_kernels<T>().fill(buffer(), value, count);
    return buffer();
  }

  void write(const Strided& array, int64_t offset, int64_t step, int64_t count) {
    if (place(array, offset, step) != buffer()) return;
    converter(array.dtype, dtype_of<T>())(array.at(offset), step, buffer(), 1, count);
  }

  T* buffer() { return buffer_.data(); }

 private:
  alignas(64) std::array<T, kBlock> buffer_;
};

/// The same for a tile, whose rows are seen one after the other. `index` is the array's place in
/// the walk.
template <class T>
class TileView {
 public:
  T* place(const Strided& array, const Tile& tile, size_t index) {
    const bool is_flat = array.dtype == dtype_of<T>() && tile.columns.strides[index] == 1 &&
                         (tile.rows.size == 1 || tile.rows.strides[index] == tile.columns.size);
    return is_flat ? array.as<T>() + tile.offsets[index] : block.buffer();
  }

  const T* read(const Strided& array, const Tile& tile, size_t index) {
    T* values = place(array, tile, index);
    if (values != block.buffer()) return values;
    // An operand that is broadcast is asked for the same elements again and again.
    const auto [offset, rows, columns] = held_;
    if (tile.offsets[index] == offset && tile.rows.size <= rows &&
        (tile.rows.size == 1 ? tile.columns.size <= columns : tile.columns.size == columns))
      return values;
    held_ = {tile.offsets[index], tile.rows.size, tile.columns.size};
    if (tile.columns.strides[index] != 0 || tile.columns.size < 8) {
      tile.copy(plane_for(tile), tile.plane(array, index));
      return values;
    }
    const int64_t width = tile.columns.size;
    converter(dtype_of<T>(), array.dtype)(values, width, array.at(tile.offsets[index]),
                                          tile.rows.strides[index], tile.rows.size);
    const auto fill = formula_kernels<T>().fill;
    for (T* row = values; row != values + tile.count(); row += width) fill(row, *row, width);
    return values;
  }

  void write(const Strided& array, const Tile& tile, size_t index) {
    if (place(array, tile, index) == block.buffer())
      tile.copy(tile.plane(array, index), plane_for(tile));
  }

  BlockView<T> block;

 private:
  Plane plane_for(const Tile& tile) {
    return {reinterpret_cast<std::byte*>(block.buffer()), dtype_of<T>(), tile.columns.size, 1};
  }

  std::array<int64_t, 3> held_{};  // The offset, rows and columns of what the buffer has.
};

/// Evaluates an expression over the tiles of a walk over `arrays_of`, of at most kBlock elements.
template <class T>
class Evaluator {
 public:
  /// No tile will have more than `count` elements.
  Evaluator(const Expression& expression, int64_t count)
      : expression_(expression),
        kernel_(formula_kernels<T>().map[static_cast<size_t>(expression.formula)]) {
    if (kernel_ == nullptr) fail<ValueError>("this operation needs floating-point numbers");
    for (size_t i = 0; i < arity(expression.formula); ++i) {
      if (expression.terms[i].array != nullptr) continue;
      views_[i].block.repeat(expression.terms[i].number, std::min(count, kBlock));
    }
  }

  /// Writes the values to the walk's first array.
  void evaluate_to(const Strided& out, const Tile& tile) {
    TileView<T> result;
    evaluate_into(result.place(out, tile, 0), tile);
    result.write(out, tile, 0);
  }

  /// The values, in `spare` unless they already lie somewhere.
  const T* evaluate(T* spare, const Tile& tile) {
    if (expression_.formula == Formula::identity) return read(0, tile);
    evaluate_into(spare, tile);
    return spare;
  }

 private:
  void evaluate_into(T* out, const Tile& tile) {
    std::array<const T*, kMaxArity> operands;
    for (size_t i = 0; i < arity(expression_.formula); ++i) operands[i] = read(i, tile);
    kernel_(out, operands.data(), tile.count());
  }

  const T* read(size_t term, const Tile& tile) {
    const Strided* array = expression_.terms[term].array;
    return array == nullptr ? views_[term].block.buffer()
                            : views_[term].read(*array, tile, term + 1);
  }

  const Expression& expression_;
  typename FormulaKernels<T>::Map kernel_;
  std::array<TileView<T>, kMaxArity> views_;
};

}  // namespace shardgrad::detail
