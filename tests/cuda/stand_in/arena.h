#pragma once

#include <cstddef>

namespace stand_in {

/// Each device has this much address space, which faults unless `reach` has opened it.
inline constexpr size_t kArenaBytes = size_t{64} << 30;
std::byte* arena(int device);

/// Puts an explanation ahead of the present handler of such faults.
void explain_faults();

}  // namespace stand_in
