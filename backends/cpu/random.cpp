#include "backends/cpu/random.h"

#include <numbers>

#include "backends/cpu/evaluator.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {
namespace {

// Up to kBlock elements first, first + step, ..., of which each is `value(word)` of its own word.
template <class T, class Value>
void draw_by_words(T* out, Draw draw, int64_t first, int64_t step, int64_t count, Value value) {
  if (step != 1) {
    for (int64_t i = 0; i < count; ++i, first += step)
      out[i] = value(philox(draw, first / 4)[first % 4]);
    return;
  }
  std::array<uint32_t, kBlock + 4> words;
  philox_blocks(words.data(), draw, first / 4, ceil_div(first % 4 + count, 4));
  std::transform(&words[first % 4], &words[first % 4 + count], out, value);
}

// Fills `out` by calls of `draw_row(values, first, step, count)`.
template <class T, class DrawRow>
void draw_array(const Strided& out, const GlobalIndex& index, const DrawRow& draw_row) {
  const Strided numbering{.shape = out.shape, .strides = index.strides};
  const Loop loop(out.shape, {&out, &numbering}, 1);
  const Loop::Offsets& steps = loop.inner().strides;
  parallel_ranges(loop.count(), kTaskElements / 4, [&](int64_t begin, int64_t end) {
    BlockView<T> result;
    loop.for_each_row(begin, end, kBlock, [&](const Loop::Offsets& offsets, int64_t count) {
      draw_row(result.place(out, offsets[0], steps[0]), index.first + offsets[1], steps[1], count);
      result.write(out, offsets[0], steps[0], count);
    });
  });
}

// `pair_of(words)` gives the two elements that share a block.
template <class T, class PairOf>
void draw_by_pairs(const Strided& out, Draw draw, const GlobalIndex& index, const PairOf& pair_of) {
  draw_array<T>(out, index, [&](T* values, int64_t first, int64_t step, int64_t count) {
    for (int64_t i = 0; i < count;) {
      const int64_t number = first + i * step;
      const std::array<T, 2> pair = pair_of(philox(draw, number / 2));
      values[i++] = pair[number % 2];
      if (step == 1 && number % 2 == 0 && i < count) values[i++] = pair[1];
    }
  });
}

void draw_uniform(const Strided& out, Draw draw, const GlobalIndex& index) {
  if (out.dtype == DType::float64) {
    return draw_by_pairs<double>(out, draw, index, [](const RandomWords& words) {
      return std::array{unit_interval(wide_word(words, 0)), unit_interval(wide_word(words, 1))};
    });
  }
  // No more bits than the dtype holds, so that nothing rounds up to 1.
  const int bits = out.dtype == DType::bfloat16 ? 8 : (out.dtype == DType::float16 ? 11 : 24);
  draw_array<float>(out, index, [&](float* values, int64_t first, int64_t step, int64_t count) {
    draw_by_words(values, draw, first, step, count,
                  [bits](uint32_t word) { return static_cast<float>(unit_interval(word, bits)); });
  });
}

// `standard_normals` for a row, a step of the transform at a time.
void draw_normals(double* out, Draw draw, int64_t first, int64_t count) {
  constexpr int64_t kBlocks = kBlock / 2 + 1;
  const int64_t blocks = ceil_div(first % 2 + count, 2);
  std::array<uint32_t, 4 * kBlocks> words;
  philox_blocks(words.data(), draw, first / 2, blocks);
  std::array<double, kBlocks> radii, cosines, sines;
  const auto apply = [&](Formula formula, double* to, const double* from) {
    formula_kernels<double>().map[static_cast<size_t>(formula)](to, &from, blocks);
  };
  for (int64_t i = 0; i < blocks; ++i) {
    const RandomWords block{words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    radii[i] = 1 - unit_interval(wide_word(block, 0));
    sines[i] = 2 * std::numbers::pi * unit_interval(wide_word(block, 1));
  }
  apply(Formula::log, radii.data(), radii.data());
  row_kernels<double>().scale(radii.data(), -2, blocks);
  apply(Formula::sqrt, radii.data(), radii.data());
  apply(Formula::cos, cosines.data(), sines.data());
  apply(Formula::sin, sines.data(), sines.data());
  std::array<double, 2 * kBlocks> pairs;
  for (int64_t i = 0; i < blocks; ++i) {
    pairs[2 * i] = radii[i] * cosines[i];
    pairs[2 * i + 1] = radii[i] * sines[i];
  }
  std::copy_n(&pairs[first % 2], count, out);
}

void draw_normal(const Strided& out, Draw draw, const GlobalIndex& index) {
  draw_array<double>(out, index, [&](double* values, int64_t first, int64_t step, int64_t count) {
    if (step == 1) return draw_normals(values, draw, first, count);
    for (int64_t i = 0; i < count; ++i) draw_normals(values + i, draw, first + i * step, 1);
  });
}

void draw_integers(const Strided& out, const Distribution& distribution, const GlobalIndex& index) {
  const auto low = static_cast<uint64_t>(distribution.low);
  const __uint128_t span = static_cast<uint64_t>(distribution.high) - low;
  const auto scaled = [&](uint64_t word) {
    return static_cast<int64_t>(low + (span * word >> 64U));
  };
  draw_by_pairs<int64_t>(out, distribution.draw, index, [&](const RandomWords& words) {
    return std::array{scaled(wide_word(words, 0)), scaled(wide_word(words, 1))};
  });
}

}  // namespace

void draw_bernoulli(uint8_t* out, const Distribution& distribution, int64_t first, int64_t step,
                    int64_t count) {
  // unit_interval(word, 32) < probability, in integers.
  const double limit = std::ceil(distribution.probability * 0x1p32);
  if (std::isnan(limit) || limit <= 0 || limit >= 0x1p32)
    return std::fill(out, out + count, limit > 0 ? 1 : 0);
  draw_by_words(out, distribution.draw, first, step, count,
                [below = static_cast<uint32_t>(limit)](uint32_t word) { return word < below; });
}

void CpuBackend::random(const Strided& out, const Distribution& distribution,
                        const GlobalIndex& index) {
  switch (distribution.kind) {
    case Distribution::Kind::uniform: return draw_uniform(out, distribution.draw, index);
    case Distribution::Kind::integer: return draw_integers(out, distribution, index);
    case Distribution::Kind::normal: return draw_normal(out, distribution.draw, index);
    case Distribution::Kind::bernoulli:
      return draw_array<uint8_t>(out, index,
                                 [&](uint8_t* values, int64_t first, int64_t step, int64_t count) {
                                   draw_bernoulli(values, distribution, first, step, count);
                                 });
  }
}

}  // namespace shardgrad::detail
