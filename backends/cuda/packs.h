// Conversions, and the few neighbours that a thread holds. NVRTC compiles this too.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <type_traits>

namespace shardgrad::detail::cuda {

/// Any byte may stand in a boolean tensor, which a C++ bool must not hold.
enum class Boolean : uint8_t {};

/// Converts as the CPU's `converter` does.
template <class To, class From>
__device__ To cast(From value) {
  if constexpr (std::is_same_v<From, Boolean>) {
    return static_cast<To>(value != Boolean{});
  } else if constexpr (std::is_same_v<From, __half>) {
    return cast<To>(__half2float(value));
  } else if constexpr (std::is_same_v<From, __nv_bfloat16>) {
    return cast<To>(__bfloat162float(value));
  } else if constexpr (std::is_same_v<To, Boolean>) {
    return static_cast<Boolean>(value != 0);
  } else if constexpr (std::is_same_v<To, __half>) {
    return __float2half_rn(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, __nv_bfloat16>) {
    return __float2bfloat16_rn(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    if (std::abs(value) < From{0x1p63}) return static_cast<To>(static_cast<int64_t>(value));
    return static_cast<To>(value > 0 ? INT64_MAX : (value < 0 ? INT64_MIN : 0));
  } else {
    return static_cast<To>(value);
  }
}

/// The neighbours that one thread works on: enough to fill a 16-byte access of a 16-bit dtype
/// (computed in float), or of a 64-bit one.
template <class T>
inline constexpr int kPackSize = sizeof(T) == 4 ? 8 : 2;

template <class T>
using Pack = std::array<T, kPackSize<T>>;

/// Calls `function(i)` for each place in a pack, unrolled, so that packs stay in registers.
template <class T, int I = 0, class Function>
__device__ void for_each_lane(const Function& function) {
  if constexpr (I < kPackSize<T>) {
    function(I);
    for_each_lane<T, I + 1>(function);
  }
}

template <class T>
__device__ Pack<T> pack_of(T value) {
  Pack<T> pack;
  for_each_lane<T>([&](int i) { pack[i] = value; });
  return pack;
}

/// A pack as it is stored. The alignment is what lets the compiler move it 16 bytes at a time.
template <class Stored, int N>
struct alignas(sizeof(Stored) * N < 16 ? sizeof(Stored) * N : 16) Vector {
  std::array<Stored, N> values;
};

inline constexpr int kPack = kPackSize<float>;

}  // namespace shardgrad::detail::cuda
