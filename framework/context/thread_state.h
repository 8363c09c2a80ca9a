// The state of a thread that can change what an op does: its modes, its observers and its current
// op. The other thread-locals in the framework only make things faster, or free a graph.
#pragma once

#include <shardgrad/framework/communication.h>
#include <shardgrad/framework/tensor.h>

#include "backends/base/fail.h"
#include "backends/base/scoped.h"

namespace shardgrad {
class Generator;
}

namespace shardgrad::detail {

class Observer;

/// What guards set. Code that must run later as it would now takes a copy.
struct Modes {
  bool grad_enabled = true;
  std::optional<DType> autocast;
  std::optional<Device> default_device;
  ReshardMode reshard_mode = ReshardMode::silent;
  Generator* generator = nullptr;  // Null for the process's own.
  bool accumulating = false;       // Leaves' gradients stay in parts: `AccumulateGuard`.
  bool dry_run = false;            // Ops run on meta, whatever their inputs: `plan_sharding`.
  bool in_recompute = false;       // So memory matters more than time.
  bool works_alone = false;        // Other processes are not making these calls: `together`.
};

/// A collective that an op needed, as the graph remembers it.
struct NodeCollective {
  Collective kind;
  std::string mesh_axis;
  int64_t bytes;
  std::optional<uint64_t> operand;  // The id of the tensor that moved; none for the op's result.
};

struct ThreadState {
  Modes modes;
  Observer* observers = nullptr;  // The innermost.

  uint64_t call = 0;  // Identifies the latest outermost op, among those of all threads.
  std::vector<NodeCollective>* collectives = nullptr;  // Those that no node has claimed yet.
  std::vector<NodeCollective>* backward_collectives = nullptr;  // See BackwardLog.
};

inline constinit thread_local ThreadState thread_state;

/// Where a tensor of this shape goes if the program asks for this mapping.
Mapping resolve(const DeviceMapping& mapping, const Shape& shape);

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

/// Whether an op of this name is part of a backward pass. A user's "scan_backward" is not.
constexpr bool is_backward(std::string_view op) {
  return op == "backward" || op == "pipeline_backward" || op.ends_with(" backward");
}

/// While it lives, ops are the outermost again, as when an op calls the user's code.
class OutsideOp {
  Scoped<std::string_view> op_{current_op, {}};
  Scoped<std::vector<NodeCollective>*> collectives_{thread_state.collectives, nullptr};
};

}  // namespace shardgrad::detail
