#include "backends/cuda/kernel_cache.h"

#include <shardgrad/backends/error.h>

#include <map>

#include "backends/cuda/nvrtc.h"

namespace shardgrad::detail::cuda {
namespace {

constexpr size_t kMostKernels = 2048;

}  // namespace

KernelCache::KernelCache(int device) : device_(device) {
  for (const auto part : {cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor}) {
    int digit = 0;
    check(cudaDeviceGetAttribute(&digit, part, device), "cudaDeviceGetAttribute");
    architecture_ = 10 * architecture_ + digit;
  }
}

KernelCache& KernelCache::of(int device) {
  static std::mutex mutex;
  static auto* const caches = new std::map<int, KernelCache>;
  const std::lock_guard lock(mutex);
  return caches->try_emplace(device, device).first->second;
}

void KernelCache::with_kernel(const FusedForm& form, FunctionRef<void(const Kernel&)> launch) {
  std::string key = form.key();
  const std::lock_guard lock(mutex_);
  if (const Kernel* kernel = kernels_.find(key)) return launch(*kernel);
  if (kernels_.size() == kMostKernels) {
    Context::of(device_).drain();
    kernels_.drop_oldest();
  }
  launch(kernels_.add(std::move(key), load(form)));
}

// An older runtime cannot load a kernel.
#if CUDART_VERSION < 12080

bool KernelCache::is_usable() const { return false; }
KernelCache::Kernel KernelCache::load(const FusedForm& /*form*/) {
  throw DeviceError("fused kernels need CUDA 12.8");
}

#else

bool KernelCache::is_usable() const { return can_compile_for(architecture_); }

KernelCache::Kernel KernelCache::load(const FusedForm& form) {
  const KernelSource source = source_of(form);
  const std::string cubin = compile_to_cubin(source.text, architecture_);
  const OnDevice on(device_);
  std::shared_ptr<void> owned;
  cudaKernel_t kernel = nullptr;
  Context::of(device_).start_library([&] {
    cudaLibrary_t library = nullptr;
    check(cudaLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
          "cudaLibraryLoadData");
    owned.reset(library, cudaLibraryUnload);
    check(cudaLibraryGetKernel(&kernel, library, source.name.c_str()), "cudaLibraryGetKernel");
    // Or CUDA would load it at its first launch, where the pool's cache cannot make way.
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, static_cast<const void*>(kernel)),
          "cudaFuncGetAttributes");
  });
  return {owned, kernel, ++loaded_};
}

#endif

}  // namespace shardgrad::detail::cuda
