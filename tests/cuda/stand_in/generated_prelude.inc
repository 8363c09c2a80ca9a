// What NVRTC gives to a kernel, for the host's compiler.
#include "generated_code.h"

#define __CUDACC__
#define __global__
#define __device__
#define __host__
#define __shared__ static
#define __launch_bounds__(...)
#define threadIdx (*services->thread)
#define blockIdx (*services->block)
#define blockDim (*services->block_size)

static const stand_in::Services* services;

#define UNARY(name)     \
  extern "C" {          \
  float name##f(float); \
  double name(double);  \
  }
#define BINARY(name)           \
  extern "C" {                 \
  float name##f(float, float); \
  double name(double, double); \
  }
// clang-format off
UNARY(fabs) UNARY(floor) UNARY(nearbyint) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p)
UNARY(log2) UNARY(log10) UNARY(sin) UNARY(cos) UNARY(tanh) UNARY(erf)
BINARY(atan2) BINARY(fmax) BINARY(fmod) BINARY(pow);
// clang-format on
#undef UNARY
#undef BINARY

inline float __fadd_rn(float a, float b) { return a + b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline void __syncthreads() { services->meet_block(); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
  unsigned long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = services->meet_warp(mask, bits, services->lane() ^ flip);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// In place of nvrtc_halves.inc, which is PTX.
#define SHARDGRAD_NVRTC_HALVES
struct __half {
  unsigned short bits;
};
struct __nv_bfloat16 {
  unsigned short bits;
};
inline float __half2float(__half x) { return services->widen(x.bits); }
inline __half __float2half_rn(float x) { return {services->to_half(x)}; }
inline float __bfloat162float(__nv_bfloat16 x) {
  return __builtin_bit_cast(float, unsigned{x.bits} << 16);
}
inline __nv_bfloat16 __float2bfloat16_rn(float x) { return {services->to_bfloat16(x)}; }

template <auto kKernel, class First, class Second>
constexpr stand_in::GeneratedKernel exported(void (*)(First, Second)) {
  return {&services, {sizeof(First), sizeof(Second)}, [](void* first, void* second) {
            kKernel(*static_cast<First*>(first), *static_cast<Second*>(second));
          }};
}
