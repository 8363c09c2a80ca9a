// Peer access, and the one function of the driver that the back end borrows.
#include <cuda.h>

#include <array>

#include "tests/cuda/stand_in/machine.h"

using namespace stand_in;

namespace {

// As in a machine with two PCIe switches, only neighbours reach each other.
bool are_neighbours(int a, int b) { return a != b && a / 2 == b / 2; }

CUresult context_state(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = allocated_bytes(device) > 0 ? 1 : 0;
  return CUDA_SUCCESS;
}

}  // namespace

cudaError_t cudaDeviceCanAccessPeer(int* canAccessPeer, int device, int peerDevice) {
  if (Call(__func__).fails()) return remember(cudaErrorUnknown);
  *canAccessPeer = are_neighbours(device, peerDevice) ? 1 : 0;
  return cudaSuccess;
}

// Kernels still may not touch a peer's memory, since the back end must work without that.
cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned flags) {
  static std::array<Devices, kDevices> enabled{};
  const Call call(__func__);
  if (call.fails()) return remember(cudaErrorUnknown);
  require(flags == 0, "the flags must be 0");
  require(are_neighbours(current_device(), peerDevice), "the device cannot reach this peer");
  Devices& peers = enabled[current_device()];
  if ((peers & only(peerDevice)) != 0) return remember(cudaErrorPeerAccessAlreadyEnabled);
  peers |= only(peerDevice);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr,
                                             unsigned /*cudaVersion*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* driverStatus) {
  const Call call(__func__);
  require(std::string_view(symbol) == "cuDevicePrimaryCtxGetState",
          "the stand-in does not know this function");
  *funcPtr = reinterpret_cast<void*>(context_state);
  if (driverStatus != nullptr) *driverStatus = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
