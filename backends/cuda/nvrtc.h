// CUDA's run-time compiler. Its library is loaded at the first of these calls, since that costs
// 14 ms and 30 MB, and since a program that has none can do without.
#pragma once

#include <string>

namespace shardgrad::detail::cuda {

/// Whether NVRTC is there, and can compile for this architecture: 90 is an H100's.
bool can_compile_for(int architecture);

/// The machine code of a source that includes our device headers, from the cache on disk if it is
/// there. It needs `can_compile_for(architecture)`.
std::string compile_to_cubin(const std::string& source, int architecture);

}  // namespace shardgrad::detail::cuda
