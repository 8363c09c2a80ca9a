#pragma once

#include <shardgrad/framework/communication.h>
#include <shardgrad/framework/tensor.h>

#include "backends/base/fail.h"

namespace shardgrad {
class Generator;
}

namespace shardgrad::detail {

class DrawTape;
class RecordHook;
class Tracer;

/// A collective that an op needed, as the graph remembers it.
struct NodeCollective {
  Collective kind;
  std::string mesh_axis;
  int64_t bytes;
  std::optional<uint64_t> operand;  // The id of the tensor that moved; none for the op's result.
};

/// The modes that guards set, and what the op in progress has done so far.
struct ThreadState {
  bool grad_enabled = true;
  std::optional<DType> autocast;
  ReshardMode reshard_mode = ReshardMode::silent;
  CollectiveLog* log = nullptr;    // The innermost.
  Generator* generator = nullptr;  // Null for the process's own.
  DrawTape* draw_tape = nullptr;   // These two are set by `recompute`.
  RecordHook* record_hook = nullptr;
  Tracer* tracer = nullptr;  // Set while `plan_sharding` runs ops on shapes alone.

  uint64_t call = 0;  // Identifies the latest outermost op, among those of all threads.
  std::vector<NodeCollective>* collectives = nullptr;  // Those that no node has claimed yet.
};

inline constinit thread_local ThreadState thread_state;

/// Marks a public op. Errors, logs and graph nodes carry the name of the outermost one, so that a
/// composite speaks as the function that the user called.
class OpScope {
 public:
  explicit OpScope(std::string_view name) : outermost_(current_op.empty()) {
    if (!outermost_) return;
    current_op = name;
    thread_state.collectives = &collectives_;
    thread_state.call = thread_state.call == 0 ? first_call() : thread_state.call + 1;
  }
  OpScope(const OpScope&) = delete;
  OpScope& operator=(const OpScope&) = delete;
  ~OpScope() {
    if (!outermost_) return;
    current_op = {};
    thread_state.collectives = nullptr;
  }

 private:
  static uint64_t first_call();

  bool outermost_;
  std::vector<NodeCollective> collectives_;
};

}  // namespace shardgrad::detail
