#include "framework/context/thread_state.h"

#include <shardgrad/framework/autograd.h>

#include <atomic>

#include "backends/api/dtypes.h"

namespace shardgrad {

using detail::thread_state;

uint64_t detail::OpScope::first_call() {
  static std::atomic<uint64_t> threads = 0;
  return ++threads << 40U;
}

detail::GradModeGuard::GradModeGuard(bool enabled)
    : previous_(std::exchange(thread_state.grad_enabled, enabled)) {}
detail::GradModeGuard::~GradModeGuard() { thread_state.grad_enabled = previous_; }

AutocastGuard::AutocastGuard(std::optional<DType> dtype) : previous_(thread_state.autocast) {
  if (dtype && !detail::is_half(*dtype)) {
    detail::fail<ValueError>("AutocastGuard: the dtype must be float16 or bfloat16, not {}",
                             *dtype);
  }
  thread_state.autocast = dtype;
}
AutocastGuard::~AutocastGuard() { thread_state.autocast = previous_; }

ReshardGuard::ReshardGuard(ReshardMode mode)
    : previous_(std::exchange(thread_state.reshard_mode, mode)) {}
ReshardGuard::~ReshardGuard() { thread_state.reshard_mode = previous_; }

std::string to_string(const ReshardMode& mode) {
  return std::array{"silent", "warn", "raise"}.at(static_cast<size_t>(mode));
}

}  // namespace shardgrad
