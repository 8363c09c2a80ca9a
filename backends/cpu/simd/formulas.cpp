// Every formula and every reduction, as a loop over rows.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("schedule-insns", "sched-pressure")  // Or g++ would interleave nothing.
#endif

#include <algorithm>
#include <cstring>

#include "backends/cpu/simd/tables.h"
#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/formulas.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace shardgrad::detail::HWY_NAMESPACE {
namespace {

template <class V>
struct Formulas {
#define OPERANDS_1 V a
#define OPERANDS_2 V a, V b
#define OPERANDS_3 V a, V b, V c
#define OPERANDS_4 V a, V b, V c, V d
#define FORMULA(name, arity, domain, ...) \
  static HWY_INLINE V name(OPERANDS_##arity) { __VA_ARGS__ }
#include "backends/api/formulas.inc"
#undef FORMULA
};

template <class V, class T = typename V::Element>
struct Loops {
  static constexpr int64_t kChains = 4;

  // The long ones are one chain with no branch, and the processor looks too little ahead to overlap
  // those of several vectors. The short ones take less time than a turn of the loop does.
  static constexpr bool is_interleaved(Formula formula) {
    using enum Formula;
    constexpr std::array kLong{tanh, erf, gelu, log};
    constexpr std::array kShort{add, sub, mul, neg, abs, square, relu, relu_backward};
    return std::is_same_v<T, float> && V::kCount > 1 &&
           (std::ranges::count(kLong, formula) > 0 || std::ranges::count(kShort, formula) > 0);
  }

  template <auto formula, bool kInterleaved, size_t... Operand>
  static HWY_INLINE void map_operands(T* out, const T* const* operands, int64_t count,
                                      std::index_sequence<Operand...> /*unused*/) {
    const std::array in{operands[Operand]...};
    int64_t i = 0;
    for (; kInterleaved && i + kChains * V::kCount <= count; i += kChains * V::kCount) {
      std::array<V, kChains> results;
#pragma GCC unroll 4
      for (int64_t v = 0; v < kChains; ++v)
        results[v] = formula(V::load(in[Operand] + i + v * V::kCount)...);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kChains; ++v) results[v].store(out + i + v * V::kCount);
    }
    for_each_place<V>(i, count, [&](Place<V> at) SHARDGRAD_SIMD_LAMBDA {
      at.store(out, formula(at.load(in[Operand], 1)...));
    });
  }

  template <auto formula, size_t kArity, bool kInterleaved>
  static void map(T* out, const T* const* operands, int64_t count) {
    map_operands<formula, kInterleaved>(out, operands, count, std::make_index_sequence<kArity>());
  }

  template <Combine kHow, class W>
  static HWY_INLINE W combined(W a, W b) {
    if constexpr (kHow == Combine::sum) return a + b;
    if constexpr (kHow == Combine::prod) return a * b;
    return kHow == Combine::max ? Formulas<W>::maximum(a, b) : Formulas<W>::minimum(a, b);
  }

  template <Combine kHow>
  static HWY_INLINE T fold(const T* in, int64_t count) {
    constexpr T kIdentity = identity_of<T>(kHow);
    V a = kIdentity, b = a, c = a, d = a;  // Four chains hide the latency of one.
    int64_t i = 0;
    for (; i + 4 * V::kCount <= count; i += 4 * V::kCount) {
      a = combined<kHow>(a, V::load(in + i));
      b = combined<kHow>(b, V::load(in + i + V::kCount));
      c = combined<kHow>(c, V::load(in + i + 2 * V::kCount));
      d = combined<kHow>(d, V::load(in + i + 3 * V::kCount));
    }
    a = combined<kHow>(combined<kHow>(a, b), combined<kHow>(c, d));
    for_each_place<V>(i, count, [&](Place<V> at) SHARDGRAD_SIMD_LAMBDA {
      a = combined<kHow>(a, at.load(in, kIdentity));
    });
    return across_lanes(a, Combining<kHow>());
  }

  template <Combine kHow>
  static void fold_rows(T* out, const T* in, int64_t rows, int64_t width) {
    for (int64_t row = 0; row < rows; ++row) out[row] = fold<kHow>(in + row * width, width);
  }

  // The columns that are left, in pieces of kCount, half that, and so on. Each piece goes down all
  // the rows, which also suits very narrow ones.
  template <int64_t kCount, class Update>
  static HWY_INLINE void update_rest(Rows<T> to, Rows<const T> from, int64_t rows, int64_t width,
                                     const Update& update) {
    if constexpr (kCount > 0) {
      const int64_t first = width - width % (2 * kCount);
      for (int64_t row = 0; row < rows && (width & kCount) != 0; ++row) {
        std::array<T, kCount> old;
        std::array<T, kCount> fresh;
        std::memcpy(old.data(), to[row] + first, sizeof(old));
        std::memcpy(fresh.data(), from[row] + first, sizeof(fresh));
        for (int64_t i = 0; i < kCount; ++i)
          old[i] = update(Lane<T>(old[i]), Lane<T>(fresh[i])).value;
        std::memcpy(to[row] + first, old.data(), sizeof(old));
      }
      update_rest<kCount / 2>(to, from, rows, width, update);
    }
  }

  template <class Update>
  static HWY_INLINE void update_rows(Rows<T> to, Rows<const T> from, int64_t rows, int64_t width,
                                     const Update& update) {
    const int64_t whole = width - width % V::kCount;
    int64_t row = 0;
    // Rows that all go to one place share its load and its store.
    for (; to.stride == 0 && row + 4 <= rows; row += 4) {
      for (int64_t i = 0; i < whole; i += V::kCount) {
        V total = V::load(to.data + i);
#pragma GCC unroll 4
        for (int64_t j = 0; j < 4; ++j) total = update(total, V::load(from[row + j] + i));
        total.store(to.data + i);
      }
    }
    for (; row < rows && whole > 0; ++row) {
      T* out = to[row];
      const T* in = from[row];
      for (int64_t i = 0; i < whole; i += V::kCount) {
        update(V::load(out + i), V::load(in + i)).store(out + i);
      }
    }
    update_rest<V::kCount / 2>(to, from, rows, width, update);
  }

  template <Combine kHow>
  struct Combining {
    template <class W>
    HWY_INLINE W operator()(W a, W b) const {
      return combined<kHow>(a, b);
    }
  };

  struct Replacing {
    template <class W>
    HWY_INLINE W operator()(W /*old*/, W fresh) const {
      return fresh;
    }
  };

  template <class Update>
  static void update(Rows<T> to, Rows<const T> from, int64_t rows, int64_t width) {
    update_rows(to, from, rows, width, Update());
  }

  static void fill(T* out, T value, int64_t count) {
    for_each_place<V>(0, count, [&](Place<V> at) SHARDGRAD_SIMD_LAMBDA { at.store(out, value); });
  }

  static constexpr FormulaKernels<T> table() {
    using enum Combine;
    FormulaKernels<T> kernels{
        .fold = {fold<sum>, fold<prod>, fold<max>, fold<min>},
        .fold_rows = {fold_rows<sum>, fold_rows<prod>, fold_rows<max>, fold_rows<min>},
        .combine_rows = {update<Combining<sum>>, update<Combining<prod>>, update<Combining<max>>,
                         update<Combining<min>>},
        .copy_rows = update<Replacing>,
        .fill = fill};
    constexpr bool any = true;
    constexpr bool real = std::is_floating_point_v<T>;
#define FORMULA(name, arity, domain, ...)             \
  if constexpr (domain)                               \
    kernels.map[static_cast<size_t>(Formula::name)] = \
        map<Formulas<V>::name, arity, is_interleaved(Formula::name)>;
#include "backends/api/formulas.inc"
#undef FORMULA
    return kernels;
  }
};

template <class T>
constexpr FormulaKernels<T> kTable = Loops<Vector<T>>::table();

}  // namespace
}  // namespace shardgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardgrad::detail {

template <class T>
const FormulaKernels<T>& formula_kernels() {
  if constexpr (std::is_floating_point_v<T>) {
    static constexpr std::array<const FormulaKernels<T>*, 4> by_isa SHARDGRAD_FOR_EACH_ISA(
        kTable<T>);
    return active_entry(by_isa);
  } else {
    static constexpr FormulaKernels<T> table = HWY_NAMESPACE::Loops<Lane<T>>::table();
    return table;
  }
}

template const FormulaKernels<float>& formula_kernels();
template const FormulaKernels<double>& formula_kernels();
template const FormulaKernels<int64_t>& formula_kernels();

}  // namespace shardgrad::detail
#endif
