// Kernels in which each element is on its own: copy, map, iota and Adam.
#include <cmath>

#include "backends/api/fusion.h"
#include "backends/api/lane.h"
#include "backends/cpu/evaluator.h"
#include "backends/cpu/overflow.h"
#include "backends/cpu/simd/conversions.h"
#include "backends/cpu/thread_pool.h"
#include "backends/cpu/tiling.h"

namespace shardgrad::detail {
namespace {

bool lies_alike(const Strided& a, const Strided& b) {
  if (a.dtype != b.dtype || a.rank() != b.rank()) return false;
  for (size_t dim = 0; dim < a.shape.size(); ++dim) {
    if (a.shape.begin()[dim] != b.shape.begin()[dim]) return false;
    if (a.strides.begin()[dim] != b.strides.begin()[dim]) return false;
  }
  return true;
}

// How the elements are shared out cannot change them, so a large array gets few, long tasks.
int64_t task_size(int64_t elements) {
  return std::max(kTaskElements, round_up(elements / (16 * available_threads()), kBlock));
}

// Cuts the row into parts. Where `rows` has a null, the operand is repeated to fill a part. False,
// with nothing done, if such an operand is not a single number.
template <class T>
[[gnu::noinline]] bool map_in_parts(typename FormulaKernels<T>::Map kernel, T* out, int64_t size,
                                    std::span<const Term> terms,
                                    std::array<const T*, kMaxArity>& rows) {
  std::array<bool, kMaxArity> moves{};
  std::array<BlockView<T>, kMaxArity> repeated;
  int64_t longest = size;
  for (size_t i = 0; i < terms.size(); ++i) {
    moves[i] = rows[i] != nullptr;
    if (moves[i]) continue;
    const Term& term = terms[i];
    if (term.array != nullptr && term.array->numel() != 1) return false;
    longest = std::min(size, kBlock);
    rows[i] = term.array != nullptr ? repeated[i].read(*term.array, 0, 0, longest)
                                    : repeated[i].repeat(term.number, longest);
  }
  if (size <= std::min(longest, kTaskElements)) {
    kernel(out, rows.data(), size);
    return true;
  }
  parallel_ranges(size, task_size(size), [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += longest) {
      std::array<const T*, kMaxArity> parts = rows;
      for (size_t i = 0; i < terms.size(); ++i) parts[i] += moves[i] ? begin : 0;
      kernel(out + begin, parts.data(), std::min(longest, end - begin));
    }
  });
  return true;
}

// Most ops are on arrays that lie alike, with no gaps. Each task is then one call of the row
// kernel, and for a small op setting up a walk would cost more than that.
template <class T>
bool map_as_one_row(const Strided& out, const Expression& expression) {
  const auto kernel = formula_kernels<T>().map[static_cast<size_t>(expression.formula)];
  if (kernel == nullptr || out.dtype != dtype_of<T>() || !out.is_contiguous()) return false;
  const int64_t size = out.numel();
  if (size == 0) return false;
  const std::span terms(expression.terms.data(), arity(expression.formula));
  std::array<const T*, kMaxArity> rows{};
  bool all_alike = true;
  for (size_t i = 0; i < terms.size(); ++i) {
    const Strided* array = terms[i].array;
    if (array != nullptr && lies_alike(*array, out)) {
      rows[i] = array->as<T>();
    } else {
      all_alike = false;
    }
  }
  if (!all_alike || size > kTaskElements)
    return map_in_parts<T>(kernel, out.as<T>(), size, terms, rows);
  kernel(out.as<T>(), rows.data(), size);
  return true;
}

// The operands that lie across the output's rows are first turned, into this thread's own space.
template <class T>
void map_by_tiles(const Strided& out, const Expression& expression, const Loop& loop,
                  size_t across) {
  // The padding keeps the rows of a tile out of each other's cache sets.
  constexpr int64_t kHeight = 64, kArea = 65536 / sizeof(T), kPadding = 64 / sizeof(T);
  static_assert(kMaxArity * (kArea + kHeight * kPadding) * sizeof(T) <= kPackingFloats * 4);
  for_each_tile(loop, across, kHeight, kArea, [&](Tile tile) {
    const Strided space{.data = reinterpret_cast<std::byte*>(packing_space()),
                        .dtype = dtype_of<T>()};
    const int64_t pitch = tile.columns.size + kPadding;
    Expression turned = expression;
    for (size_t i = 0; i < arity(expression.formula); ++i) {
      if (densest_dim(loop, i + 1) != across) continue;
      const Plane from = tile.plane(*expression.terms[i].array, i + 1);
      turned.terms[i] = space;
      tile.offsets[i + 1] = static_cast<int64_t>(i) * tile.rows.size * pitch;
      tile.rows.strides[i + 1] = pitch;
      tile.columns.strides[i + 1] = 1;
      tile.copy(tile.plane(space, i + 1), from);
    }
    Evaluator<T> evaluator(turned, tile.count());
    const int64_t height = std::max<int64_t>(kBlock / tile.columns.size, 1);
    for (int64_t row = 0; row < tile.rows.size; row += height) {
      for (int64_t column = 0; column < tile.columns.size; column += kBlock) {
        evaluator.evaluate_to(
            out, {tile.offsets_at(row, column),
                  {std::min(height, tile.rows.size - row), tile.rows.strides},
                  {std::min(kBlock, tile.columns.size - column), tile.columns.strides}});
      }
    }
  });
}

template <class T>
[[gnu::noinline]] void map_by_walk(const Strided& out, const Expression& expression) {
  const Loop loop(out.shape, arrays_of(out, expression), 0);
  for (size_t i = 1; i <= arity(expression.formula) && loop.count() > kTaskElements; ++i) {
    const size_t across = densest_dim(loop, i);
    // A batch of tiny matrices would spend its time on setting up tiles.
    if (across != 0 && loop.inner().size * loop.dims()[across].size >= 64) {
      return map_by_tiles<T>(out, expression, loop, across);
    }
  }
  parallel_ranges(loop.count(), task_size(loop.count()), [&](int64_t begin, int64_t end) {
    Evaluator<T> evaluator(expression, end - begin);
    for_each_block(loop, begin, end, kBlock,
                   [&](const Tile& tile) { evaluator.evaluate_to(out, tile); });
  });
}

template <class T>
void iota_as(const Strided& out, Lane<T> start, Lane<T> step, int64_t first) {
  parallel_ranges(out.shape[0], kTaskElements, [&](int64_t begin, int64_t end) {
    BlockView<T> result;
    for (; begin < end; begin += kBlock) {
      const int64_t count = std::min(kBlock, end - begin);
      T* values = result.place(out, begin * out.strides[0], out.strides[0]);
      for (int64_t i = 0; i < count; ++i) values[i] = (start + step * (first + begin + i)).value;
      result.write(out, begin * out.strides[0], out.strides[0], count);
    }
  });
}

template <class T>
AdamFactors<T> factors_of(const AdamStep& step) {
  // The power is soon too small to count, and later it would underflow, which is slow.
  const auto correction = [&](double beta) {
    return (1 - beta) * static_cast<double>(step.step) > 40 ? 1 : 1 - std::pow(beta, step.step);
  };
  return {.shrink = static_cast<T>(1 - step.lr * step.decay),
          .l2 = static_cast<T>(step.l2),
          .mean_rate = static_cast<T>(1 - step.beta1),
          .beta2 = static_cast<T>(step.beta2),
          .variance_rate = static_cast<T>(1 - step.beta2),
          .step_size = static_cast<T>(step.lr / correction(step.beta1)),
          .root_correction = static_cast<T>(1 / std::sqrt(correction(step.beta2))),
          .eps = static_cast<T>(step.eps)};
}

// The arrays are the parameter, its mean and variance, and its gradient.
template <class T>
void adam_as(const Loop::Arrays& arrays, const AdamStep& step) {
  const AdamFactors<T> factors = factors_of<T>(step);
  const auto kernel = row_kernels<T>().adam;
  const Strided& parameter = *arrays[0];
  const auto is_alike = [&](size_t i) { return lies_alike(*arrays[i], parameter); };
  if (parameter.dtype == dtype_of<T>() && parameter.is_contiguous() && is_alike(1) && is_alike(2) &&
      is_alike(3)) {
    return parallel_ranges(parameter.numel(), kTaskElements, [&](int64_t begin, int64_t end) {
      const auto row = [&](size_t i) { return arrays[i]->as<T>() + begin; };
      kernel(row(0), row(1), row(2), row(3), factors, end - begin);
    });
  }
  const Loop loop(parameter.shape, arrays, 0);
  const Loop::Offsets& steps = loop.inner().strides;
  parallel_ranges(loop.count(), kTaskElements, [&](int64_t begin, int64_t end) {
    std::array<BlockView<T>, 4> views;
    loop.for_each_row(begin, end, kBlock, [&](const Loop::Offsets& offsets, int64_t count) {
      const auto read = [&](size_t i) {
        return views[i].read(*arrays[i], offsets[i], steps[i], count);
      };
      kernel(read(0), read(1), read(2), read(3), factors, count);
      for (size_t i = 0; i < 3; ++i) views[i].write(*arrays[i], offsets[i], steps[i], count);
    });
  });
}

// Whether the formula scales a difference, which alone may overflow, and leaves its operands whole.
bool can_rescue(const Strided& out, const Expression& expression) {
  return scales_difference(expression.formula) && is_floating_point(expression.compute) &&
         std::ranges::none_of(expression.terms, [&](const Term& term) {
           return term.array != nullptr && term.array->data == out.data;
         });
}

}  // namespace

void CpuBackend::copy(const Strided& out, const Strided& in) {
  if (const int64_t size = out.numel(); size > 0 && size <= kTaskElements && size == in.numel() &&
                                        out.is_contiguous() && in.is_contiguous()) {
    return row_converter(out.dtype, in.dtype)(out.data, 1, in.data, 1, size);  // It needs no walk.
  }
  const Loop loop(out.shape, {&out, &in}, 0);
  if (loop.count() == 0) return;
  if (const size_t across = densest_dim(loop, 1); across != 0) {
    constexpr int64_t kHeight = 256,
                      kArea = 8192;  // Long runs of the input, which is the slower side.
    return for_each_tile(loop, across, std::max<int64_t>(kHeight, kArea / loop.inner().size), kArea,
                         [&](Tile tile) { tile.copy(tile.plane(out, 0), tile.plane(in, 1)); });
  }
  parallel_ranges(loop.count(), 2 * kTaskElements, [&](int64_t begin, int64_t end) {
    for_each_block(loop, begin, end, loop.inner().size < 8 ? 4096 : 2 * kTaskElements,
                   [&](const Tile& tile) { tile.copy(tile.plane(out, 0), tile.plane(in, 1)); });
  });
}

void CpuBackend::map(const Strided& out, const Expression& expression) {
  const auto map_as = [&]<class T>(T) {
    if (!map_as_one_row<T>(out, expression)) map_by_walk<T>(out, expression);
  };
  if (can_rescue(out, expression)) return with_wide_enough_type(expression.compute, map_as);
  with_compute_type(expression.compute, map_as);
}

void CpuBackend::iota(const Strided& out, Scalar start, Scalar step, int64_t first) {
  if (start.dtype() == DType::float64 || step.dtype() == DType::float64) {
    iota_as<double>(out, start.as<double>(), step.as<double>(), first);
  } else {
    iota_as<int64_t>(out, start.as<int64_t>(), step.as<int64_t>(), first);
  }
}

void CpuBackend::adam(const Strided& parameter, const Strided& mean, const Strided& variance,
                      const Strided& grad, const Strided* narrow, const AdamStep& step) {
  with_float_type(parameter.dtype,
                  [&]<class T>(T) { adam_as<T>({&parameter, &mean, &variance, &grad}, step); });
  if (narrow != nullptr) copy(*narrow, parameter);
}

}  // namespace shardgrad::detail
