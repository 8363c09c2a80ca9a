// NVRTC compiles this too.
#pragma once

namespace shardgrad::detail::cuda {

/// The arguments of a kernel that may change at each step, such as a learning rate. A graph keeps
/// the arguments that it was captured with, so its kernels read these from memory.
template <class T>
struct Numbers {
  T values;
  const T* in_memory = nullptr;

  [[nodiscard]] __device__ T get() const {
    if (in_memory != nullptr) return *in_memory;
    return values;
  }
};

}  // namespace shardgrad::detail::cuda
