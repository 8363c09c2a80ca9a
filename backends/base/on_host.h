#pragma once

#include <new>
#include <stdexcept>

#include "backends/base/fail.h"

namespace shardgrad::detail {

/// Calls `allocate`, which takes room outside the pools for `count` elements, as many as a user
/// asked for. OutOfMemory if the host has none.
template <class Allocate>
auto on_host(int64_t count, const Allocate& allocate) {
  try {
    return allocate();
  } catch (const std::bad_alloc&) {     // NOLINT(bugprone-empty-catch)
  } catch (const std::length_error&) {  // NOLINT(bugprone-empty-catch)
  }
  fail<OutOfMemory>("the host has no room for {} elements", count);
}

/// Call this before a thread first uses a thread-local that has a destructor. glibc ends the
/// process if it has no memory to note one, and this throws bad_alloc instead.
inline void check_room_for_thread_local() {
  void* volatile room = ::operator new(4096);
  ::operator delete(room);
}

}  // namespace shardgrad::detail
