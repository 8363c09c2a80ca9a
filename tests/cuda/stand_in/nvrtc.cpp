// The back end's own loader comes here for NVRTC. The real one compiles every source, and then the
// host's compiler builds it again. The "cubin" is the size of that shared library, and its bytes.
#include <dlfcn.h>
#include <nvrtc.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

#include "backends/base/hash.h"
#include "tests/cuda/stand_in/machine.h"

namespace stand_in {
namespace {

namespace fs = std::filesystem;

struct Program {
  std::map<std::string, std::string> files;
  std::string cubin;
};

struct Compiler {
  bool hidden = false;
  void* library = nullptr;
  std::map<nvrtcProgram, Program> programs;
  std::string last_ptx;
};
Compiler& compiler() {
  static auto* compiler = new Compiler;
  return *compiler;
}

#define REAL(name) reinterpret_cast<decltype(&(name))>(dlsym(compiler().library, #name))

std::string contents_of(const fs::path& file) {
  std::ostringstream contents;
  contents << std::ifstream(file, std::ios::binary).rdbuf();
  return contents.str();
}

// A misaligned load, which a GPU refuses, becomes a trap.
constexpr const char* kHostFlags =
    "-std=c++20 -O1 -w -shared -fPIC -nostdinc -nostdlib -I. -ffp-contract=off "
    "-fno-strict-aliasing -fno-exceptions -fvisibility-inlines-hidden -Wl,-Bsymbolic "
    "-fsanitize=alignment -fsanitize-undefined-trap-on-error";

std::string build_on_host(std::map<std::string, std::string> files) {
  std::string& source = files["kernel.cpp"];
  const size_t start = source.find("\nfused");
  if (start == std::string::npos || only_counts()) return {};
  const std::string name = source.substr(start, source.find('(', start) - start);
  source += "extern \"C\" const auto stand_in_kernel = exported<" + name + ">(" + name + ");\n";

  std::string folder = BUILD_FOLDER "/kernel-XXXXXX";
  require(mkdtemp(folder.data()) != nullptr, "there is no folder to build a kernel in");
  for (const auto& [file, text] : files) {
    fs::create_directories((fs::path(folder) / file).parent_path());
    std::ofstream(fs::path(folder) / file) << text;
  }
  const std::string command = "cd '" + folder + "' && '" HOST_COMPILER "' " + kHostFlags +
                              " -include '" SOURCE_FOLDER
                              "/generated_prelude.inc' kernel.cpp -o kernel.so -lm -lc";
  require(std::system(command.c_str()) == 0, "the host's compiler refuses a fused kernel");
  std::string library = contents_of(folder + "/kernel.so");
  fs::remove_all(folder);
  return library;
}

// No real NVRTC has this version, so its cubins and ours never meet in a cache.
nvrtcResult version(int* major, int* minor) {
  const nvrtcResult status = REAL(nvrtcVersion)(major, minor);
  const std::string ours = contents_of(SOURCE_FOLDER "/generated_prelude.inc") +
                           contents_of(SOURCE_FOLDER "/generated_code.h") + __VERSION__ +
                           kHostFlags + (only_counts() ? "counts" : "");
  *minor = -1 - static_cast<int>(
                    shardgrad::detail::hash_next(shardgrad::detail::hash_of(ours), *minor) >> 34U);
  return status;
}

nvrtcResult create_program(nvrtcProgram* made, const char* source, const char* name, int count,
                           const char* const* texts, const char* const* names) {
  const Call call("nvrtcCreateProgram");
  const nvrtcResult status = REAL(nvrtcCreateProgram)(made, source, name, count, texts, names);
  Program& program = compiler().programs[*made] = {{{"kernel.cpp", source}}};
  for (int i = 0; i < count; ++i) program.files[names[i]] = texts[i];
  return status;
}

nvrtcResult destroy_program(nvrtcProgram* program) {
  const Call call("nvrtcDestroyProgram");
  compiler().programs.erase(*program);
  return REAL(nvrtcDestroyProgram)(program);
}

nvrtcResult compile_program(nvrtcProgram handle, int count, const char* const* options) {
  const Call call("nvrtcCompileProgram");
  if (call.fails()) return NVRTC_ERROR_INTERNAL_ERROR;
  const nvrtcResult status = REAL(nvrtcCompileProgram)(handle, count, options);
  if (status != NVRTC_SUCCESS) return status;
  size_t size = 0;
  require(REAL(nvrtcGetCUBINSize)(handle, &size) == NVRTC_SUCCESS && size > 0, "there is no cubin");
  REAL(nvrtcGetPTXSize)(handle, &size);
  compiler().last_ptx.resize(size);
  REAL(nvrtcGetPTX)(handle, compiler().last_ptx.data());

  Program& program = compiler().programs.at(handle);
  const std::string library = build_on_host(program.files);
  size = library.size();
  program.cubin = std::string(reinterpret_cast<const char*>(&size), sizeof size) + library;
  return status;
}

nvrtcResult cubin_size(nvrtcProgram program, size_t* size) {
  const Call call("nvrtcGetCUBINSize");
  *size = compiler().programs.at(program).cubin.size();
  return NVRTC_SUCCESS;
}

nvrtcResult get_cubin(nvrtcProgram program, char* cubin) {
  const Call call("nvrtcGetCUBIN");
  const std::string& bytes = compiler().programs.at(program).cubin;
  bytes.copy(cubin, bytes.size());
  return NVRTC_SUCCESS;
}

}  // namespace

void hide_nvrtc() { compiler().hidden = true; }

std::string last_ptx() {
  const Call call(__func__);
  return compiler().last_ptx;
}

}  // namespace stand_in

using namespace stand_in;

extern "C" void* stand_in_dlopen(const char* file, int mode) noexcept {
  const Call call("dlopen");
  if (compiler().hidden) return nullptr;
  if (std::string_view(file).starts_with("libnvrtc-builtins.so.")) {
    int major = 0, minor = 0;  // The caller was told another.
    REAL(nvrtcVersion)(&major, &minor);
    const std::string name =
        "libnvrtc-builtins.so." + std::to_string(major) + "." + std::to_string(minor);
    return dlopen((fs::path(NVRTC_FOLDER) / name).c_str(), mode);
  }
  compiler().library = dlopen((fs::path(NVRTC_FOLDER) / file).c_str(), mode);
  require(compiler().library != nullptr, "the toolkit has no NVRTC of this name");
  return compiler().library;
}

extern "C" void* stand_in_dlsym(void* library, const char* symbol) noexcept {
  const std::map<std::string_view, void*> ours{
      {"nvrtcVersion", reinterpret_cast<void*>(version)},
      {"nvrtcCreateProgram", reinterpret_cast<void*>(create_program)},
      {"nvrtcDestroyProgram", reinterpret_cast<void*>(destroy_program)},
      {"nvrtcCompileProgram", reinterpret_cast<void*>(compile_program)},
      {"nvrtcGetCUBINSize", reinterpret_cast<void*>(cubin_size)},
      {"nvrtcGetCUBIN", reinterpret_cast<void*>(get_cubin)}};
  return ours.contains(symbol) ? ours.at(symbol) : dlsym(library, symbol);
}
