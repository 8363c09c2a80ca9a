#include "framework/context/background_job.h"

#include <unistd.h>

#include <exception>
#include <system_error>
#include <thread>

#include "framework/context/thread_state.h"

namespace shardgrad::detail {

struct BackgroundJob::State {
  pid_t process = getpid();
  std::exception_ptr error;
  std::thread thread;
};

BackgroundJob::BackgroundJob(std::function<void()> work) : state_(std::make_unique<State>()) {
  try {
    state_->thread =
        std::thread([state = state_.get(), modes = thread_state.modes, work = std::move(work)] {
          thread_state.modes = modes;
          try {
            work();
          } catch (...) {
            state->error = std::current_exception();
          }
        });
  } catch (const std::system_error&) {
    state_.reset();
  }
}

BackgroundJob::~BackgroundJob() { join(); }

bool BackgroundJob::join() {
  // A fork has no such thread, and could neither join it nor destroy its handle.
  if (state_ && state_->process != getpid())
    static_cast<void>(state_.release());  // NOLINT(bugprone-unused-return-value)
  if (state_ && state_->thread.joinable()) state_->thread.join();
  return state_ != nullptr;
}

bool BackgroundJob::finish() {
  if (!join()) return false;
  if (state_->error) std::rethrow_exception(state_->error);
  return true;
}

}  // namespace shardgrad::detail
