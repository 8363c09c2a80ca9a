// Launches as values. While a plan runs they are recorded, so that those which repeat can go to the
// GPU as one graph.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <functional>
#include <string>
#include <type_traits>

#include "backends/base/function_ref.h"

namespace shardgrad::detail::cuda {

struct Target {
  cudaStream_t stream;
  const void* numbers = nullptr;  // In a graph, where the launch's numbers will be on the device.
};

/// A kernel, or a call of a library, that has not been queued yet.
struct Launch {
  /// Two launches with one key do the very same, on the same memory, but for their numbers.
  std::string key;
  std::string numbers;
  std::function<void(Target)> run;
};

/// Arguments are compared by their bytes, so their types must fill every gap with one of these. The
/// stand-in checks that. A gap would cost only speed: equal launches would seem to differ.
template <size_t kBytes>
using Padding = std::array<char, kBytes>;

/// The bytes of the parts.
template <class... Parts>
std::string key_of(const Parts&... parts) {
  static_assert((std::is_trivially_copyable_v<Parts> && ...));
  std::string key;
  // NOLINTNEXTLINE(bugprone-sizeof-expression)
  (key.append(reinterpret_cast<const char*>(&parts), std::is_empty_v<Parts> ? 0 : sizeof(Parts)),
   ...);
  return key;
}

/// Calls `work`, and records this thread's launches. All are queued by the time that it returns.
/// If one may have met bad input, it waits for them, and throws if so.
void record_and_run(FunctionRef<void()> work);
[[nodiscard]] bool is_recording();

}  // namespace shardgrad::detail::cuda
