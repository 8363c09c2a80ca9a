// What nvcc gives to a kernel, for an ordinary C++ compiler.
#pragma once

#include <cuda_runtime.h>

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
void launch(const char* name, const void* kernel, dim3 grid, dim3 block, cudaStream_t stream,
            std::function<void()> thread);
/// The bytes of the operands that this thread has made for its next launch.
inline thread_local int64_t operand_bytes = 0;
void require_reachable(const volatile void* pointer);

int lane();
void meet_block();
/// Waits for the lanes in `mask`, and returns the bits that lane `source` brought.
uint64_t meet_warp(unsigned mask, uint64_t bits, int source);

}  // namespace stand_in

inline void __syncthreads() { stand_in::meet_block(); }

template <class T>
auto __shfl_xor_sync(unsigned mask, T value, int flip) {
  static_assert(std::is_arithmetic_v<T>);
  auto promoted = +value;  // As among CUDA's overloads.
  uint64_t bits = 0;
  std::memcpy(&bits, &promoted, sizeof promoted);
  bits = stand_in::meet_warp(mask, bits, stand_in::lane() ^ flip);
  std::memcpy(&promoted, &bits, sizeof promoted);
  return promoted;
}

// Only one thread runs at a time.
inline int atomicCAS(int* address, int expected, int value) {
  return *address == expected ? std::exchange(*address, value) : *address;
}

namespace shardgrad::detail::cuda {

inline void note_operand(int64_t bytes) { stand_in::operand_bytes += bytes; }

/// As with <<<>>>, a failure is left for cudaGetLastError.
template <class... Parameters, class... Args>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, cudaStream_t stream,
            Args&&... args) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "arguments are copied as bytes");
  static_assert((sizeof(Parameters) + ... + 0) <= 32764, "the arguments are too large");
  [&, name = __PRETTY_FUNCTION__](Parameters... values) {
    [[maybe_unused]] const auto check = []<class T>(const T& value) {
      if constexpr (std::is_pointer_v<T>) stand_in::require_reachable(value);
    };
    (check(values), ...);
    stand_in::launch(name, reinterpret_cast<const void*>(kernel), grid, block, stream,
                     [=] { kernel(values...); });
  }(std::forward<Args>(args)...);
}

}  // namespace shardgrad::detail::cuda
