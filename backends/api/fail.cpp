#include "backends/api/fail.h"

#include <cstdio>
#include <mutex>

namespace shardgrad {
namespace {

struct Warnings {
  std::mutex mutex;
  std::function<void(std::string_view)> handler;
};

Warnings& warnings() {
  static auto* const instance = new Warnings;  // Never destroyed: a static's destructor may warn.
  return *instance;
}

}  // namespace

void set_warning_handler(std::function<void(std::string_view)> handler) {
  const std::lock_guard lock(warnings().mutex);
  warnings().handler.swap(handler);
}

std::string detail::with_op_name(const std::string& message) {
  return current_op.empty() ? message : escaped(current_op) + ": " + message;
}

void detail::warn(const std::string& message) {
  std::unique_lock lock(warnings().mutex);
  const auto handler = warnings().handler;
  lock.unlock();  // The handler may call the library.
  if (handler) {
    handler(message);
  } else {
    std::fputs(("shardgrad: " + message + "\n").c_str(), stderr);
  }
}

}  // namespace shardgrad
