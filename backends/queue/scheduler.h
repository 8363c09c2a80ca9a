// Decides when each kernel runs: later, from this thread's queue, or now, after whatever it depends
// on in any thread's queue. This is the Deferral of backends/api.
#pragma once

#include <exception>

#include "backends/base/function_ref.h"
#include "backends/queue/plan_cache.h"

namespace shardgrad::detail {

/// One call of a compiled function, as its queue sees it.
class QueueClient {
 public:
  explicit QueueClient(PlanCache& cache) : plans(cache) {}
  virtual ~QueueClient() = default;

  /// Identifies the op that this thread is in.
  [[nodiscard]] virtual uint64_t tag() const = 0;
  /// Frees memory that only saves time. False if there was none.
  virtual bool make_room(const LocalDevice& device) = 0;

  /// `tags` has one for each queued command. Another thread may have run the plan, and call this.
  virtual void on_plan(const std::shared_ptr<const CachedPlan>& plan,
                       std::span<const uint64_t> tags) = 0;
  /// Whether each step is to be launched through `watch`.
  [[nodiscard]] virtual bool is_watching() const = 0;
  virtual void watch(const CachedPlan& plan, size_t step, std::span<const uint64_t> tags,
                     FunctionRef<void()> launch) = 0;
  /// Launches a kernel that cannot wait. `call` is null for code that is no one kernel of ours.
  virtual void run_unplanned(const FlatCall* call, LocalDevice& device,
                             FunctionRef<void()> launch) = 0;

  PlanCache& plans;
  PlansOfCall plans_run;
  QueueClient* outer = nullptr;  // The compiled call that this one is inside.
};

/// Runs `function` with this thread's kernels queued, and then those that still wait, even if it
/// throws. An error of theirs takes the place of its own, since it came first.
void run_queued(QueueClient& client, FunctionRef<void()> function);

/// Runs what this thread has queued. Unlike `flush_queue`, it throws any error there and then.
void run_queue();

/// Queues the call, unless the thread is not queueing or the call cannot wait.
void submit(const FlatCall& call);
void run_now(const FlatCall& call);

/// Runs the queue, and then `work` as eager code, which counts as one kernel.
void run_as_one_kernel(LocalDevice& device, FunctionRef<void()> work);

/// While it lives, this thread's ops make their results together: if a plan fails before one of
/// their writes to such a result, that has no values.
class OneMaker {
 public:
  OneMaker();
  OneMaker(const OneMaker&) = delete;
  OneMaker& operator=(const OneMaker&) = delete;
  ~OneMaker();

 private:
  bool is_outermost_;
};

struct FailureListener {
  /// `undone_writes` is a hash of which of the subject's writes in place have not happened.
  void (*report)(const void* subject, const std::exception& error, uint64_t undone_writes);
  const void* subject;
};
/// If this thread is queueing, and a kernel of its current op then fails or never runs, the
/// listener hears of it, once for each error, just before that is thrown.
void on_queue_failure(FailureListener listener, bool is_write);
/// Whether the subject has heard of this error in that way.
bool queue_has_reported(const void* subject, const std::exception& error);

}  // namespace shardgrad::detail
