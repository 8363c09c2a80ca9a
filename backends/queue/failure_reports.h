// A queued kernel fails after its op has returned. This finds those who should hear of it, as they
// would have from the op in eager code. See `on_queue_failure`.
#pragma once

#include <exception>
#include <vector>

#include "backends/queue/scheduler.h"

namespace shardgrad::detail {

class FailureReports {
 public:
  /// The commands with this tag, which is the latest, concern the listener.
  void add(uint64_t tag, FailureListener listener);
  /// A command with this tag has failed or will never run. If it `drops_write`, a tensor keeps
  /// values that it should have lost.
  void note_undone(uint64_t tag, bool drops_write) noexcept;
  /// The queue has run, or has failed.
  void end_run() noexcept;

  /// Tells each listener that has had a command undone. The error is being handled.
  void send(const std::exception& error) noexcept;
  [[nodiscard]] bool was_sent(const void* subject, const std::exception& error) const;

 private:
  struct Op {
    uint64_t tag;
    FailureListener listener;
    bool is_undone = false, drops_write = false;
  };
  struct Report {
    FailureListener listener;
    uint64_t dropped_writes;
  };

  [[nodiscard]] uint64_t dropped_writes_of(const void* subject) const;
  [[nodiscard]] bool has_report_for(const void* subject) const;

  std::vector<Op> ops_;          // In the order of their tags.
  std::vector<Report> reports_;  // Of the latest failure. It has room for one for each op.
  const std::exception* sent_ = nullptr;
  std::exception_ptr sent_owner_;  // So that no other error gets its address.
};

}  // namespace shardgrad::detail
