// Keeps host code, and other devices' kernels, out of a device's memory.
#include "tests/cuda/stand_in/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <cstring>

#include "tests/cuda/stand_in/machine.h"

namespace stand_in {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;

std::byte* first_arena = nullptr;
// A protection key opens an arena without a system call. It is -1 on processors that have none.
std::array<int, kDevices> keys;
Devices reached = 0;
struct sigaction earlier_handler;

void say(const char* text) {
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text, std::strlen(text));
}

// Returning repeats the fault, for the earlier handler.
void explain_fault(int signal, siginfo_t* info, void* /*context*/) {
  if (device_of(info->si_addr) >= 0) {
    say(reached == 0 ? "CUDA stand-in: host code touched device memory\n  after "
                     : "CUDA stand-in: a device touched another device's memory\n  in ");
    say(culprit);
    say("\n");
  }
  sigaction(signal, &earlier_handler, nullptr);
}

void map_arenas() {
  void* mapped = mmap(nullptr, kDevices * kArenaBytes, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(mapped != MAP_FAILED, "there is no address space for the devices' memory");
  madvise(mapped, kDevices * kArenaBytes, MADV_HUGEPAGE);  // Fewer pages to protect.
  first_arena = static_cast<std::byte*>(mapped);
  for (int device = 0; device < kDevices; ++device) {
    keys[device] = pkey_alloc(0, PKEY_DISABLE_ACCESS);
    if (keys[device] < 0) continue;
    require(pkey_mprotect(arena(device), kArenaBytes, kReadWrite, keys[device]) == 0,
            "pkey_mprotect failed");
  }
}

}  // namespace

std::byte* arena(int device) {
  if (first_arena == nullptr) map_arenas();
  return first_arena + device * kArenaBytes;
}

void explain_faults() {
  struct sigaction handler{}, replaced{};
  handler.sa_sigaction = explain_fault;
  handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &handler, &replaced);
  if (replaced.sa_sigaction != explain_fault) earlier_handler = replaced;
}

int device_of(const void* pointer) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(first_arena);
  const bool inside = first_arena != nullptr && offset < kDevices * kArenaBytes;
  return inside ? static_cast<int>(offset / kArenaBytes) : -1;
}

void reach(Devices devices) {
  for (int device = 0; device < kDevices; ++device) {
    if (((devices ^ reached) & only(device)) == 0) continue;
    const bool open = (devices & only(device)) != 0;
    std::byte* start = arena(device);
    const int status = keys[device] >= 0
                           ? pkey_set(keys[device], open ? 0 : PKEY_DISABLE_ACCESS)
                           : mprotect(start, kArenaBytes, open ? kReadWrite : PROT_NONE);
    require(status == 0, "a device's memory could not be protected");
  }
  reached = devices;
}

}  // namespace stand_in
