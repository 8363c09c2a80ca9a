#include "backends/cuda/nvrtc.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nvrtc.h>

#include <map>
#include <mutex>
#include <optional>

#include "backends/base/fail.h"
#include "backends/base/hash.h"
#include "backends/cuda/disk_cache.h"

namespace shardgrad::detail::cuda {
namespace {

struct Header {
  const char *name, *text;
};

// cmake/nvrtc.cmake makes this list.
const std::vector<Header>& headers() {
  static const auto* const list = new std::vector<Header>{
#include "nvrtc_headers.inc"
  };
  return *list;
}

class Nvrtc {
 public:
  // Null if there is none.
  static const Nvrtc* get() {
    static const auto* const loaded = new Nvrtc;
    return loaded->complete_ ? loaded : nullptr;
  }

  // Everything that the result of `compile` depends on.
  [[nodiscard]] std::string describe(const std::string& source, int architecture) const {
    int major = 0, minor = 0;
    check(version_(&major, &minor));
    uint64_t hash = 0;
    for (const Header& header : headers()) hash = hash_next(hash, hash_of(header.text));
    return detail::format("NVRTC {}.{} {}, headers {:x}\n{}", major, minor,
                          join(options_for(architecture), " "), hash, source);
  }

  [[nodiscard]] std::string compile(const std::string& source, int architecture) const {
    std::vector<const char*> names, texts, options;
    for (const Header& header : headers()) {
      names.push_back(header.name);
      texts.push_back(header.text);
    }
    const auto words = options_for(architecture);
    for (const std::string& word : words) options.push_back(word.c_str());

    nvrtcProgram program = nullptr;
    check(create_(&program, source.c_str(), "fused.cu", std::ssize(names), texts.data(),
                  names.data()));
    const auto destroy = [&](nvrtcProgram made) { destroy_(&made); };
    const std::unique_ptr<_nvrtcProgram, decltype(destroy)> owned(program, destroy);
    const auto output = [&](auto get_size, auto get) {
      size_t size = 0;
      check(get_size(program, &size));
      std::string bytes(size, 0);
      check(get(program, bytes.data()));
      return bytes;
    };
    const nvrtcResult status = compile_(program, std::ssize(options), options.data());
    if (status == NVRTC_ERROR_COMPILATION) {
      fail<DeviceError>("NVRTC cannot compile a fused kernel:\n{}",
                        output(log_size_, log_).c_str());
    }
    check(status);
    return output(cubin_size_, cubin_);
  }

 private:
  // NVRTC opens its built-ins by name. It would not look in the program's RUNPATH, as this does.
  Nvrtc() {
    int major = 0, minor = 0;
    if (!complete_ || version_(&major, &minor) != NVRTC_SUCCESS) return;
    dlopen(detail::format("libnvrtc-builtins.so.{}.{}", major, minor).c_str(), RTLD_LAZY);
  }

  static std::array<std::string, 3> options_for(int architecture) {
    return {detail::format("--gpu-architecture=sm_{}", architecture), "--std=c++20",
            "--device-as-default-execution-space"};
  }

  void check(nvrtcResult status) const {
    if (status != NVRTC_SUCCESS) fail<DeviceError>("NVRTC failed: {}", error_string_(status));
  }

  template <class Function>
  Function* find(const char* name) {
    void* address = library_ == nullptr ? nullptr : dlsym(library_, name);
    complete_ = complete_ && address != nullptr;
    return reinterpret_cast<Function*>(address);
  }

  void* library_ =
      dlopen(detail::format("libnvrtc.so.{}", CUDART_VERSION / 1000).c_str(), RTLD_LAZY);
  bool complete_ = true;
#define FUNCTION(member, name) \
  decltype(&(name)) member = find<decltype(name)>(#name)  // NOLINT(bugprone-macro-parentheses)
  FUNCTION(version_, nvrtcVersion);
  FUNCTION(error_string_, nvrtcGetErrorString);
  FUNCTION(create_, nvrtcCreateProgram);
  FUNCTION(destroy_, nvrtcDestroyProgram);
  FUNCTION(compile_, nvrtcCompileProgram);
  FUNCTION(log_size_, nvrtcGetProgramLogSize);
  FUNCTION(log_, nvrtcGetProgramLog);
  FUNCTION(cubin_size_, nvrtcGetCUBINSize);
  FUNCTION(cubin_, nvrtcGetCUBIN);
#undef FUNCTION
};

}  // namespace

// A trial also finds an NVRTC that is older than the GPU, or that lacks its library of built-ins.
bool can_compile_for(int architecture) {
  static std::mutex mutex;
  static auto* const answers = new std::map<int, bool>;
  const std::lock_guard lock(mutex);
  if (answers->contains(architecture)) return answers->at(architecture);
  const Nvrtc* nvrtc = Nvrtc::get();
  try {
    return (*answers)[architecture] =
               nvrtc != nullptr &&
               !nvrtc->compile("__global__ void trial() {}", architecture).empty();
  } catch (const DeviceError&) {
    return (*answers)[architecture] = false;
  }
}

std::string compile_to_cubin(const std::string& source, int architecture) {
  const Nvrtc& nvrtc = *Nvrtc::get();
  return DiskCache::of_user().get(nvrtc.describe(source, architecture),
                                  [&] { return nvrtc.compile(source, architecture); });
}

}  // namespace shardgrad::detail::cuda
