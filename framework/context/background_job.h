#pragma once

#include <functional>
#include <memory>

namespace shardgrad::detail {

/// A function that runs on a thread of its own, with its maker's modes but none of its observers.
class BackgroundJob {
 public:
  explicit BackgroundJob(std::function<void()> work);
  BackgroundJob(const BackgroundJob&) = delete;
  BackgroundJob& operator=(const BackgroundJob&) = delete;
  /// Waits for it, and drops its error.
  ~BackgroundJob();

  /// Waits for it, and throws what it threw. False if it has not run here: no thread could start,
  /// or this process is a fork.
  bool finish();

 private:
  struct State;

  bool join();

  std::unique_ptr<State> state_;
};

}  // namespace shardgrad::detail
