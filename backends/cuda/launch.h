// How kernels are started. This is the only place where the sources differ between nvcc and the
// tests' stand-in, which runs them on the CPU and has its own form of these two functions.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

#ifdef __CUDACC__

namespace shardgrad::detail::cuda {

/// Queues a kernel. A failure is left for cudaGetLastError.
template <class... Params, class... Args>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes,
            cudaStream_t stream, const Args&... args) {
  kernel<<<grid, block, shared_bytes, stream>>>(args...);
}

/// The block's `shared_bytes`, aligned to 16.
template <class T>
__device__ T* dynamic_shared() {
  extern __shared__ __align__(16) unsigned char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

}  // namespace shardgrad::detail::cuda

#endif
