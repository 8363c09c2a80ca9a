// A queued kernel fails after its op has returned. This finds those who should hear of it, as they
// would have from the op in eager code. See `on_queue_failure`.
#pragma once

#include <exception>
#include <map>
#include <vector>

#include "backends/queue/scheduler.h"

namespace shardgrad::detail {

/// Of one compiled call, with those inside it. A place is that of a command in the queue.
class FailureReports {
 public:
  /// An op is about to queue its commands, from this place on. All with its tag are the subject's.
  void add(FailureListener listener, bool is_write, size_t place, uint64_t tag);
  /// The command has failed, or will never run.
  void note_undone(size_t place, uint64_t tag) noexcept;
  /// It has run, perhaps ahead of one that has failed.
  void note_done(size_t place, uint64_t tag) noexcept;
  /// The queue has run, or has failed.
  void end_run() noexcept;

  /// Tells each listener that has had a command undone. The error is being handled.
  void send(const std::exception& error) noexcept;
  [[nodiscard]] bool was_sent(const void* subject, const std::exception& error) const;

 private:
  struct Op {
    FailureListener listener;
    uint64_t write;  // Its number among the subject's writes, from 1, or 0 if it is none.
    size_t place;
    uint64_t tag;
    bool is_hit = false;                        // A command with its tag is undone.
    bool has_undone = false, has_done = false;  // Of its own commands.
  };
  struct Report {
    FailureListener listener;
    uint64_t undone_writes = 0;
  };

  Op* owner_of(size_t place, uint64_t tag);
  void make_reports();

  std::vector<Op> ops_;
  std::map<const void*, uint64_t> writes_;  // How many each subject has had.
  size_t first_undone_ = SIZE_MAX;

  std::vector<Report> reports_;  // Of the latest failure. It has room for every subject.
  const std::exception* sent_ = nullptr;
  std::exception_ptr sent_owner_;  // So that no other error gets its address.
};

}  // namespace shardgrad::detail
