// The bookkeeping of every call, and the runtime's calls about devices and errors.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <unordered_map>
#include <utility>

#include "tests/cuda/stand_in/machine.h"

namespace stand_in {
namespace {

// Never destroyed, since tensors in static storage may make calls at exit.
struct Ledger {
  std::recursive_mutex mutex;
  std::unordered_map<std::string_view, int64_t> calls;
  std::string failing;
  int spared = 0;
  int64_t host_waits = 0;
};
Ledger& ledger() {
  static auto* ledger = new Ledger;
  return *ledger;
}

thread_local int device_of_thread = 0;
thread_local cudaError_t last_error = cudaSuccess;

bool exists(int device) { return device >= 0 && device < kDevices; }

std::pair<const char*, const char*> describe(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return {"cudaSuccess", "no error"};
    case cudaErrorMemoryAllocation: return {"cudaErrorMemoryAllocation", "out of memory"};
    case cudaErrorInvalidDevice: return {"cudaErrorInvalidDevice", "invalid device ordinal"};
    case cudaErrorDevicesUnavailable: return {"cudaErrorDevicesUnavailable", "device is busy"};
    case cudaErrorNotReady: return {"cudaErrorNotReady", "device not ready"};
    default: return {"cudaErrorUnknown", "unknown error"};
  }
}

}  // namespace

Call::Call(const char* function)
    : lock_(ledger().mutex), fails_(ledger().failing == function && ledger().spared-- == 0) {
  culprit = function;
  ++ledger().calls[function];
  if (fails_) ledger().failing.clear();
}

void misuse(const char* rule) {
  std::fprintf(stderr, "CUDA stand-in: %s\n  in %s\n", rule, culprit);
  std::abort();
}

int current_device() {
  require(make_context(device_of_thread), "the current device is unavailable");
  return device_of_thread;
}

cudaError_t remember(cudaError_t error) { return last_error = error; }
void count_host_wait() {
  require_no_capture();
  ++ledger().host_waits;
}

void fail_next(std::string_view function, int spared) {
  const Call call(__func__);
  ledger().failing = function;
  ledger().spared = spared;
}

int64_t calls(std::string_view function) {
  const Call call(__func__);
  const auto found = ledger().calls.find(function);
  return found == ledger().calls.end() ? 0 : found->second;
}

int64_t host_waits() {
  const Call call(__func__);
  return ledger().host_waits;
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaGetDeviceCount(int* count) {
  if (Call(__func__).fails()) return remember(cudaErrorUnknown);
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = device_of_thread;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return remember(cudaErrorInvalidDevice);
  if (!make_context(device)) return remember(cudaErrorDevicesUnavailable);
  device_of_thread = device;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorName(cudaError_t error) { return describe(error).first; }
const char* cudaGetErrorString(cudaError_t error) { return describe(error).second; }
