// How kernels are started. This is the only place where the sources differ between nvcc and the
// tests' stand-in, which runs them on the CPU and has its own form of this function.
#pragma once

#include <cuda_runtime.h>

#ifdef __CUDACC__

namespace shardgrad::detail::cuda {

/// Queues a kernel. A failure is left for cudaGetLastError.
template <class... Params, class... Args>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, cudaStream_t stream,
            const Args&... args) {
  kernel<<<grid, block, 0, stream>>>(args...);
}

}  // namespace shardgrad::detail::cuda

#endif
