#pragma once

#include <shardgrad/framework/profiler.h>

#include "framework/sharding/mesh.h"

namespace shardgrad::detail {

/// This thread's innermost profiler.
inline constinit thread_local Profiler* current_profiler = nullptr;

/// Times one step of an op, if a profiler is on. A step that throws is not recorded.
class ProfileScope {
 public:
  ProfileScope() : start_ns_(current_profiler != nullptr ? now_ns() : 0) {}

  [[nodiscard]] static bool is_on() { return current_profiler != nullptr; }
  void finish(std::string_view step, const Mesh& mesh, int64_t bytes) const;

  static int64_t now_ns();

 private:
  int64_t start_ns_;
};

}  // namespace shardgrad::detail
