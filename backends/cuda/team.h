// Threads that work on one row together. NVRTC compiles this too.
#pragma once

#include "backends/api/formula.h"
#include "backends/api/lane.h"
#include "backends/cuda/packs.h"

namespace shardgrad::detail::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kBlockThreads = 256;

inline __device__ int64_t thread_number() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

/// Returns number % size, and leaves number / size. 64-bit division is several times slower.
inline __device__ int64_t take_digit(int64_t& number, int64_t size) {
  const int64_t whole = number;
  const bool narrow = (static_cast<uint64_t>(whole | size) >> 32U) == 0;
  number = narrow ? static_cast<uint32_t>(whole) / static_cast<uint32_t>(size) : whole / size;
  return whole - number * size;
}

template <class T>
__device__ T combined(Combine combine, T a, T b) {
  switch (combine) {
    case Combine::sum: return (Lane<T>(a) + b).value;
    case Combine::prod: return (Lane<T>(a) * b).value;
    case Combine::max: return a > b || Lane<T>(a).is_nan() ? a : b;
    default: return a < b || Lane<T>(a).is_nan() ? a : b;
  }
}

/// The threads that share one task: a power of two of them, up to a block. Teams past the last task
/// must stay for `combine`, so they take part with nothing to do.
class Team {
 public:
  /// For a task of so many steps. A member takes a few, which outweighs the cost of combining.
  static int size_for(int64_t steps) {
    int members = 1;
    while (members < kBlockThreads && int64_t{4} * members < steps) members *= 2;
    return members;
  }

  __device__ Team(int team_size, int64_t tasks) : size(team_size), task(thread_number()) {
    member = static_cast<int>(take_digit(task, size));
    active = task < tasks;
    if (!active) task = 0;
  }

  /// Every member gets the result, by shuffles within a warp and shared memory between warps.
  template <class T>
  [[nodiscard]] __device__ T combine(Combine how, T value) const {
    for (int distance = 1; distance < size && distance < kWarp; distance *= 2) {
      value = combined(how, value, __shfl_xor_sync(0xFFFFFFFFU, value, distance));
    }
    if (size <= kWarp) return value;
    __shared__ T of_warps[kBlockThreads / kWarp];
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    const T* ours = of_warps + (threadIdx.x - member) / kWarp;
    value = ours[0];
    for (int warp = 1; warp < size / kWarp; ++warp) value = combined(how, value, ours[warp]);
    __syncthreads();  // Before the next call overwrites them.
    return value;
  }

  /// Calls `use(first, count)` for this member's packs of a row.
  template <class T, class Use>
  __device__ void for_each_pack(int64_t length, const Use& use) const {
    constexpr int64_t kSize = kPackSize<T>;
    for (int64_t first = member * kSize; active && first < length; first += size * kSize) {
      use(first, static_cast<int>(length - first < kSize ? length - first : kSize));
    }
  }

  /// Combines a row whose packs are `pack_at(first, count)`.
  template <class T, class PackAt>
  [[nodiscard]] __device__ T fold(Combine how, int64_t length, const PackAt& pack_at) const {
    T total = identity_of<T>(how);
    for_each_pack<T>(length, [&](int64_t first, int count) {
      const Pack<T> pack = pack_at(first, count);
      T part = pack[0];
      for_each_lane<T, 1>([&](int i) {
        if (i < count) part = combined(how, part, pack[i]);
      });
      total = combined(how, total, part);
    });
    return combine(how, total);
  }

  int size, member;
  int64_t task;
  bool active;
};

}  // namespace shardgrad::detail::cuda
