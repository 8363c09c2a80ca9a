// The fused loops of softmax, the norms, Adam, resizing, pooling and random numbers.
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

  static void softmax_columns(Rows<T> values, int64_t rows, int64_t width, bool logarithm) {
    constexpr int64_t kRun = 64;
    for (int64_t column = 0; column < width; column += V::kCount) {
      const Rows<T> at{values.data + column, values.stride};
      V largest = -kInfinity;
      for (int64_t i = 0; i < rows; ++i) {
        const V value = V::load(at[i]);
        largest = select(value > largest, value, largest);
      }
      V sum = 0;
      for (int64_t begin = 0; begin < rows; begin += kRun) {
        V part = 0;
        for (int64_t i = begin; i < std::min(rows, begin + kRun); ++i) {
          const V shifted = V::load(at[i]) - largest;
          const V weight = shifted.exp();
          (logarithm ? shifted : weight).store(at[i]);
          part = part + weight;
        }
        sum = sum + part;
      }
      const V factor = logarithm ? V(1) : 1 / sum;
      const V shift = logarithm ? -sum.log() : V(0);
      for (int64_t i = 0; i < rows; ++i) mul_add(V::load(at[i]), factor, shift).store(at[i]);
    }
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

  // Each pass goes over all the rows, so that one row's sum need not wait for its last.
  static void normalize(Rows<T> out, std::span<NormRow<T>> rows, const T* bias, double eps) {
    const int64_t width = rows[0].width;
    for (NormRow<T>& row : rows) {
      const auto value = [x = row.x](At at) SHARDGRAD_SIMD_LAMBDA { return at.load(x); };
      row.mean = row.centered ? sum_over(width, value) / width : 0;
    }
    for (NormRow<T>& row : rows) {
      const double squares =
          sum_over(width, [x = row.x, mean = row.mean](At at) SHARDGRAD_SIMD_LAMBDA {
            const V deviation = at.load(x, mean) - mean;
            return deviation * deviation;
          });
      row.rstd = 1 / std::sqrt(squares / width + eps);
    }
    for (size_t i = 0; i < rows.size(); ++i) {
      for_each_place<V>(0, width, [row = rows[i], to = out[i], bias](At at) SHARDGRAD_SIMD_LAMBDA {
        V y = (at.load(row.x) - row.mean) * row.rstd;
        if (row.weight != nullptr) y = y * at.load(row.weight);
        at.store(to, bias != nullptr ? y + at.load(bias) : y);
      });
    }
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

  template <int64_t kVectors, class W>
  static HWY_INLINE void blend_vectors(T* out, Rows<const T> in, const int64_t* index,
                                       const T* weights, int64_t taps) {
    std::array<W, kVectors> sums;
#pragma GCC unroll 4
    for (W& sum : sums) sum = 0;
    for (int64_t tap = 0; tap < taps && index[tap] >= 0; ++tap) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v)
        sums[v] = sums[v] + W::load(in[index[tap]] + v * W::kCount) * weights[tap];
    }
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) sums[v].store(out + v * W::kCount);
  }

  static void blend_rows(Rows<T> out, Rows<const T> in, const Blend<T>& given, int64_t width) {
    const Blend<T> blend = given;
    for (int64_t row = 0; row < blend.rows; ++row) {
      int64_t done = 0;
      const auto go_on_by = [&]<int64_t kVectors, class W>() SHARDGRAD_SIMD_LAMBDA {
        for (; done + kVectors * W::kCount <= width; done += kVectors * W::kCount) {
          blend_vectors<kVectors, W>(out[row] + done, {in.data + done, in.stride},
                                     blend.index + row * blend.taps,
                                     blend.weights + row * blend.taps, blend.taps);
        }
      };
      go_on_by.template operator()<4, V>();
      go_on_by.template operator()<2, V>();
      go_on_by.template operator()<1, V>();
      go_on_by.template operator()<3, Lane<T>>();
      go_on_by.template operator()<1, Lane<T>>();
    }
  }

  static void channel_sums(T* first, T* second, const ChannelBlock<T>& given) {
    const ChannelBlock<T> block = given;
    struct Sums {
      V first, second;
    };
    const auto add = [&](Sums& sums, int64_t row, At at, V deviation) SHARDGRAD_SIMD_LAMBDA {
      const V u = block.grad.data != nullptr ? at.load(block.grad[row]) : deviation;
      sums = {sums.first + u, mul_add(u, deviation, sums.second)};
    };
    for (int64_t row = 0; !block.by_columns && row < block.rows; ++row) {
      const T center = block.center[row];
      Sums sums{0, 0}, others = sums;  // Two chains hide the latency of one.
      for_each_place<V>(0, block.width, [&](At at) SHARDGRAD_SIMD_LAMBDA {
        add(sums, row, at, at.load(block.x[row], center) - center);
        std::swap(sums, others);
      });
      first[row] = (sums.first + others.first).sum();
      second[row] = (sums.second + others.second).sum();
    }
    for_each_place<V>(0, block.by_columns ? block.width : 0, [&](At at) SHARDGRAD_SIMD_LAMBDA {
      const V center = at.load(block.center);
      Sums sums{0, 0}, others = sums;
      for (int64_t row = 0; row < block.rows; ++row) {
        add(sums, row, at, at.load(block.x[row]) - center);
        std::swap(sums, others);
      }
      at.store(first, sums.first + others.first);
      at.store(second, sums.second + others.second);
    });
  }

  template <bool kByColumns, bool kHasGrad>
  static void apply_affine(Rows<T> out, const ChannelBlock<T> block, const T* slope, const T* shift,
                           const T* gain) {
    for (int64_t row = 0; row < block.rows; ++row) {
      std::array<T, 4> of_row{};
      if (!kByColumns)
        of_row = {block.center[row], slope[row], shift[row], kHasGrad ? gain[row] : 0};
      for_each_place<V>(0, block.width, [&](At at) SHARDGRAD_SIMD_LAMBDA {
        const auto factor = [&](size_t i, const T* of_columns) SHARDGRAD_SIMD_LAMBDA {
          return kByColumns ? at.load(of_columns) : V(of_row[i]);
        };
        const V y = mul_add(at.load(block.x[row], of_row[0]) - factor(0, block.center),
                            factor(1, slope), factor(2, shift));
        at.store(out[row], kHasGrad ? mul_add(at.load(block.grad[row]), factor(3, gain), y) : y);
      });
    }
  }

  static void channel_affine(Rows<T> out, const ChannelBlock<T>& block, const T* slope,
                             const T* shift, const T* gain) {
    constexpr std::array kForms{apply_affine<false, false>, apply_affine<false, true>,
                                apply_affine<true, false>, apply_affine<true, true>};
    kForms[(block.by_columns ? 2 : 0) + (block.grad.data != nullptr ? 1 : 0)](out, block, slope,
                                                                              shift, gain);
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
      if (index == nullptr) return;
      std::array<T, V::kCount> lanes;
      where.store(lanes.data());
      int32_t* const to = index + at.first;
#pragma GCC unroll 16
      for (int64_t i = 0; i < V::kCount; ++i) {
        if (i < at.count) to[i] = std::bit_cast<Bits>(lanes[i]);
      }
    });
  }

  static void max_of_rows(T* out, Rows<const T> in, int64_t rows, int64_t width) {
    for_each_place<V>(0, width, [&](At at) SHARDGRAD_SIMD_LAMBDA {
      V best = at.load(in[0]);
      for (int64_t row = 1; row < rows; ++row) {
        const V value = at.load(in[row]);
        const auto is_nan = value.is_nan();
        best = select((value > best) | is_nan, value, best);
      }
      at.store(out, best);
    });
  }

  static constexpr RowKernels<T> table() {
    return {softmax,        softmax_columns, softmax_backward,
            scale,          normalize,       normalize_backward,
            adam,           blend_rows,      channel_sums,
            channel_affine, max_of_pixels,   max_of_rows};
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

template <class T>
constexpr RowKernels<T> kTable = Loops<Vector<T>>::table();

}  // namespace
}  // namespace shardgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardgrad::detail {

template <class T>
const RowKernels<T>& row_kernels() {
  static constexpr std::array<const RowKernels<T>*, 4> by_isa SHARDGRAD_FOR_EACH_ISA(kTable<T>);
  return active_entry(by_isa);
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
