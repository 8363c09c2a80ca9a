#include "backends/cpu/random.h"

#include "backends/cpu/evaluator.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {
namespace {

// out[i] = value(block, part), for the part of its block that element first + i * step takes.
template <unsigned kPerBlock, class T, class Value>
void draw_each(T* out, Draw draw, int64_t first, int64_t step, int64_t count, const Value& value) {
  for (int64_t i = 0; i < count;) {
    const auto index = static_cast<uint64_t>(first + i * step);
    const RandomWords words = philox(draw, index / kPerBlock);
    unsigned part = index % kPerBlock;
    do {
      out[i++] = value(words, part++);
    } while (step == 1 && part < kPerBlock && i < count);
  }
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

template <unsigned kPerBlock, class Value>
void draw_values(const Strided& out, Draw draw, const GlobalIndex& index, const Value& value) {
  using T = decltype(value(RandomWords(), 0));
  draw_array<T>(out, index, [&](T* values, int64_t first, int64_t step, int64_t count) {
    draw_each<kPerBlock>(values, draw, first, step, count, value);
  });
}

void draw_uniform(const Strided& out, Draw draw, const GlobalIndex& index) {
  if (out.dtype == DType::float64) {
    return draw_values<2>(out, draw, index, [](const RandomWords& words, unsigned half) {
      return unit_interval(wide_word(words, half));
    });
  }
  // No more bits than the dtype holds, so that nothing rounds up to 1.
  const int bits = out.dtype == DType::bfloat16 ? 8 : (out.dtype == DType::float16 ? 11 : 24);
  draw_values<4>(out, draw, index, [bits](const RandomWords& words, unsigned part) {
    return static_cast<float>(unit_interval(words[part], bits));
  });
}

void draw_integers(const Strided& out, const Distribution& distribution, const GlobalIndex& index) {
  const auto low = static_cast<uint64_t>(distribution.low);
  const __uint128_t span = static_cast<uint64_t>(distribution.high) - low;
  draw_values<2>(out, distribution.draw, index, [&](const RandomWords& words, unsigned half) {
    return static_cast<int64_t>(low + static_cast<uint64_t>(span * wide_word(words, half) >> 64U));
  });
}

}  // namespace

void draw_bernoulli(uint8_t* out, const Distribution& distribution, int64_t first, int64_t step,
                    int64_t count) {
  draw_each<4>(out, distribution.draw, first, step, count,
               [probability = distribution.probability](const RandomWords& words, unsigned part) {
                 return unit_interval(words[part], 32) < probability;
               });
}

void CpuBackend::random(const Strided& out, const Distribution& distribution,
                        const GlobalIndex& index) {
  switch (distribution.kind) {
    case Distribution::Kind::uniform: return draw_uniform(out, distribution.draw, index);
    case Distribution::Kind::integer: return draw_integers(out, distribution, index);
    case Distribution::Kind::normal:
      return draw_values<2>(out, distribution.draw, index, standard_normal);
    case Distribution::Kind::bernoulli:
      return draw_array<uint8_t>(out, index,
                                 [&](uint8_t* values, int64_t first, int64_t step, int64_t count) {
                                   draw_bernoulli(values, distribution, first, step, count);
                                 });
  }
}

}  // namespace shardgrad::detail
