// What the source of a fused kernel is written in. Only NVRTC compiles this.
//
// A block works on a tile: a strip of columns, in as many rows as it has teams. A thread holds a
// few packs of one row, and each value of the kernel's program is such a share.
#pragma once

#include "backends/cuda/formulas.h"
#include "backends/cuda/held_rows.h"
#include "backends/cuda/numbers.h"

namespace shardgrad::detail::cuda {

/// How an array lies along a row: in aligned packs, as one element, or by any stride.
enum class Access { packed, repeated, strided };

template <int kRank>
struct ArrayArgument {
  void* data;
  int64_t strides[kRank];
};

template <int kRank, int kArrays>
struct Arguments {
  int64_t shape[kRank];
  int64_t strips, parts;  // A block has one strip, and one of `parts` interleaved sets of rows.
  ArrayArgument<kRank> arrays[kArrays];
};

union Number {
  float as_float;
  double as_double;
  int64_t as_int64_t;
};

/// Keeps a product from being fused with a later sum, which would skip its rounding.
inline __device__ float rounded(float value) { return __fadd_rn(value, -0.0F); }
inline __device__ double rounded(double value) { return __dadd_rn(value, -0.0); }
inline __device__ int64_t rounded(int64_t value) { return value; }

/// A thread's packs. If `kWhole`, a row's length is a multiple of a pack's.
template <int kRank, int kPacks, bool kWhole>
struct Share {
  template <class T>
  using Values = std::array<std::array<T, kPack>, kPacks>;
  using Array = ArrayArgument<kRank>;

  int64_t row[kRank - 1];
  int64_t first, step;  // Of the packs, in columns.
  int64_t width;        // 0 if the thread has no row.

  [[nodiscard]] __device__ int64_t column(int p) const { return first + p * step; }
  [[nodiscard]] __device__ bool holds(int p, int i) const {
    return column(p) + (kWhole ? 0 : i) < width;
  }

  template <class Use>
  static __device__ void for_each(const Use& use) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) use(p);
  }
  template <class Use>
  static __device__ void for_each_place(const Use& use) {
    for_each([&](int p) { for_each_lane<float>([&](int i) { use(p, i); }); });
  }

  template <class T>
  static __device__ Values<T> filled(T value) {
    Values<T> values;
    for_each_place([&](int p, int i) { values[p][i] = value; });
    return values;
  }

  template <class Out, class Compute, class Function, class... In>
  static __device__ Values<Out> map(const Function& formula, const In&... in) {
    Values<Out> out;
    for_each_place([&](int p, int i) {
      out[p][i] = cast<Out>(rounded(formula(Lane<Compute>(cast<Compute>(in[p][i]))...).value));
    });
    return out;
  }

  template <class T>
  [[nodiscard]] __device__ T* row_of(const Array& array) const {
    T* start = static_cast<T*>(array.data);
#pragma unroll
    for (int dim = 0; dim + 1 < kRank; ++dim) start += row[dim] * array.strides[dim];
    return start;
  }

  /// A place past the row's end gets a value from the row's start, which needs no branch.
  template <class T, Access kAccess>
  [[nodiscard]] __device__ Values<T> load(const Array& array) const {
    const T* start = row_of<T>(array);
    if (kAccess == Access::repeated) return filled(*start);
    const int64_t stride = kAccess == Access::packed ? 1 : array.strides[kRank - 1];
    Values<T> values;
    for_each([&](int p) {
      if (kAccess == Access::packed && (kWhole || holds(p, kPack - 1))) {
        const T* from = start + (holds(p, 0) ? column(p) : 0);
        const Vector<T, kPack> vector = *reinterpret_cast<const Vector<T, kPack>*>(from);
        values[p] = vector.values;
      } else {
        for_each_lane<float>(
            [&](int i) { values[p][i] = start[(holds(p, i) ? column(p) + i : 0) * stride]; });
      }
    });
    return values;
  }

  template <class T, Access kAccess, class In>
  __device__ void store(const Array& array, const In& values) const {
    T* start = row_of<T>(array);
    const int64_t stride = kAccess == Access::packed ? 1 : array.strides[kRank - 1];
    for_each([&](int p) {
      Vector<T, kPack> vector;
      for_each_lane<float>([&](int i) { vector.values[i] = cast<T>(values[p][i]); });
      if (kAccess == Access::packed && holds(p, kPack - 1)) {
        // As words, or the compiler would share the last store with the other branch, and split the
        // rest.
        using Words = Vector<uint32_t, sizeof vector / sizeof(uint32_t)>;
        *reinterpret_cast<Words*>(start + column(p)) = __builtin_bit_cast(Words, vector);
      } else if (kAccess != Access::packed || !kWhole) {
        for_each_lane<float>([&](int i) {
          if (holds(p, i)) start[(column(p) + i) * stride] = vector.values[i];
        });
      }
    });
  }

  template <class T>
  __device__ void accumulate(Combine how, Values<T>& totals, const Values<T>& values) const {
    for_each_place([&](int p, int i) {
      if (holds(p, i)) totals[p][i] = combined(how, totals[p][i], values[p][i]);
    });
  }

  /// As float32, with zeros past the row's end.
  template <class In>
  [[nodiscard]] __device__ Values<float> floats(const In& values) const {
    Values<float> out;
    for_each_place([&](int p, int i) { out[p][i] = holds(p, i) ? cast<float>(values[p][i]) : 0; });
    return out;
  }
};

/// With no tiles: the packs of the whole walk go to the threads in order, one each.
template <bool kWhole, int kRank, int kArrays>
__device__ Share<kRank, 1, kWhole> share_of_walk(const Arguments<kRank, kArrays>& walk) {
  const int64_t width = walk.shape[kRank - 1];
  int64_t number = thread_number();
  Share<kRank, 1, kWhole> share{};
  share.first = take_digit(number, (width + kPack - 1) / kPack) * kPack;
#pragma unroll
  for (int dim = kRank - 2; dim > 0; --dim) share.row[dim] = take_digit(number, walk.shape[dim]);
  const bool exists = number < walk.shape[0];
  share.row[0] = exists ? number : 0;
  share.width = exists ? width : 0;
  return share;
}

/// Combines the packs of the threads that have the same place in their teams. The first team gets
/// the results.
template <class T>
__device__ void combine_teams(Combine how, int team_size, std::array<T, kPack>& pack) {
  __shared__ T of_threads[kPack][kBlockThreads];
  for_each_lane<float>([&](int i) { of_threads[i][threadIdx.x] = pack[i]; });
  __syncthreads();
  if (static_cast<int>(threadIdx.x) < team_size) {
    for (int other = threadIdx.x + team_size; other < kBlockThreads; other += team_size) {
      for_each_lane<float>([&](int i) { pack[i] = combined(how, pack[i], of_threads[i][other]); });
    }
  }
  __syncthreads();  // Before the next call overwrites them.
}

/// A block's tiles of a walk of two dimensions. All of its threads make every call.
template <int kTeam, int kPacks, bool kWhole>
class Tiles {
 public:
  using Row = Share<2, kPacks, kWhole>;
  template <class T>
  using Values = typename Row::template Values<T>;
  using Array = ArrayArgument<2>;

  template <int kArrays>
  __device__ explicit Tiles(const Arguments<2, kArrays>& walk)
      : team_(kTeam, INT64_MAX),
        rows_(walk.shape[0]),
        width_(walk.shape[1]),
        parts_(walk.parts),
        part_(blockIdx.x) {
    strip_ = take_digit(part_, walk.strips);
  }

  /// Calls `use(share)` for each tile.
  template <class Use>
  __device__ void for_each(const Use& use) const {
    constexpr int kTeams = kBlockThreads / kTeam;
    for (int64_t top = part_ * kTeams; top < rows_; top += parts_ * kTeams) {
      const int64_t row = top + threadIdx.x / kTeam;
      use(share_of(row, row < rows_));
    }
  }

  /// The array has a row for each part.
  template <class Out, class T>
  __device__ void store_columns(const Array& array, Combine how, Values<T>& totals) const {
    Row::for_each([&](int p) { combine_teams(how, kTeam, totals[p]); });
    share_of(part_, threadIdx.x < kTeam).template store<Out, Access::strided>(array, totals);
  }

  /// The array has a column for each strip.
  template <class Out, class T>
  __device__ void store_for_row(const Row& share, const Array& array, T value) const {
    if (team_.member != 0 || share.width == 0) return;
    share.template row_of<Out>(array)[strip_ * array.strides[1]] = cast<Out>(value);
  }

  template <class T>
  [[nodiscard]] __device__ T combine_row(const Row& share, Combine how,
                                         const Values<T>& values) const {
    T total = identity_of<T>(how);
    Row::for_each_place([&](int p, int i) {
      if (share.holds(p, i)) total = combined(how, total, values[p][i]);
    });
    return team_.combine(how, total);
  }

  // For the norms, one strip spans the row.

  template <class Out, class X, class Gains, class Shifts>
  [[nodiscard]] __device__ Values<Out> normalize(const Row& share, const X& in, const Gains& gains,
                                                 const Shifts& shifts, float eps, bool centered,
                                                 RowStatistics& found) const {
    Values<float> x = share.floats(in);
    const float first = team_.combine(Combine::sum, team_.member == 0 ? x[0][0] : 0.0F);
    found = standardize_row(team_, share, x, first, static_cast<int>(width_), eps, centered);
    return Row::template map<Out, float>(
        [](auto unit, auto gain, auto shift) { return unit * gain + shift; }, x, gains, shifts);
  }

  template <class Out, class X, class Grad, class Gains>
  [[nodiscard]] __device__ Values<Out> normalize_backward(const Row& share, const X& x,
                                                          const Grad& out_grad, const Gains& weight,
                                                          RowStatistics row, bool centered,
                                                          Values<float>& weight_sum,
                                                          Values<float>& bias_sum) const {
    Values<float> grad = share.floats(out_grad);
    const Values<float> gains = share.floats(weight);
    standardize_row_backward(
        team_, share, grad, share.floats(x), [&](int p) { return gains[p]; }, row,
        static_cast<int>(width_), centered, weight_sum, bias_sum);
    return Row::template map<Out, float>([](auto value) { return value; }, grad);
  }

 private:
  [[nodiscard]] __device__ Row share_of(int64_t row, bool exists) const {
    return {{exists ? row : 0},
            (strip_ * kPacks * kTeam + team_.member) * kPack,
            kTeam * kPack,
            exists ? width_ : 0};
  }

  Team team_;
  int64_t rows_, width_, parts_, part_, strip_;
};

}  // namespace shardgrad::detail::cuda
