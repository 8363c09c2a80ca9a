// What tests can ask of the stand-in, which runs the CUDA back end's sources on the CPU.
#pragma once

#include <cstdint>
#include <string_view>

namespace stand_in {

inline constexpr int kDevices = 4;
inline constexpr int64_t kDefaultCapacity = int64_t{4} << 30;

/// cudaMalloc fails if the device would then hold more than this.
void set_capacity(int device, int64_t bytes);
int64_t allocated_bytes(int device);

/// A wait checks only a few of the gaps between allocations. This checks them all.
void check_gaps();

/// The next call of this function returns an error and does nothing. A kernel's is "launch".
void fail_next(std::string_view function);
/// How often the function has been called.
int64_t calls(std::string_view function);
/// How many calls could have made the host wait for a GPU.
int64_t host_waits();

enum class Peer {
  alive,
  silent,   ///< Its collectives never finish.
  crashed,  ///< Nor do these, but ncclCommGetAsyncError says so.
};
void set_peer(int device, Peer state);

}  // namespace stand_in
