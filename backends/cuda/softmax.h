#pragma once

#include "backends/cuda/threads.h"

namespace shardgrad::detail::cuda {

/// What a team must know of a whole row before it can give any element's softmax.
template <class T>
struct SoftmaxRow {
  template <class PackAt>
  __device__ SoftmaxRow(const Team& team, int64_t length, const PackAt& pack_at)
      : largest(team.fold<T>(Combine::max, length, pack_at)) {
    sum = team.fold<T>(Combine::sum, length, [&](int64_t first, int count) {
      Pack<T> pack = pack_at(first, count);
      for_each_lane<T>([&](int i) { pack[i] = std::exp(pack[i] - largest); });
      return pack;
    });
  }

  [[nodiscard]] __device__ T probability(T value) const {
    return std::exp(value - largest) * (1 / sum);
  }

  T largest, sum;
};

}  // namespace shardgrad::detail::cuda
