#include "backends/base/fail.h"

#include <cstdio>
#include <mutex>

#include "backends/base/spin_lock.h"

namespace shardgrad {
namespace {

using Handler = std::function<void(std::string_view)>;

constinit detail::ProcessLock handler_lock;

Handler& warning_handler() {
  static auto* const instance = new Handler;  // Never destroyed: a static's destructor may warn.
  return *instance;
}

}  // namespace

void set_warning_handler(std::function<void(std::string_view)> handler) {
  const std::lock_guard lock(handler_lock);
  warning_handler().swap(handler);
}

std::string detail::with_op_name(const std::string& message) {
  return current_op.empty() ? message : escaped(current_op) + ": " + message;
}

void detail::warn(const std::string& message) {
  std::unique_lock lock(handler_lock);
  const auto handler = warning_handler();
  lock.unlock();  // The handler may call the library.
  if (handler) {
    handler(message);
  } else {
    std::fputs(("shardgrad: " + message + "\n").c_str(), stderr);
  }
}

}  // namespace shardgrad
