// How work is dealt to threads: an element or a pack to each, or a row to each team of them.
#pragma once

#include <algorithm>
#include <bit>

#include "backends/api/lane.h"
#include "backends/api/loop.h"
#include "backends/cuda/context.h"
#include "backends/cuda/elements.h"

namespace shardgrad::detail::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kBlockThreads = 256;

/// Runs a kernel on the array's device with at least `threads` threads, in whole warps.
template <class... Params, class... Args>
void run_threads(const Strided& where, int64_t threads, void (*kernel)(Params...),
                 const Args&... args) {
  if (threads == 0) return;
  const int64_t block = std::min<int64_t>(round_up(threads, kWarp), kBlockThreads);
  const int64_t blocks = ceil_div(threads, block);
  if (blocks > INT32_MAX) check(cudaErrorInvalidConfiguration, "a launch of over 2^39 threads");
  const Stream stream = Context::of(where).stream();
  const OnDevice on(stream.device);
  launch(kernel, dim3(blocks), dim3(block), stream.handle, Params(args)...);
  check(cudaGetLastError(), "a kernel launch");
}

inline __device__ int64_t thread_number() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

/// Returns number % size, and leaves number / size. 64-bit division is several times slower.
inline __device__ int64_t take_digit(int64_t& number, int64_t size) {
  const int64_t whole = number;
  const bool narrow = (static_cast<uint64_t>(whole | size) >> 32U) == 0;
  number = narrow ? static_cast<uint32_t>(whole) / static_cast<uint32_t>(size) : whole / size;
  return whole - number * size;
}

/// A `Loop` that can be passed to a kernel. Its innermost dimension goes by packs of `width`.
class Walk {
 public:
  /// Where one pack lies in each of the arrays.
  struct Place {
    Loop::Offsets offsets;
    int count;
  };

  explicit Walk(const Loop& loop, int width = 1)
      : rank_(static_cast<int>(loop.dims().size())), width_(width), length_(loop.inner().size) {
    std::ranges::copy(loop.dims(), dims_.begin());
    dims_[0].size = ceil_div(length_, width);
    count_ = loop.count() == 0 ? 0 : loop.count() / length_ * dims_[0].size;
  }

  /// The number of packs.
  [[nodiscard]] __host__ __device__ int64_t count() const { return count_; }
  [[nodiscard]] __device__ int64_t step(size_t array) const { return dims_[0].strides[array]; }
  [[nodiscard]] __device__ Run run(const Place& place, size_t array) const {
    return {place.offsets[array], step(array), place.count};
  }

  [[nodiscard]] __device__ Place place(int64_t number) const {
    const int64_t first = (rank_ == 1 ? number : take_digit(number, dims_[0].size)) * width_;
    Place place{{}, static_cast<int>(length_ - first < width_ ? length_ - first : width_)};
    advance(place.offsets, 0, first);
    for (int dim = 1; dim < rank_; ++dim) {
      advance(place.offsets, dim, dim + 1 == rank_ ? number : take_digit(number, dims_[dim].size));
    }
    return place;
  }
  [[nodiscard]] __device__ Loop::Offsets offsets(int64_t number) const {
    return place(number).offsets;
  }

 private:
  __device__ void advance(Loop::Offsets& offsets, int dim, int64_t steps) const {
    for (size_t a = 0; a < Loop::kMaxArrays; ++a) offsets[a] += steps * dims_[dim].strides[a];
  }

  int rank_, width_;
  int64_t length_, count_;
  std::array<Loop::Dim, kMaxRank + 1> dims_{};
};

/// An array of no memory, whose offsets in a walk count along one dimension.
inline Strided counter(const Shape& shape, int64_t dim) {
  Strided numbering{.shape = shape, .strides = filled(rank(shape), 0)};
  numbering.strides[dim] = 1;
  return numbering;
}

inline DimSet last_dim(const Shape& shape) {
  DimSet dims;
  if (!shape.empty()) dims.add(rank(shape) - 1);
  return dims;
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
    const int64_t wanted = std::clamp<int64_t>(ceil_div(steps, 4), 1, kBlockThreads);
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(wanted)));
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

/// Leaves word of bad input for the host's next read, unless another thread was first.
inline __device__ void report(Fault* fault, Fault::Kind kind, int64_t index = 0, int64_t size = 0) {
  if (atomicCAS(&fault->kind, int{Fault::none}, int{kind}) != Fault::none) return;
  fault->index = index;
  fault->size = size;
}

}  // namespace shardgrad::detail::cuda
