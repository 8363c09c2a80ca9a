// What nvcc gives to a kernel, for an ordinary C++ compiler.
#pragma once

#include <cuda_runtime.h>

#include <array>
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

/// `thread` is called once for each thread, when the stream gets that far. A fused kernel has
/// only a name.
void launch(const char* name, const void* kernel, dim3 grid, dim3 block, cudaStream_t stream,
            std::function<void()> thread);
/// The bytes of the operands that this thread has made for its next launch.
inline thread_local int64_t operand_bytes = 0;
void require_reachable(const volatile void* pointer);

/// g++ 12 may clear the wrong bytes, but only in a type that has padding.
template <class T>
bool has_padding() {
  alignas(T) std::array<unsigned char, sizeof(T)> bytes;
  bytes.fill(1);
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(reinterpret_cast<T*>(bytes.data()));
#endif
  return !std::is_empty_v<T> && std::memchr(bytes.data(), 0, bytes.size()) != nullptr;
}
[[noreturn]] void refuse_padding(const char* name);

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
inline int64_t take_noted_bytes() { return std::exchange(stand_in::operand_bytes, 0); }

/// As with <<<>>>, a failure is left for cudaGetLastError.
template <class... Parameters, class... Args>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, cudaStream_t stream,
            Args&&... args) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "arguments are copied as bytes");
  static_assert((sizeof(Parameters) + ... + 0) <= 32764, "the arguments are too large");
  if ((stand_in::has_padding<Parameters>() || ...)) stand_in::refuse_padding(__PRETTY_FUNCTION__);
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
