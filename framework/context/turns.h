#pragma once

#include <unistd.h>

#include <atomic>
#include <functional>
#include <mutex>

namespace shardgrad::detail {

/// Lets one thread at a time do some work. Unlike a mutex it is free in a fork, which does not have
/// the thread that held it.
class Turns {
 public:
  void run(const std::function<void()>& work) {
    const std::scoped_lock turn(*this);
    work();
  }

  void lock() {
    for (const pid_t own = getpid(); holder_.exchange(own) == own;) holder_.wait(own);
  }
  void unlock() {
    holder_ = 0;
    holder_.notify_all();
  }

 private:
  std::atomic<pid_t> holder_ = 0;
};

}  // namespace shardgrad::detail
