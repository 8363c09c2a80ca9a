#include "backends/cpu/thread_pool.h"

#include <pthread.h>
#include <shardgrad/backends/device.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "backends/api/cpu_settings.h"
#include "backends/api/deferral.h"
#include "backends/base/fail.h"
#include "backends/base/scoped.h"
#include "backends/cpu/cores.h"

namespace shardgrad {
namespace detail {
namespace {

// Long enough to bridge the gaps between the kernels of one training step.
constexpr std::chrono::microseconds kSpinTime{200};

// The flags that a worker passes back to the caller, for overflow.h.
constexpr int kRangeFlags = FE_OVERFLOW | FE_UNDERFLOW;

constinit std::atomic<int> chosen_threads = 0;  // 0 until it is first asked for.
constinit std::atomic<bool> program_chose_threads = false;

// For a process that has so many of its allowed cores to itself, and so that part of any quota.
int default_threads(int cores) {
  if (const std::optional<int> count = threads_from_environment()) return *count;
  const double granted = std::ceil(cpu_quota() * cores / allowed_cores());
  return static_cast<int>(std::min<double>(cores, granted));
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A place where threads wait for a condition on atomics: spinning at first, and then asleep.
class WaitingRoom {
 public:
  template <class Condition>
  void wait_until(const Condition& ready) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int spin = 0; spin < 512; ++spin) {
        if (ready()) return;
        relax();
      }
      std::this_thread::yield();  // With more threads than cores, one that has work needs this one.
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    woken_.wait(lock, ready);
    --sleepers_;
  }

  // Called after the condition has been made true.
  void wake(int64_t count) {
    const int64_t asleep = sleepers_;
    if (asleep == 0) return;
    const std::lock_guard lock(mutex_);
    if (count >= asleep) return woken_.notify_all();
    for (int64_t i = 0; i < count; ++i) woken_.notify_one();
  }

 private:
  std::atomic<int64_t> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable woken_;
};

class Pool {
 public:
  [[nodiscard]] bool busy() const { return busy_.load(std::memory_order_relaxed); }

  // False, with nothing run, if another job has the pool.
  bool try_run(int64_t count, FunctionRef<void(int64_t)> task) {
    if (busy() || busy_.exchange(true, std::memory_order_acquire)) return false;
    start_workers();
    Job job{++jobs_, task, current_op, std::min(kernel_timing, Timing::immediate)};
    std::fegetenv(&job.modes);
    const int flags_before = std::fetestexcept(kRangeFlags);
    job.flags.store(flags_before, std::memory_order_relaxed);
    job_ = &job;
    unfinished_.store(count, std::memory_order_relaxed);
    last_untaken_.store(count - 1, std::memory_order_relaxed);
    // The caller's first share is never on offer, so it need not race the workers for it.
    const int64_t share = share_of(count);
    unclaimed_ = count - share;
    idle_workers_.wake(count - share);
    int64_t next = 0;
    run_tasks(share,
              [&](int64_t taken) { return std::pair(std::exchange(next, next + taken), 1); });
    if (unfinished_ != 0) caller_.wait_until([&] { return unfinished_ == 0; });
    busy_.store(false, std::memory_order_release);
    if (job.flags != flags_before) std::feraiseexcept(job.flags & ~flags_before);
    if (job.error) std::rethrow_exception(job.error);
    return true;
  }

  // Spare workers leave now, and missing ones start with the next job.
  void resize(int threads) {
    const std::lock_guard lock(mutex_);
    chosen_threads = threads;
    idle_workers_.wake(kMaxThreads);
  }

 private:
  struct Job {
    uint64_t number;
    FunctionRef<void(int64_t)> task;
    std::string_view op;
    Timing timing;
    std::exception_ptr error;
    int64_t failed_task = INT64_MAX;
    std::fenv_t modes{};  // The caller's rounding and flush-to-zero, which are each thread's own.
    std::atomic<int> flags = 0;
  };

  void start_workers() noexcept {
    while (workers_ < num_threads() - 1) {
      ++workers_;
      try {
        std::thread([this] { work(); }).detach();
      } catch (const std::exception&) {  // The system has no more threads, so make do.
        chosen_threads = workers_--;
      }
    }
  }

  bool leave_if_spare() {
    if (workers_ < chosen_threads) return false;
    const std::lock_guard lock(mutex_);
    if (workers_ < chosen_threads) return false;
    --workers_;
    return true;
  }

  void work() {
    uint64_t last_job = 0;
    while (true) {
      idle_workers_.wait_until([&] { return unclaimed_ > 0 || workers_ >= chosen_threads; });
      if (leave_if_spare()) return;
      run_tasks(claim(), [&](int64_t taken) {
        if (std::exchange(last_job, job_->number) != job_->number) std::fesetenv(&job_->modes);
        return std::pair(last_untaken_.fetch_sub(taken), -1);
      });
    }
  }

  // Several at a time while many are left, since each claim takes a cache line from the others.
  [[nodiscard]] int64_t share_of(int64_t left) const {
    return std::max<int64_t>(left / 4 / (workers_ + 1), 1);
  }

  // How many tasks this thread now holds.
  int64_t claim() {
    for (int64_t left = unclaimed_; left > 0;) {
      const int64_t share = share_of(left);
      if (unclaimed_.compare_exchange_weak(left, left - share)) return share;
    }
    return 0;
  }

  // A thread reads the job only while it holds an unfinished task, which keeps the job alive. So
  // the caller need not wait for a worker that wakes late. The caller takes tasks from the front
  // and workers from the back, so that from one kernel to the next, data tends to stay in one
  // cache. `take` gives the first of so many tasks, and the step to the next.
  template <class Take>
  void run_tasks(int64_t held, const Take& take) {
    for (int64_t count = held; count > 0; count = claim()) {
      Job& job = *job_;
      const auto [first, step] = take(count);
      for (int64_t i = 0; i < count; ++i) run_task(job, first + i * step);
      if (unfinished_.fetch_sub(count) == count) caller_.wake(1);
    }
  }

  void run_task(Job& job, int64_t index) noexcept {
    try {
      const Scoped op(current_op, job.op);
      const Scoped timing(kernel_timing, job.timing);
      job.task(index);
      if (const int fresh = std::fetestexcept(kRangeFlags) & ~job.flags) job.flags |= fresh;
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (index > job.failed_task) return;
      job.failed_task = index;
      job.error = std::current_exception();
    }
  }

  alignas(64) std::atomic<int64_t> unclaimed_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<int64_t> last_untaken_ = 0;
  Job* job_ = nullptr;
  alignas(64) std::atomic<bool> busy_ = false;
  uint64_t jobs_ = 0;
  alignas(64) std::atomic<int> workers_ = 0;
  WaitingRoom idle_workers_, caller_;
  std::mutex mutex_;  // For the rare things: a job's error, and a change of size.
};

// Never destroyed, since a static's destructor may run a kernel.
constinit std::atomic<Pool*> current_pool = nullptr;

Pool& pool() {
  Pool* existing = current_pool;
  if (existing != nullptr) return *existing;
  // A forked child has none of the workers, and their locks may be held: it starts afresh.
  static constinit pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] { pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; }); });
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

void parallel_for(int64_t count, FunctionRef<void(int64_t)> task) {
  if (count > 1 && num_threads() > 1 && pool().try_run(count, task)) return;
  for (int64_t i = 0; i < count; ++i) task(i);
}

void set_default_threads(int count) {
  if (!program_chose_threads) pool().resize(default_threads(count));
}

int64_t available_threads() {
  const Pool* started = detail::current_pool;
  return started != nullptr && started->busy() ? 1 : num_threads();
}

}  // namespace detail

void set_num_threads(int count) {
  if (count < 1 || count > detail::kMaxThreads) {
    detail::fail<ValueError>("set_num_threads: {} is not between 1 and {}", count,
                             detail::kMaxThreads);
  }
  detail::program_chose_threads = true;
  detail::pool().resize(count);
}

int num_threads() {
  int count = detail::chosen_threads;
  if (count != 0) return count;
  detail::chosen_threads.compare_exchange_strong(count,
                                                 detail::default_threads(detail::allowed_cores()));
  return detail::chosen_threads;
}

}  // namespace shardgrad
