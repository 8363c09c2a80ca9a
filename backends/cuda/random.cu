// Random numbers, from the same Philox words as on the CPU.
#include "backends/cuda/random.h"

#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/threads.h"

namespace shardgrad::detail::cuda {
namespace {

struct Uniform {
  int bits;  // No more than the dtype holds, so that nothing rounds up to 1.
  __device__ float operator()(RandomBlocks& random, int64_t element) const {
    return static_cast<float>(random.word(element) >> (32 - bits)) / static_cast<float>(1 << bits);
  }
};

struct WideUniform {
  __device__ double operator()(RandomBlocks& random, int64_t element) const {
    return unit_interval(random.wide(element));
  }
};

// The element's half of `standard_normals`.
struct Normal {
  __device__ double operator()(RandomBlocks& random, int64_t element) const {
    const RandomWords& words = random.block(element / 2);
    const double radius = std::sqrt(-2 * std::log(1 - unit_interval(wide_word(words, 0))));
    const double angle = 6.283185307179586477 * unit_interval(wide_word(words, 1));
    return radius * (element % 2 == 0 ? std::cos(angle) : std::sin(angle));
  }
};

struct Integer {
  uint64_t low, span;
  __device__ int64_t operator()(RandomBlocks& random, int64_t element) const {
    return static_cast<int64_t>(low + (__uint128_t{span} * random.wide(element) >> 64U));
  }
};

struct Bernoulli {
  uint64_t limit;
  __device__ float operator()(RandomBlocks& random, int64_t element) const {
    return random.word(element) < limit ? 1 : 0;
  }
};

template <class T, class Sampler>
__global__ void __launch_bounds__(kBlockThreads)
    draw_packs(Array out, Sampler sample, Numbers<Draw> draw, int64_t first, Walk walk) {
  if (thread_number() >= walk.count()) return;
  const Walk::Place place = walk.place(thread_number());
  RandomBlocks random(draw.get());
  Pack<T> values{};
  for_each_lane<T>([&](int i) {
    if (i < place.count) values[i] = sample(random, first + place.offsets[1] + i * walk.step(1));
  });
  out.store<T>(walk.run(place, 0), values);
}

}  // namespace

void CudaBackend::random(const Strided& out, const Distribution& distribution,
                         const GlobalIndex& index) {
  const Strided numbering{.shape = out.shape, .strides = index.strides};
  const auto draw = [&]<class T, class Sampler>(T, Sampler sampler) {
    const Walk walk(Loop(out.shape, {&out, &numbering}, 1), kPackSize<T>);
    run_threads(out, walk.count(), draw_packs<T, Sampler>, out, sampler,
                Numbers<Draw>{distribution.draw}, index.first, walk);
  };
  const auto low = static_cast<uint64_t>(distribution.low);
  const int bits = out.dtype == DType::bfloat16 ? 8 : (out.dtype == DType::float16 ? 11 : 24);
  switch (distribution.kind) {
    case Distribution::Kind::uniform:
      return out.dtype == DType::float64 ? draw(double{}, WideUniform{})
                                         : draw(float{}, Uniform{bits});
    case Distribution::Kind::normal: return draw(double{}, Normal{});
    case Distribution::Kind::integer:
      return draw(int64_t{}, Integer{low, static_cast<uint64_t>(distribution.high) - low});
    case Distribution::Kind::bernoulli:
      return draw(float{}, Bernoulli{bernoulli_limit(distribution.probability)});
  }
}

}  // namespace shardgrad::detail::cuda
