#pragma once

#include "backends/api/kernel_args.h"
#include "backends/cuda/elements.h"

namespace shardgrad::detail::cuda {

/// The Philox blocks of one draw, of which the last is kept, since neighbours share it.
class RandomBlocks {
 public:
  explicit __device__ RandomBlocks(Draw draw) : draw_(draw) {}

  __device__ const RandomWords& block(int64_t number) {
    if (number != held_) words_ = philox(draw_, number);
    held_ = number;
    return words_;
  }

  /// The 32 bits of an element. Choosing, unlike indexing, leaves the words in registers.
  __device__ uint32_t word(int64_t element) {
    const RandomWords& words = block(element / 4);
    const int64_t i = element % 4;
    return i < 2 ? (i == 0 ? words[0] : words[1]) : (i == 2 ? words[2] : words[3]);
  }

  /// The 64 bits of an element.
  __device__ uint64_t wide(int64_t element) {
    const RandomWords& words = block(element / 2);
    return element % 2 == 0 ? wide_word(words, 0) : wide_word(words, 1);
  }

 private:
  Draw draw_;
  int64_t held_ = -1;
  RandomWords words_{};
};

/// A Bernoulli draw is 1 where its word is below this.
inline uint64_t bernoulli_limit(double probability) {
  return probability > 0 ? static_cast<uint64_t>(std::ceil(std::fmin(probability, 1) * 0x1p32)) : 0;
}

}  // namespace shardgrad::detail::cuda
