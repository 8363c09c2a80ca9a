// What nvcc gives to a kernel, for an ordinary C++ compiler.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>

// The toolkit's headers have defined __global__, __device__ and __host__ as nothing. Blocks run one
// after another, so they can all use the same static memory.
#undef __shared__
#define __shared__ static
#define __launch_bounds__(...)

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace stand_in {

inline constexpr int kWarp = 32;

/// `thread` is called once for each thread, when the stream gets that far.
void launch(const char* name, dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
            std::function<void()> thread);
void require_reachable(const volatile void* pointer);
void* dynamic_shared();

int lane();
void meet_block();
/// Waits for the lanes in `mask`, and returns the bits that lane `source` brought.
uint64_t meet_warp(unsigned mask, uint64_t bits, int source);

/// `source` counts from the start of this lane's group of `width`. Beyond it a lane gets its own.
template <class T>
T shuffle(unsigned mask, T value, int source, int width) {
  static_assert(std::is_arithmetic_v<T>);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = meet_warp(mask, bits, source < width ? (lane() & -width) + source : lane());
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T, class... Types>
concept OneOf = (std::is_same_v<T, Types> || ...);

}  // namespace stand_in

inline void __syncthreads() { stand_in::meet_block(); }
inline void __syncwarp(unsigned mask = ~0U) { stand_in::meet_warp(mask, 0, 0); }

template <class T>
auto __shfl_sync(unsigned mask, T value, int source, int width = stand_in::kWarp) {
  return stand_in::shuffle(mask, +value, source & (width - 1), width);
}
template <class T>
auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = stand_in::kWarp) {
  const int source = (stand_in::lane() & (width - 1)) + static_cast<int>(delta);
  return stand_in::shuffle(mask, +value, source, width);
}
template <class T>
auto __shfl_xor_sync(unsigned mask, T value, int flip, int width = stand_in::kWarp) {
  return stand_in::shuffle(mask, +value, (stand_in::lane() ^ flip) - (stand_in::lane() & -width),
                           width);
}

// Only one thread runs at a time. There are none for floats, whose sums would depend on the order.
template <stand_in::OneOf<int, unsigned, unsigned long long> T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, static_cast<T>(static_cast<uint64_t>(*address) + value));
}
template <stand_in::OneOf<int, unsigned, long long, unsigned long long> T>
T atomicMin(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, T{std::min(*address, value)});
}
template <stand_in::OneOf<int, unsigned, long long, unsigned long long> T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, T{std::max(*address, value)});
}
template <stand_in::OneOf<int, unsigned, unsigned long long> T>
T atomicOr(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, *address | value);
}
template <stand_in::OneOf<int, unsigned, unsigned long long> T>
T atomicExch(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, value);
}
template <stand_in::OneOf<int, unsigned, unsigned long long> T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return *address == expected ? std::exchange(*address, value) : *address;
}

namespace shardgrad::detail::cuda {

/// As with <<<>>>, a failure is left for cudaGetLastError.
template <class... Parameters, class... Args>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
            cudaStream_t stream, Args&&... args) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "arguments are copied as bytes");
  static_assert((sizeof(Parameters) + ... + 0) <= 32764, "the arguments are too large");
  [&, name = __PRETTY_FUNCTION__](Parameters... values) {
    [[maybe_unused]] const auto check = []<class T>(const T& value) {
      if constexpr (std::is_pointer_v<T>) stand_in::require_reachable(value);
    };
    (check(values), ...);
    stand_in::launch(name, grid, block, shared_bytes, stream, [=] { kernel(values...); });
  }(std::forward<Args>(args)...);
}

template <class T>
T* dynamic_shared() {
  return static_cast<T*>(stand_in::dynamic_shared());
}

}  // namespace shardgrad::detail::cuda
