#pragma once

#include <algorithm>

#include "backends/api/shapes.h"
#include "backends/base/function_ref.h"

namespace shardgrad::detail {

/// About how many cheap elements are worth handing to another thread.
inline constexpr int64_t kTaskElements = 16384;

/// Runs `task(0)` to `task(count - 1)` on the pool, or inline if it is busy. If tasks throw, the
/// caller gets the exception of the lowest one.
void parallel_for(int64_t count, FunctionRef<void(int64_t)> task);

/// The threads that `parallel_for` would use now. No result may depend on it.
int64_t available_threads();

/// Calls `range(begin, end)` for consecutive ranges of `grain` items, the same with any number of
/// threads.
template <class Function>
void parallel_ranges(int64_t count, int64_t grain, const Function& range) {
  if (count <= grain) {
    if (count > 0) range(int64_t{0}, count);
    return;
  }
  parallel_for(ceil_div(count, grain),
               [&](int64_t i) { range(i * grain, std::min(count, (i + 1) * grain)); });
}

/// How many items of this many elements make one task.
inline int64_t grain_for(int64_t elements) {
  return ceil_div(kTaskElements, std::max<int64_t>(elements, 1));
}

}  // namespace shardgrad::detail
