#pragma once

#include <sched.h>

#include <atomic>

namespace shardgrad::detail {

/// A one-byte lock for sections of a few instructions.
class SpinLock {
 public:
  class Hold {
   public:
    explicit Hold(SpinLock& lock) : lock_(lock) {
      while (lock_.held_.exchange(true, std::memory_order_acquire)) sched_yield();
    }
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
    ~Hold() { lock_.held_.store(false, std::memory_order_release); }

   private:
    SpinLock& lock_;
  };

 private:
  std::atomic<bool> held_ = false;
};

}  // namespace shardgrad::detail
