#include "backends/base/spin_lock.h"

#include <pthread.h>

namespace shardgrad::detail {
namespace {

constinit SpinLock list_lock;
constinit ProcessLock* first_lock = nullptr;
constinit bool watching_forks = false;

}  // namespace

void ProcessLock::join_list() {
  // Unlike a static's guard, pthread_once starts again in a child that interrupted it.
  static constinit pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    if (!watching_forks) pthread_atfork(take_all, [] { release_up_to(nullptr); }, start_child);
  });
  const SpinLock::Hold hold(list_lock);
  if (listed_) return;
  next_ = first_lock;
  first_lock = this;
  listed_ = true;
}

// All or none, since a thread that holds one may be waiting for another.
void ProcessLock::take_all() {
  while (true) {
    list_lock.lock();
    ProcessLock* busy = first_lock;
    while (busy != nullptr && busy->lock_.try_lock()) busy = busy->next_;
    if (busy == nullptr) return;
    release_up_to(busy);
    sched_yield();
  }
}

void ProcessLock::release_up_to(const ProcessLock* end) {
  for (ProcessLock* each = first_lock; each != end; each = each->next_) each->unlock();
  list_lock.unlock();
}

void ProcessLock::start_child() {
  watching_forks = true;
  SpinLock::generation_ = static_cast<uint8_t>(SpinLock::generation_ % UINT8_MAX + 1);
  release_up_to(nullptr);
}

}  // namespace shardgrad::detail
