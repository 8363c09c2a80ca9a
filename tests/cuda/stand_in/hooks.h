// What tests can ask of the stand-in, which runs the CUDA back end's sources on the CPU.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace stand_in {

inline constexpr int kDevices = 4;
inline constexpr int64_t kDefaultCapacity = int64_t{4} << 30;

/// cudaMalloc fails if the device would then hold more than this.
void set_capacity(int device, int64_t bytes);
int64_t allocated_bytes(int device);

/// What NCCL takes on each device at a communicator's first request of each kind.
inline constexpr int64_t kNcclBufferBytes = int64_t{8} << 20;

/// Whether this process has used the device in a way that makes a CUDA context.
bool has_context(int device);
/// As if another process held the device in exclusive mode: cudaSetDevice fails.
void set_unavailable(int device, bool unavailable);

/// A wait checks only a few of the gaps between allocations. This checks them all.
void check_gaps();

/// The next call of this function, after `spared` more, returns an error and does nothing. A
/// kernel's is "launch".
void fail_next(std::string_view function, int spared = 0);
/// How often the function has been called.
int64_t calls(std::string_view function);
/// How many calls could have made the host wait for a GPU.
int64_t host_waits();

/// One launch of a kernel, or one call of a library.
struct Cost {
  const char* name = nullptr;    ///< Of a library's call or a fused kernel...
  const void* kernel = nullptr;  ///< ...or else the kernel's address.
  int64_t bytes = 0;             ///< Of its operands, read plus written.
  int64_t flops = 0;             ///< Of its matrix products.
  bool aligned = true;           ///< Whether their rows start at multiples of 16 bytes.
  bool half = false;             ///< Whether their factors are 16-bit floats.
  bool ragged = false;           ///< Whether some rows' length is no multiple of 16 bytes.
  bool in_graph = false;
};
/// From now on devices only count: no work runs, no memory is touched, and reads give zeros. Call
/// it before anything is allocated.
void only_count();
/// The costs of the work that `queue` gives to any device, in order.
std::vector<Cost> costs_of(const std::function<void()>& queue);

/// As if NVRTC were not installed. Call it before anything is fused.
void hide_nvrtc();
/// What the real NVRTC made of the source that was compiled last.
std::string last_ptx();

enum class Peer {
  alive,
  silent,   ///< Its collectives never finish.
  crashed,  ///< Nor do these, but ncclCommGetAsyncError says so.
};
void set_peer(int device, Peer state);

}  // namespace stand_in
