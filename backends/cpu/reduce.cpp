// Reductions. A few values at a time are combined in the compute type, and those results in double
// or int64. How the work is cut up depends on sizes alone, so the threads do not change the bits.
// A sum that leaves float32's range on the way is done again in float64, and a product that
// leaves float64's is done again with its exponent kept apart.
#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>

#include "backends/api/lane.h"
#include "backends/api/reduction.h"
#include "backends/cpu/evaluator.h"
#include "backends/cpu/overflow.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {
namespace {

constexpr int64_t kRowsPerRun = 32;
constexpr int64_t kEnoughTasks = 32;
// In a smaller sum, products that underflowed in float32 might have counted.
constexpr double kSmallestSafeSum = 1e-25;
// Past this the mean of equal values must be exact, or a norm would take its error for a spread.
constexpr double kLargestRoughMean = 0x1p24;

// Whether to combine whole rows of outputs at a time, rather than finish each output in turn.
bool goes_by_columns(const SplitWalk& walk, size_t leader) {
  const Loop::Dim& kept = walk.kept.inner();
  const Loop::Dim& folded = walk.folded.inner();
  if (kept.size < 8 || walk.folded.count() < kRowsPerRun) return kept.size > folded.size;
  return kept.strides[leader] != 0 &&
         std::abs(kept.strides[leader]) < std::abs(folded.strides[leader]);
}

template <class T>
class Reduction {
 public:
  Reduction(const Strided& out, Combine combine, const Expression& expression,
            const SplitWalk& walk, bool by_columns)
      : out_(out),
        combine_(combine),
        expression_(expression),
        kept_(walk.kept),
        folded_(walk.folded),
        by_columns_(by_columns) {}

  void run() const {
    const int64_t outputs = kept_.count();
    const int64_t together = are_interleaved() ? kept_.inner().size : 1;
    const int64_t grain = std::max(grain_for(folded_.count()), by_columns_ ? kBlock : together);
    const int64_t groups = ceil_div(outputs, grain);
    // With few outputs, each is made in several chunks.
    const int64_t shortest = std::max(grain_for(std::min(outputs, grain)) * 2, kRowsPerRun);
    const int64_t chunks = std::min(kEnoughTasks / groups, folded_.count() / shortest);
    if (chunks <= 1) {
      return parallel_ranges(outputs, grain, [&](int64_t begin, int64_t end) {
        for_each_total(
            {begin, end}, {0, folded_.count()},
            [&](int64_t offset, const W* totals, int64_t count) { write(offset, totals, count); });
      });
    }
    const Scratch memory(*out_.device, dtype_of<W>(), {chunks, outputs});
    const Rows<W> partial{memory->as<W>(), outputs};
    const int64_t length = ceil_div(folded_.count(), chunks);
    parallel_for(groups * chunks, [&](int64_t task) {
      const int64_t begin = task % groups * grain;
      const int64_t chunk = task / groups;
      W* next = partial[chunk] + begin;
      for_each_total({begin, std::min(outputs, begin + grain)},
                     {chunk * length, std::min(folded_.count(), (chunk + 1) * length)},
                     [&](int64_t, const W* totals, int64_t count) {
                       next = std::copy_n(totals, count, next);
                     });
    });
    combine_rows<W>({partial[0], 0}, {partial[1], outputs}, chunks - 1, outputs);
    const W* next = partial[0];
    kept_.for_each_row(0, outputs, outputs, [&](const Loop::Offsets& offsets, int64_t count) {
      write(offsets[0], std::exchange(next, next + count), count);
    });
  }

  /// After `run`: whether float32 may have been too narrow for some sum.
  [[nodiscard]] bool left_range() const { return left_range_.load(std::memory_order_relaxed); }

 private:
  using W = Wide<T>;
  using Deliver = FunctionRef<void(int64_t offset, const W* totals, int64_t count)>;

  // Whether a few outputs share each cache line, as the coordinates of points do.
  [[nodiscard]] bool are_interleaved() const {
    const Loop::Dim& kept = kept_.inner();
    return kept.size < 8 && kept.strides[1] == 1 && folded_.inner().strides[1] > 1;
  }

  template <class U>
  void combine_rows(Rows<U> to, Rows<const U> from, int64_t rows, int64_t width) const {
    formula_kernels<U>().combine_rows[static_cast<size_t>(combine_)](to, from, rows, width);
  }

  void watch_range(const double* totals, int64_t count) const {
    const bool is_wide = needs_float64_range(out_, combine_, expression_);
    const bool is_plain = expression_.formula == Formula::identity;
    const double least = is_wide && !is_plain ? kSmallestSafeSum : 0;
    const double most = is_wide && is_plain ? kLargestRoughMean * folded_.count() : kInfinity;
    const auto is_safe = [&](double total) {
      return std::abs(total) >= least && std::abs(total) < most;
    };
    if (!std::all_of(totals, totals + count, is_safe)) {
      left_range_.store(true, std::memory_order_relaxed);
    }
  }

  void write(int64_t offset, const W* totals, int64_t count) const {
    if constexpr (std::is_same_v<T, float>) {
      if (combine_ == Combine::sum) watch_range(totals, count);
    }
    converter(out_.dtype, dtype_of<W>())(out_.at(offset), kept_.inner().strides[0], totals, 1,
                                         count);
  }

  // Combines the `inputs` of each of the `outputs`, and delivers the totals in order, by rows.
  void for_each_total(Range outputs, Range inputs, Deliver deliver) const {
    Evaluator<T> evaluator(expression_, kept_.count() * folded_.count());
    std::array<W, kBlock> totals;
    kept_.for_each_row(outputs.start, outputs.stop, kBlock,
                       [&](const Loop::Offsets& first, int64_t count) {
                         std::fill_n(totals.data(), count, identity_of<W>(combine_));
                         if (by_columns_) {
                           fold_columns(totals.data(), count, evaluator, first, inputs);
                         } else {
                           fold_rows(totals.data(), count, evaluator, first, inputs);
                         }
                         deliver(first[0], totals.data(), count);
                       });
  }

  void fold_rows(W* totals, int64_t outputs, Evaluator<T>& evaluator, Loop::Offsets first,
                 Range inputs) const {
    const auto fold = formula_kernels<T>().fold[static_cast<size_t>(combine_)];
    alignas(64) std::array<T, kBlock> spare;
    if (const int64_t width = folded_.inner().size; 2 * width <= kBlock && outputs > 1 &&
                                                    inputs.start % width == 0 &&
                                                    inputs.stop % width == 0) {
      return fold_short_rows(totals, outputs, evaluator, first, inputs);
    }
    if (are_interleaved()) {
      const auto fold_each = formula_kernels<T>().fold_rows[static_cast<size_t>(combine_)];
      const int64_t width = std::bit_floor<uint64_t>(kBlock / kept_.inner().size);
      return folded_.for_each_row(
          inputs.start, inputs.stop, width, [&](const Loop::Offsets& offsets, int64_t count) {
            const Tile tile{first + offsets,
                            {outputs, kept_.inner().strides},
                            {count, folded_.inner().strides}};
            std::array<T, 8> folded;
            fold_each(folded.data(), evaluator.evaluate(spare.data(), tile), outputs, count);
            for (int64_t i = 0; i < outputs; ++i)
              totals[i] = combined<W>(combine_, totals[i], folded[i]);
          });
    }
    for (int64_t i = 0; i < outputs; ++i, first = first + kept_.inner().strides) {
      for_each_block(folded_, inputs.start, inputs.stop, kBlock, [&](Tile tile) {
        tile.offsets = tile.offsets + first;
        totals[i] = combined<W>(combine_, totals[i],
                                fold(evaluator.evaluate(spare.data(), tile), tile.count()));
      });
    }
  }

  // A row of each of several outputs at a time.
  void fold_short_rows(W* totals, int64_t outputs, Evaluator<T>& evaluator, Loop::Offsets first,
                       Range inputs) const {
    const auto fold = formula_kernels<T>().fold_rows[static_cast<size_t>(combine_)];
    const Loop::Dim& row = folded_.inner();
    alignas(64) std::array<T, kBlock> spare;
    std::array<T, kBlock> folded;
    for (int64_t done = 0, count = 0; done < outputs; done += count) {
      count = std::min(kBlock / row.size, outputs - done);
      folded_.for_each_row(
          inputs.start, inputs.stop, row.size, [&](const Loop::Offsets& offsets, int64_t) {
            fold(folded.data(),
                 evaluator.evaluate(spare.data(),
                                    {first + offsets, {count, kept_.inner().strides}, row}),
                 count, row.size);
            for (int64_t i = 0; i < count; ++i)
              totals[done + i] = combined<W>(combine_, totals[done + i], folded[i]);
          });
      kept_.advance(first, 0, count);
    }
  }

  void fold_columns(W* totals, int64_t outputs, Evaluator<T>& evaluator, const Loop::Offsets& first,
                    Range inputs) const {
    const Strided* array = expression_.terms[0].array;
    const bool in_place = expression_.formula == Formula::identity && array != nullptr &&
                          array->dtype == dtype_of<T>() && kept_.inner().strides[1] == 1;
    const Loop::Offsets& steps = folded_.inner().strides;
    alignas(64) std::array<T, kBlock> spare;
    alignas(64) std::array<T, kBlock> run;
    std::array<W, kBlock> widened;
    const auto add_to_run = [&](const Loop::Offsets& offsets, int64_t rows) {
      const Tile tile{
          first + offsets, {in_place ? 1 : rows, steps}, {outputs, kept_.inner().strides}};
      combine_rows<T>({run.data(), 0},
                      {evaluator.evaluate(spare.data(), tile), in_place ? steps[1] : outputs}, rows,
                      outputs);
    };
    for (int64_t begin = inputs.start; begin < inputs.stop; begin += kRowsPerRun) {
      formula_kernels<T>().fill(run.data(), identity_of<T>(combine_), outputs);
      folded_.for_each_row(begin, std::min(inputs.stop, begin + kRowsPerRun),
                           in_place ? kRowsPerRun : kBlock / outputs, add_to_run);
      std::copy_n(run.data(), outputs, widened.data());
      combine_rows<W>({totals, 0}, {widened.data(), 0}, 1, outputs);
    }
  }

  const Strided& out_;
  Combine combine_;
  const Expression& expression_;
  const Loop& kept_;
  const Loop& folded_;
  bool by_columns_;
  mutable std::atomic<bool> left_range_ = false;
};

void multiply_with_exponents(const Strided& out, const Expression& expression,
                             const SplitWalk& walk) {
  const int64_t inputs = walk.folded.count();
  parallel_ranges(walk.kept.count(), grain_for(inputs), [&](int64_t begin, int64_t end) {
    Evaluator<double> evaluator(expression, inputs);
    alignas(64) std::array<double, kBlock> spare;
    walk.kept.for_each(begin, end, [&](const Loop::Offsets& first) {
      double fraction = 1;
      int64_t exponent = 0;
      const auto split = [&](double value) {
        int power = 0;
        const double rest = std::isfinite(value) ? std::frexp(value, &power) : value;
        exponent += power;
        return rest;
      };
      walk.folded.for_each_row(0, inputs, kBlock, [&](const Loop::Offsets& offsets, int64_t count) {
        const double* values = evaluator.evaluate(
            spare.data(), {first + offsets, {1, {}}, {count, walk.folded.inner().strides}});
        for (int64_t i = 0; i < count; ++i) fraction = split(fraction * split(values[i]));
      });
      const double product = std::scalbln(fraction, exponent);
      converter(out.dtype, DType::float64)(out.at(first[0]), 1, &product, 1, 1);
    });
  });
}

template <class T>
bool matches(T value, T target) {
  return static_cast<bool>(int{value == target} | int{Lane<T>(value).is_nan()});
}

// In these two the walk is over `out`, `in`, `wanted` and the elements' numbers, from `start`.
template <class T>
void find_first_by_columns(const Strided& out, const Strided& in, const Strided& wanted,
                           const SplitWalk& walk, int64_t start) {
  const Loop::Offsets& steps = walk.kept.inner().strides;
  const int64_t inputs = walk.folded.count();
  const int64_t grain = round_up(grain_for(inputs), 256);
  parallel_ranges(walk.kept.count(), grain, [&](int64_t begin, int64_t end) {
    BlockView<T> view, targets_view;
    std::array<int32_t, kBlock> places;
    std::array<int64_t, kBlock> lowest;
    const Loop::Offsets& down = walk.folded.inner().strides;
    walk.kept.for_each_row(begin, end, kBlock, [&](const Loop::Offsets& first, int64_t count) {
      const T* targets = targets_view.read(wanted, first[2], steps[2], count);
      std::fill_n(places.data(), count, -1);
      for (auto place = static_cast<int32_t>(inputs); place-- > 0;) {
        const T* values = view.read(in, first[1] + place * down[1], steps[1], count);
        for (int64_t i = 0; i < count; ++i) {
          const int32_t hits = -int32_t{matches(values[i], targets[i])};  // Masks vectorise.
          places[i] = (place & hits) | (places[i] & ~hits);
        }
      }
      for (int64_t i = 0; i < count; ++i) {
        lowest[i] =
            places[i] < 0 ? INT64_MAX : start + first[3] + i * steps[3] + places[i] * down[3];
      }
      converter(out.dtype, DType::int64)(out.at(first[0]), steps[0], lowest.data(), 1, count);
    });
  });
}

template <class T>
void find_first_by_rows(const Strided& out, const Strided& in, const Strided& wanted,
                        const SplitWalk& walk, int64_t start) {
  const Loop::Offsets& steps = walk.folded.inner().strides;
  const int64_t inputs = walk.folded.count();
  parallel_ranges(walk.kept.count(), grain_for(inputs), [&](int64_t begin, int64_t end) {
    BlockView<T> view;
    walk.kept.for_each(begin, end, [&](const Loop::Offsets& first) {
      const T target = *view.read(wanted, first[2], 1, 1);
      int64_t lowest = INT64_MAX;
      walk.folded.for_each_row(0, inputs, kBlock, [&](const Loop::Offsets& offsets, int64_t count) {
        const int64_t number = start + first[3] + offsets[3];
        if (number >= lowest) return;
        const T* values = view.read(in, first[1] + offsets[1], steps[1], count);
        const T* found =
            std::find_if(values, values + count, [&](T value) { return matches(value, target); });
        if (found != values + count)
          lowest = std::min(lowest, number + (found - values) * steps[3]);
      });
      converter(out.dtype, DType::int64)(out.at(first[0]), 1, &lowest, 1, 1);
    });
  });
}

}  // namespace

void CpuBackend::reduce(const Strided& out, Combine combine, const Expression& expression,
                        const Shape& shape) {
  if (numel(shape) == 0) return fill(out, empty_result(combine, out.dtype));
  const Loop::Arrays arrays = arrays_of(out, expression);
  const size_t leader = leader_of(arrays);
  const SplitWalk walk = split_walk(shape, arrays, leader);
  with_compute_type(expression.compute, [&]<class T>(T) {
    const bool by_columns = goes_by_columns(walk, leader);
    const Reduction<T> reduction(out, combine, expression, walk, by_columns);
    if (combine == Combine::prod && std::is_same_v<T, double>) {
      const bool left_range = raises(FE_OVERFLOW | FE_UNDERFLOW, [&] { reduction.run(); });
      if (left_range) multiply_with_exponents(out, expression, walk);
      return;
    }
    reduction.run();
    if (reduction.left_range()) Reduction<double>(out, combine, expression, walk, by_columns).run();
  });
}

void CpuBackend::find_first(const Strided& out, const Strided& in, const Strided& wanted,
                            const GlobalIndex& index) {
  const Strided numbering{.shape = in.shape, .strides = index.strides};
  const SplitWalk walk = split_walk(in.shape, {&out, &in, &wanted, &numbering}, 1);
  with_compute_type(in.dtype, [&]<class T>(T) {
    const bool is_one_line = walk.folded.dims().size() == 1 && walk.folded.count() <= INT32_MAX;
    (is_one_line && goes_by_columns(walk, 1)
         ? find_first_by_columns<T>
         : find_first_by_rows<T>)(out, in, wanted, walk, index.first);
  });
}

void CpuBackend::softmax_statistics(const Strided& peak, const Strided& sum, const Strided& in) {
  softmax_statistics_by_reductions(peak, sum, in);
}

}  // namespace shardgrad::detail
