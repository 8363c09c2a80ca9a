// Locks for short sections. Unlike a std::mutex, neither kind stays held in a forked child.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>

namespace shardgrad::detail {

/// A one-byte lock for one object. A forked child takes it over from a thread that it lacks.
class SpinLock {
 public:
  template <class Lock>
  class [[nodiscard]] Holding {
   public:
    explicit Holding(Lock& lock) : lock_(lock) { lock_.lock(); }
    Holding(const Holding&) = delete;
    Holding& operator=(const Holding&) = delete;
    ~Holding() { lock_.unlock(); }

   private:
    Lock& lock_;
  };
  using Hold = Holding<SpinLock>;

  bool try_lock() {
    const uint8_t generation = generation_.load(std::memory_order_relaxed);
    return holder_.exchange(generation, std::memory_order_acquire) != generation;
  }
  void lock() {
    while (!try_lock()) sched_yield();
  }
  void unlock() { holder_.store(0, std::memory_order_release); }

 private:
  friend class ProcessLock;

  static constinit inline std::atomic<uint8_t> generation_ = 1;  // Changes in a child. Never 0.
  std::atomic<uint8_t> holder_ = 0;                              // A generation, or 0 if free.
};

/// A lock for what the whole process shares. fork() waits for it, so a child finds what it guards
/// in one piece. Once used, it must never be destroyed.
class ProcessLock {
 public:
  using Hold = SpinLock::Holding<ProcessLock>;

  void lock() {
    if (!listed_.load(std::memory_order_acquire)) [[unlikely]]
      join_list();
    lock_.lock();
  }
  void unlock() { lock_.unlock(); }

 private:
  void join_list();
  static void take_all();
  static void release_up_to(const ProcessLock* end);
  static void start_child();

  SpinLock lock_;
  std::atomic<bool> listed_ = false;
  ProcessLock* next_ = nullptr;
};

}  // namespace shardgrad::detail
