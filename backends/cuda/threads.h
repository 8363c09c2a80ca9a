// How work is dealt to threads: an element or a pack to each, or a row to each team of them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/api/loop.h"
#include "backends/cuda/context.h"
#include "backends/cuda/elements.h"
#include "backends/cuda/numbers.h"
#include "backends/cuda/team.h"

namespace shardgrad::detail::cuda {

/// Calls `use(numbers)` if the kernel's argument is a `Numbers`, or has one as its `numbers`.
template <class Param, class Use>
void with_numbers(Param& param, const Use& use) {
  if constexpr (requires { param.in_memory; }) {
    use(param);
  } else if constexpr (requires { param.numbers.in_memory; }) {
    use(param.numbers);
  }
}

/// A launch as a value. At most one of the arguments has `Numbers`.
template <class... Params>
Launch launch_of(void (*kernel)(Params...), dim3 grid, dim3 block,
                 std::type_identity_t<Params>... params) {
  Launch made{.key = key_of(kernel, grid, block)};
  const auto describe = [&](auto param) {
    with_numbers(param, [&](auto& numbers) {
      made.numbers = key_of(numbers.values);
      std::memset(static_cast<void*>(&numbers), 0, sizeof numbers);
    });
    made.key += key_of(param);
  };
  (describe(params), ...);
  made.run = [=, bytes = take_noted_bytes()](Target target) mutable {
    const auto point = [&]<class T>(Numbers<T>& numbers) {
      numbers.in_memory = static_cast<const T*>(target.numbers);
    };
    (with_numbers(params, point), ...);
    note_operand(bytes);
    launch(kernel, grid, block, target.stream, params...);
    check(cudaGetLastError(), "a kernel launch");
  };
  return made;
}

/// Runs a kernel on the array's device with at least `threads` threads, in whole warps.
template <class... Params, class... Args>
void run_threads(const Strided& where, int64_t threads, void (*kernel)(Params...),
                 const Args&... args) {
  if (threads == 0) return;
  const int64_t block = std::min<int64_t>(round_up(threads, kWarp), kBlockThreads);
  const int64_t blocks = ceil_div(threads, block);
  if (blocks > INT32_MAX) check(cudaErrorInvalidConfiguration, "a launch of over 2^39 threads");
  if (is_recording()) {
    return Context::of(where).submit(launch_of(kernel, dim3(blocks), dim3(block), Params(args)...));
  }
  const Stream stream = Context::of(where).stream();
  const OnDevice on(stream.device);
  launch(kernel, dim3(blocks), dim3(block), stream.handle, Params(args)...);
  check(cudaGetLastError(), "a kernel launch");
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

/// Leaves word of bad input for the host's next read, unless another thread was first.
inline __device__ void report(Fault* fault, Fault::Kind kind, int64_t index = 0, int64_t size = 0) {
  if (atomicCAS(&fault->kind, int{Fault::none}, int{kind}) != Fault::none) return;
  fault->index = index;
  fault->size = size;
}

}  // namespace shardgrad::detail::cuda
