// The fused loops of softmax, the norms, Adam, pooling and random numbers.
#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/cpu/simd/tables.h"
#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/rows.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace shardgrad::detail::HWY_NAMESPACE {
namespace {

template <class V, class T = typename V::Element>
struct Loops {
  using At = Place<V>;

  // Adds up `term(place)` in short runs, and those in double, so that long rows keep their digits.
  template <class Term>
  static HWY_INLINE double sum_over(int64_t count, const Term& term) {
    constexpr int64_t kRun = 64 * V::kCount;
    double total = 0;
    for (int64_t begin = 0; begin < count; begin += kRun) {
      V sum = 0;
      for_each_place<V>(begin, std::min(count, begin + kRun),
                        [&](At at) SHARDGRAD_SIMD_LAMBDA { sum = sum + term(at); });
      total += sum.sum();
    }
    return total;
  }

  static T softmax(T* out, const T* in, int64_t count, bool logarithm) {
    const T largest = formula_kernels<T>().fold[static_cast<size_t>(Combine::max)](in, count);
    const double sum = sum_over(count, [&](At at) SHARDGRAD_SIMD_LAMBDA {
      const V weight = (at.load(in, -kInfinity) - largest).exp();
      if (!logarithm) at.store(out, weight);
      return weight;
    });
    const T log_sum = std::log(static_cast<T>(sum));
    if (logarithm) {
      for_each_place<V>(0, count, [&](At at) SHARDGRAD_SIMD_LAMBDA {
        at.store(out, at.load(in) - largest - log_sum);
      });
    } else {
      scale(out, 1 / sum, count);
    }
    return largest == -kInfinity ? largest : largest + log_sum;
  }

  static void softmax_backward(T* grad, const T* probabilities, T factor, int64_t count) {
    const V expected = sum_over(
        count, [&](At at) SHARDGRAD_SIMD_LAMBDA { return at.load(grad) * at.load(probabilities); });
    for_each_place<V>(0, count, [&](At at) SHARDGRAD_SIMD_LAMBDA {
      at.store(grad, (at.load(grad) - expected) * at.load(probabilities) * factor);
    });
  }

  static void scale(T* values, T factor, int64_t count) {
    for_each_place<V>(
        0, count, [&](At at) SHARDGRAD_SIMD_LAMBDA { at.store(values, at.load(values) * factor); });
  }

  static void normalize(T* out, NormRow<T>& row, const T* bias, double eps) {
    const T* x = row.x;
    const T* weight = row.weight;
    const int64_t width = row.width;
    const T mean =
        row.centered
            ? sum_over(width, [&](At at) SHARDGRAD_SIMD_LAMBDA { return at.load(x); }) / width
            : 0;
    const double squares = sum_over(width, [&](At at) SHARDGRAD_SIMD_LAMBDA {
      const V deviation = at.load(x, mean) - mean;
      return deviation * deviation;
    });
    const T rstd = 1 / std::sqrt(squares / width + eps);
    for_each_place<V>(0, width, [&](At at) SHARDGRAD_SIMD_LAMBDA {
      V y = (at.load(x) - mean) * rstd;
      if (weight != nullptr) y = y * at.load(weight);
      at.store(out, bias != nullptr ? y + at.load(bias) : y);
    });
    row.mean = mean;
    row.rstd = rstd;
  }

  static void normalize_backward(T* x_grad, T* weight_grad, T* bias_grad, const NormRow<T>& given,
                                 const T* out_grad) {
    const NormRow<T> row = given;  // A copy, which the stores below cannot alias.
    const auto normalized = [&](At at) SHARDGRAD_SIMD_LAMBDA {
      return (at.load(row.x, row.mean) - row.mean) * row.rstd;
    };
    const auto weighted = [&](At at) SHARDGRAD_SIMD_LAMBDA {
      return row.weight != nullptr ? at.load(out_grad) * at.load(row.weight) : at.load(out_grad);
    };
    const V shift = row.centered ? sum_over(row.width, weighted) / row.width : 0;
    const auto product = [&](At at) SHARDGRAD_SIMD_LAMBDA { return weighted(at) * normalized(at); };
    const V slope = sum_over(row.width, product) / row.width;
    for_each_place<V>(0, row.width, [&](At at) SHARDGRAD_SIMD_LAMBDA {
      const V grad = at.load(out_grad);
      const V unit = normalized(at);
      at.store(x_grad, (weighted(at) - shift - unit * slope) * row.rstd);
      at.store(weight_grad, at.load(weight_grad) + grad * unit);
      at.store(bias_grad, at.load(bias_grad) + grad);
    });
  }

  static void adam(T* parameter, T* mean, T* variance, const T* grad, const AdamFactors<T>& given,
                   int64_t count) {
    const AdamFactors<T> by = given;
    for_each_place<V>(0, count, [&](At at) SHARDGRAD_SIMD_LAMBDA {
      const V p = at.load(parameter) * by.shrink;
      const V g = by.l2 == 0 ? at.load(grad) : at.load(grad) + p * by.l2;
      const V old_mean = at.load(mean);
      const V m = old_mean + (g - old_mean) * by.mean_rate;
      const V v = at.load(variance) * by.beta2 + g * by.variance_rate * g;
      at.store(mean, m);
      at.store(variance, v);
      at.store(parameter, p - m * by.step_size / (v.sqrt() * by.root_correction + by.eps));
    });
  }

  static void add_products(Rows<T> to, Rows<const T> a, Rows<const T> b, int64_t rows,
                           int64_t width) {
    for (int64_t row = 0; row < rows; ++row) {
      for_each_place<V>(0, width, [&](At at) SHARDGRAD_SIMD_LAMBDA {
        at.store(to[row], at.load(to[row]) + at.load(a[row]) * at.load(b[row]));
      });
    }
  }

  // An index travels through `select` as the bits of a float, on which nothing is calculated.
  static void max_of_pixels(T* out, int32_t* index, const T* image, int64_t channels,
                            const int32_t* pixels, int64_t count) {
    using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
    for_each_place<V>(0, channels, [&](At at) SHARDGRAD_SIMD_LAMBDA {
      V best = at.load(image + pixels[0] * channels);
      V where = std::bit_cast<T>(Bits{pixels[0]});
      for (int64_t i = 1; i < count; ++i) {
        const V value = at.load(image + pixels[i] * channels);
        const auto is_nan = value.is_nan();
        const auto wins = (value > best) | is_nan;
        best = select(wins, value, best);
        where = select(wins, V(std::bit_cast<T>(Bits{pixels[i]})), where);
      }
      at.store(out, best);
      std::array<T, V::kCount> lanes;
      where.store(lanes.data());
      int32_t* const to = index + at.first;
#pragma GCC unroll 16
      for (int64_t i = 0; i < V::kCount; ++i) {
        if (i < at.count) to[i] = std::bit_cast<Bits>(lanes[i]);
      }
    });
  }

  static constexpr RowKernels<T> table() {
    return {softmax, softmax_backward, scale,        normalize, normalize_backward,
            adam,    add_products,     max_of_pixels};
  }
};

// `philox`, with a block in each 64-bit lane. A word is the low half of its lane; the rest is
// noise.
void fill_blocks(uint32_t* words, Draw draw, uint64_t first, int64_t count) {
  int64_t done = 0;
#if SHARDGRAD_HAS_VECTORS
  const hn::ScalableTag<uint64_t> wide;
  const hn::ScalableTag<uint32_t> narrow;
  constexpr int64_t kBlocks = Floats::kCount / 2;
  for (; done + kBlocks <= count; done += kBlocks) {
    auto x0 = hn::Add(hn::Iota(wide, 0), hn::Set(wide, first + done));
    auto x1 = hn::ShiftRight<32>(x0);
    auto x2 = hn::Set(wide, draw.number);
    auto x3 = hn::ShiftRight<32>(x2);
#pragma GCC unroll 10
    for (uint64_t round = 0; round < kPhiloxRounds; ++round) {
      const auto key0 = hn::Set(wide, draw.seed + round * kPhiloxKeyStep0);
      const auto key1 = hn::Set(wide, (draw.seed >> 32U) + round * kPhiloxKeyStep1);
      const auto product0 = hn::MulEven(hn::BitCast(narrow, x0), hn::Set(narrow, kPhiloxFactor0));
      const auto product1 = hn::MulEven(hn::BitCast(narrow, x2), hn::Set(narrow, kPhiloxFactor1));
      x0 = hn::Xor(hn::ShiftRight<32>(product1), hn::Xor(x1, key0));
      x1 = product1;
      x2 = hn::Xor(hn::ShiftRight<32>(product0), hn::Xor(x3, key1));
      x3 = product0;
    }
    const auto low_half = hn::Set(wide, UINT32_MAX);
    std::array<uint64_t, 2 * kBlocks> pairs;
    hn::StoreInterleaved2(hn::Or(hn::And(x0, low_half), hn::ShiftLeft<32>(x1)),
                          hn::Or(hn::And(x2, low_half), hn::ShiftLeft<32>(x3)), wide, pairs.data());
    std::memcpy(words + 4 * done, pairs.data(), sizeof(pairs));
  }
#endif
  for (; done < count; ++done) std::ranges::copy(philox(draw, first + done), words + 4 * done);
}

constexpr RowKernels<float> kTable = Loops<Floats>::table();

}  // namespace
}  // namespace shardgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardgrad::detail {

template <class T>
const RowKernels<T>& row_kernels() {
  if constexpr (std::is_same_v<T, float>) {
    static constexpr std::array<const RowKernels<T>*, 4> by_isa SHARDGRAD_FOR_EACH_ISA(kTable);
    return active_entry(by_isa);
  } else {
    static constexpr RowKernels<T> table = HWY_NAMESPACE::Loops<Lane<T>>::table();
    return table;
  }
}

template const RowKernels<float>& row_kernels();
template const RowKernels<double>& row_kernels();

void philox_blocks(uint32_t* words, Draw draw, uint64_t first, int64_t count) {
  using Kernel = decltype(philox_blocks);
  static constexpr std::array<Kernel*, 4> by_isa SHARDGRAD_FOR_EACH_ISA(fill_blocks);
  active_entry(by_isa)(words, draw, first, count);
}

}  // namespace shardgrad::detail
#endif
