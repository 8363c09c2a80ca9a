// The fused kernels that are loaded on a GPU.
#pragma once

#include "backends/cuda/context.h"
#include "backends/cuda/fused_source.h"
#include "backends/cuda/lru_cache.h"

namespace shardgrad::detail::cuda {

/// Never destroyed, like the Context.
class KernelCache {
 public:
  struct Kernel {
    std::shared_ptr<void> library;
    const void* handle;  // For cudaLaunchKernel.
    int64_t number;      // No other kernel of this GPU has had it.
  };

  explicit KernelCache(int device);
  static KernelCache& of(int device);

  /// Whether kernels can be compiled for this GPU.
  [[nodiscard]] bool is_usable() const;
  /// Calls `launch` with the form's kernel, which stays loaded until its work has run.
  void with_kernel(const FusedForm& form, FunctionRef<void(const Kernel&)> launch);

 private:
  Kernel load(const FusedForm& form);

  int device_, architecture_ = 0;
  std::mutex mutex_;
  LruCache<Kernel> kernels_;
  int64_t loaded_ = 0;
};

}  // namespace shardgrad::detail::cuda
