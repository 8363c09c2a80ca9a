// Running part of a test with other threads, on a small stack, or in a child process.
#pragma once

#include <doctest/doctest.h>
#include <pthread.h>
#include <shardgrad/backends/device.h>
#include <sys/wait.h>
#include <unistd.h>

#include <functional>

namespace testing {

/// Sets the number of threads while it lives.
struct Threads {
  explicit Threads(int count) { shardgrad::set_num_threads(count); }
  ~Threads() { shardgrad::set_num_threads(before); }
  int before = shardgrad::num_threads();
};

/// One of 256 KiB.
inline void on_small_stack(std::function<void()> body) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  REQUIRE_EQ(pthread_attr_setstacksize(&attributes, size_t{256} << 10), 0);
  const auto start = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  pthread_t thread{};
  REQUIRE_EQ(pthread_create(&thread, &attributes, start, &body), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

/// waitpid's status of a child that exits with the body's result. An alarm ends one that hangs.
inline int status_of_child(const std::function<int()>& body) {
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    alarm(60);
    try {
      _exit(body());
    } catch (...) {
      _exit(2);
    }
  }
  int status = -1;
  REQUIRE_EQ(waitpid(child, &status, 0), child);
  return status;
}

inline bool holds_in_a_child(const std::function<bool()>& check) {
  return status_of_child([&] { return check() ? 0 : 1; }) == 0;
}

}  // namespace testing
