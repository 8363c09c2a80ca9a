// How kernels are started. This is the only place where the sources differ between nvcc and the
// tests' stand-in, which runs them on the CPU and has its own form of these functions.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#ifdef __CUDACC__

namespace shardgrad::detail::cuda {

/// Says that the next launch reads or writes this much, for `make gpu-budget` to count.
inline void note_operand(int64_t /*bytes*/) {}
/// Takes back what has been noted, for a launch that is put off.
inline int64_t take_noted_bytes() { return 0; }

/// Queues a kernel. A failure is left for cudaGetLastError.
template <class... Params, class... Args>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, cudaStream_t stream,
            const Args&... args) {
  kernel<<<grid, block, 0, stream>>>(args...);
}

}  // namespace shardgrad::detail::cuda

#endif
