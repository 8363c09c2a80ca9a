#pragma once

#include "backends/api/loop.h"
#include "backends/base/fail.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/simd/tables.h"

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

/// Evaluates an expression along the rows of a walk over `arrays_of`, a block at a time.
template <class T>
class Evaluator {
 public:
  Evaluator(const Expression& expression, const Loop::Dim& row)
      : expression_(expression),
        steps_(row.strides),
        kernel_(formula_kernels<T>().map[static_cast<size_t>(expression.formula)]) {
    if (kernel_ == nullptr) fail<ValueError>("this operation needs floating-point numbers");
    for (size_t i = 0; i < arity(expression.formula); ++i) {
      if (expression.terms[i].array != nullptr) continue;
      views_[i].repeat(expression.terms[i].number, std::min(row.size, kBlock));
    }
  }

  /// Writes the values to the walk's first array.
  void evaluate_to(const Strided& out, const Loop::Offsets& offsets, int64_t count) {
    BlockView<T> result;
    evaluate_into(result.place(out, offsets[0], steps_[0]), offsets, count);
    result.write(out, offsets[0], steps_[0], count);
  }

  /// The values, in `spare` unless they already lie somewhere.
  const T* evaluate(T* spare, const Loop::Offsets& offsets, int64_t count) {
    if (expression_.formula == Formula::identity) return read(0, offsets, count);
    evaluate_into(spare, offsets, count);
    return spare;
  }

 private:
  void evaluate_into(T* out, const Loop::Offsets& offsets, int64_t count) {
    std::array<const T*, kMaxArity> operands;
    for (size_t i = 0; i < arity(expression_.formula); ++i) operands[i] = read(i, offsets, count);
    kernel_(out, operands.data(), count);
  }

  const T* read(size_t term, const Loop::Offsets& offsets, int64_t count) {
    const Strided* array = expression_.terms[term].array;
    if (array == nullptr) return views_[term].buffer();
    return views_[term].read(*array, offsets[term + 1], steps_[term + 1], count);
  }

  const Expression& expression_;
  const Loop::Offsets& steps_;
  typename FormulaKernels<T>::Map kernel_;
  std::array<BlockView<T>, kMaxArity> views_;
};

}  // namespace shardgrad::detail
