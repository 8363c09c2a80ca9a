#pragma once

#include <cstddef>

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace stand_in {

/// A stack, with a guard page, and the place where its code stopped. It lasts for ever.
class Fiber {
 public:
  /// Stands for the thread that switches away from it.
  Fiber() = default;
  /// `entry` runs at the first switch to this fiber, and must not return.
  explicit Fiber(void (*entry)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  /// Call this on the fiber that is running.
  void switch_to(Fiber& next);

 private:
  static void start();
  void arrive();

  void (*entry_)() = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  [[maybe_unused]] void* sanitizer_state_ = nullptr;
#if defined(__x86_64__)
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
};

}  // namespace stand_in
