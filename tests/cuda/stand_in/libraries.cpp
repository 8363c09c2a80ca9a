// Kernels that are loaded at run time, from what nvrtc.cpp gives as a cubin.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <set>
#include <string>
#include <vector>

#include "tests/cuda/stand_in/device_code.h"
#include "tests/cuda/stand_in/generated_code.h"
#include "tests/cuda/stand_in/machine.h"

struct CUkern_st {
  const char* name;
  const stand_in::GeneratedKernel* code;  // Null if devices only count.
  bool loaded = true;
};

// It stays in memory, so that a use after its unloading can be told.
struct CUlib_st {
  void* code;
  CUkern_st kernel;
};

namespace stand_in {
namespace {

const Services& services() {
  static const Services all{
      reinterpret_cast<const Index*>(&threadIdx),
      reinterpret_cast<const Index*>(&blockIdx),
      reinterpret_cast<const Index*>(&blockDim),
      lane,
      meet_block,
      meet_warp,
      [](unsigned short bits) { return __half2float(__half_raw{bits}); },
      [](float value) { return __half_raw(__float2half_rn(value)).x; },
      [](float value) { return __nv_bfloat16_raw(__float2bfloat16_rn(value)).x; }};
  return all;
}

// The loader knows a library by its path, so each needs a new one, though the descriptor is reused.
void* open_library(const char* bytes, size_t size) {
  static int64_t opened = 0;
  const int file = memfd_create("kernel", MFD_CLOEXEC);
  require(file >= 0 && write(file, bytes, size) == static_cast<ssize_t>(size),
          "memfd_create failed");
  std::string path = "/proc/self/fd/";
  for (int64_t bits = ++opened; bits > 0; bits /= 2) path += bits % 2 == 0 ? "./" : ".//";
  void* library = dlopen((path + std::to_string(file)).c_str(), RTLD_NOW);
  require(library != nullptr, "the cubin is damaged");
  close(file);
  return library;
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code,
                                cudaJitOption* /*jitOptions*/, void** /*jitOptionsValues*/,
                                unsigned numJitOptions, cudaLibraryOption* /*libraryOptions*/,
                                void** /*libraryOptionValues*/, unsigned numLibraryOptions) {
  static auto* const all = new std::vector<cudaLibrary_t>;
  const Call call(__func__);
  if (call.fails()) return remember(cudaErrorUnknown);
  require(numJitOptions == 0 && numLibraryOptions == 0, "the stand-in knows no options");
  size_t size = 0;
  std::memcpy(&size, code, sizeof size);
  *library = all->emplace_back(new CUlib_st{
      size == 0 ? nullptr : open_library(static_cast<const char*>(code) + sizeof size, size)});
  return cudaSuccess;
}

cudaError_t cudaLibraryUnload(cudaLibrary_t library) {
  const Call call(__func__);
  library->kernel.loaded = false;
  return cudaSuccess;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* pKernel, cudaLibrary_t library, const char* name) {
  static auto* const names = new std::set<std::string>;
  const Call call(__func__);
  if (call.fails()) return remember(cudaErrorUnknown);
  CUkern_st& kernel = library->kernel;
  kernel.name = names->emplace(name).first->c_str();
  if (library->code != nullptr) {
    require(dlsym(library->code, name) != nullptr, "the library has no kernel of this name");
    kernel.code = static_cast<const GeneratedKernel*>(dlsym(library->code, "stand_in_kernel"));
    *kernel.code->services = &services();
  }
  *pKernel = &kernel;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attr, const void* func) {
  const Call call(__func__);
  require(static_cast<const CUkern_st*>(func)->loaded, "the kernel's library has been unloaded");
  if (call.fails()) return remember(cudaErrorMemoryAllocation);
  *attr = {};
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* func, dim3 gridDim, dim3 blockDim, void** args,
                             size_t sharedMem, cudaStream_t stream) {
  const Call call(__func__);
  const auto* kernel = static_cast<const CUkern_st*>(func);
  require(sharedMem == 0, "the stand-in has no dynamic shared memory");
  std::array<std::vector<char>, 2> copies;
  for (size_t i = 0; kernel->code != nullptr && i < copies.size(); ++i) {
    const auto* bytes = static_cast<const char*>(args[i]);
    copies[i].assign(bytes, bytes + kernel->code->sizes[i]);
  }
  launch(kernel->name, nullptr, gridDim, blockDim, stream, [kernel, copies]() mutable {
    require(kernel->loaded, "a kernel was unloaded before its work ran");
    kernel->code->run(copies[0].data(), copies[1].data());
  });
  return cudaGetLastError();
}
