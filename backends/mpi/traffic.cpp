#include "backends/mpi/traffic.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <numeric>

#include "backends/api/fail.h"
#include "backends/api/process_group.h"

namespace shardgrad::detail {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kFarewellTag = 1, kNewTeamTag = 2;
constexpr std::chrono::microseconds kBusyWait = 2ms, kNap = 50us, kBackgroundNap = 500us;
constexpr std::chrono::seconds kWaitAfterFailure = 5s, kWaitToClose = 1s;

// A short wait must not add latency, and a long one must not take a core from those who work.
void wait_until(FunctionRef<bool()> ready) {
  const Clock::time_point start = Clock::now();
  while (!ready()) {
    if (Clock::now() - start < kBusyWait) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kNap);
    }
  }
}

}  // namespace

void check_mpi(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail<DeviceError>("MPI failed: {}", std::string_view(text.data(), length));
}

int Team::index_of(int rank) const {
  const auto found = std::ranges::lower_bound(ranks, rank);
  return found != ranks.end() && *found == rank ? static_cast<int>(found - ranks.begin()) : size();
}

Parts::Parts(std::vector<int> sizes) : counts(std::move(sizes)), offsets(counts.size()) {
  std::exclusive_scan(counts.begin(), counts.end(), offsets.begin(), 0);
}

Traffic::Traffic(MPI_Comm world) {
  Team all;
  check_mpi(MPI_Comm_dup(world, &all.comm));
  check_mpi(MPI_Comm_set_errhandler(all.comm, MPI_ERRORS_RETURN));
  check_mpi(MPI_Comm_dup(all.comm, &all.check_comm));
  int size = 0;
  int threading = 0;
  check_mpi(MPI_Comm_size(all.comm, &size));
  check_mpi(MPI_Comm_rank(all.comm, &rank_));
  check_mpi(MPI_Query_thread(&threading));
  may_use_thread_ = threading == MPI_THREAD_MULTIPLE;
  all.ranks.resize(size);
  std::iota(all.ranks.begin(), all.ranks.end(), 0);
  everyone_ = &teams_.emplace(all.ranks, all).first->second;
}

void Traffic::check_open() const {
  int finalized = 0;
  if (is_open_) MPI_Finalized(&finalized);
  if (!is_open_ || finalized != 0) {
    fail<DeviceError>("the mesh's processes cannot communicate: {} has ended",
                      is_open_ ? "MPI" : "its mpi::Session");
  }
}

void Traffic::check_in_step() const {
  check_open();
  if (abandoned_) fail<DeviceError>("the processes are out of step since this: {}", last_error_);
}

Team& Traffic::team(const std::vector<int>& ranks) {
  const std::lock_guard lock(mutex_);
  check_in_step();
  if (const auto found = teams_.find(ranks); found != teams_.end()) return found->second;
  Team team{.ranks = ranks};
  MPI_Group all = MPI_GROUP_NULL;
  MPI_Group some = MPI_GROUP_NULL;
  check_mpi(MPI_Comm_group(everyone_->comm, &all));
  check_mpi(MPI_Group_incl(all, team.size(), ranks.data(), &some));
  check_mpi(MPI_Comm_create_group(everyone_->comm, some, kNewTeamTag, &team.comm));
  check_mpi(MPI_Comm_set_errhandler(team.comm, MPI_ERRORS_RETURN));
  check_mpi(MPI_Comm_dup(team.comm, &team.check_comm));
  MPI_Group_free(&some);
  MPI_Group_free(&all);
  return teams_.emplace(ranks, team).first->second;
}

void Traffic::start(Team& team, const std::shared_ptr<Transfer>& transfer, Start call) {
  const std::lock_guard lock(mutex_);
  check_in_step();
  advance();  // Without the thread, this is when earlier ones get on.
  pending_.reserve(pending_.size() + 1);
  check_mpi(call(team.comm, &transfer->request_));
  transfer->team_ = &team;
  ++team.started;
  pending_.push_back(transfer);
}

void Traffic::advance() {
  std::erase_if(pending_, [](const std::shared_ptr<Transfer>& transfer) {
    int done = 0;
    transfer->status_ = MPI_Test(&transfer->request_, &done, MPI_STATUS_IGNORE);
    return transfer->done_ = done != 0 || transfer->status_ != MPI_SUCCESS;
  });
  if (pending_.empty()) thread_has_work_ = false;
}

void Traffic::advance_in_background() {
  const std::lock_guard lock(mutex_);
  if (!may_use_thread_) return;
  thread_has_work_ = true;
  if (thread_.joinable()) return work_.notify_one();
  thread_ = std::thread([this] {
    std::unique_lock held(mutex_);
    while (true) {
      work_.wait(held, [&] { return thread_has_work_ || !may_use_thread_; });
      if (work_.wait_for(held, kBackgroundNap, [&] { return !may_use_thread_; })) return;
      advance();
    }
  });
}

void Traffic::stop_thread() {
  {
    const std::lock_guard lock(mutex_);
    may_use_thread_ = false;
  }
  work_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Traffic::say_farewell(bool failed, bool left) {
  for (const int rank : everyone_->ranks) {
    if (rank == rank_) continue;
    const auto unfinished = std::ranges::count_if(pending_, [&](const auto& transfer) {
      return transfer->team_->index_of(rank) < transfer->team_->size();
    });
    Farewell& farewell = said_.emplace_back(Farewell{
        failed ? 1 : 0, left ? 1 : 0, started_with(rank) - unfinished, everyone_->checks, {}});
    last_error_.copy(farewell.cause.data(), farewell.cause.size() - 1);
    check_mpi(MPI_Isend(&farewell, sizeof(Farewell), MPI_BYTE, rank, kFarewellTag, everyone_->comm,
                        &sends_.emplace_back(MPI_REQUEST_NULL)));
  }
}

void Traffic::hear_farewells() {
  while (true) {
    int arrived = 0;
    MPI_Status from;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, kFarewellTag, everyone_->comm, &arrived, &from));
    if (arrived == 0) return;
    check_mpi(MPI_Recv(&heard_[from.MPI_SOURCE], sizeof(Farewell), MPI_BYTE, from.MPI_SOURCE,
                       kFarewellTag, everyone_->comm, MPI_STATUS_IGNORE));
  }
}

int64_t Traffic::started_with(int rank) const {
  int64_t count = 0;
  for (const auto& [ranks, team] : teams_) {
    if (team.index_of(rank) < team.size()) count += team.started;
  }
  return count;
}

std::string Traffic::describe(int rank, const Farewell& farewell,
                              const std::string& purpose) const {
  const std::string text = format("process {} {} while process {} waited for it{}{}", rank,
                                  farewell.failed != 0 ? "failed" : "ended its mpi::Session", rank_,
                                  purpose.empty() ? "" : " in ", purpose);
  if (farewell.cause[0] != 0) return format("{}. Its error: {}", text, farewell.cause.data());
  return farewell.failed != 0 ? text : format("{}. {}", text, kSameCallsAdvice);
}

void Traffic::count(Team& team) {
  const std::lock_guard lock(mutex_);
  ++team.started;
}

std::string Traffic::lost_peer() {
  const std::lock_guard lock(mutex_);
  check_open();
  if (abandoned_) return last_error_;
  // Any thread may wait for a GPU, but MPI may have been started for one alone.
  if (may_use_thread_ || std::this_thread::get_id() == opener_) hear_farewells();
  for (const auto& [rank, farewell] : heard_) {
    // One that fails aborts even the collectives that it has started.
    if (farewell.failed != 0 || farewell.finished < started_with(rank)) {
      return describe(rank, farewell, {});
    }
  }
  return {};
}

void Traffic::wait(const Transfer& transfer) {
  std::string lost;
  wait_until([&] {
    const std::lock_guard lock(mutex_);
    check_in_step();
    advance();
    if (transfer.done_) return true;
    hear_farewells();
    // One that merely finished first has done its part.
    const auto missing = std::ranges::find_if(heard_, [&](const auto& entry) {
      return entry.second.finished < started_with(entry.first);
    });
    if (missing != heard_.end()) lost = describe(missing->first, missing->second, transfer.purpose);
    return !lost.empty();
  });
  if (lost.empty()) return check_mpi(transfer.status_);
  abandon(lost);
  fail<DeviceError>("{}", lost);
}

void Traffic::set_last_error(const std::string& error) {
  const std::lock_guard lock(mutex_);
  if (!abandoned_) last_error_ = error;
}

void Traffic::abandon(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  check_open();
  if (std::exchange(abandoned_, true)) return;
  last_error_ = cause;
  say_farewell(true, false);
}

Traffic::Outcome Traffic::leave(bool failed) {
  stop_thread();
  check_open();
  try {
    while (!failed && !pending_.empty()) wait(*std::shared_ptr(pending_.front()));
  } catch (const DeviceError&) {
    failed = true;
  }

  const std::lock_guard lock(mutex_);
  Outcome outcome{.failed = failed || abandoned_, .most_checks = everyone_->checks};
  say_farewell(outcome.failed, true);
  Clock::time_point deadline = Clock::time_point::max();
  wait_until([&] {
    advance();
    hear_farewells();
    int left = 1;
    for (const auto& [rank, farewell] : heard_) {
      left += farewell.left;
      outcome.failed = outcome.failed || farewell.failed != 0;
      outcome.most_checks = std::max(outcome.most_checks, farewell.checks);
    }
    if (outcome.failed) deadline = std::min(deadline, Clock::now() + kWaitAfterFailure);
    int sent = 0;
    check_mpi(
        MPI_Testall(static_cast<int>(sends_.size()), sends_.data(), &sent, MPI_STATUSES_IGNORE));
    outcome.all_left = sent != 0 && left == everyone_->size();
    return outcome.all_left || Clock::now() > deadline;
  });
  if (outcome.all_left) {  // All are still here for whatever runs as the job closes.
    heard_.clear();
    abandoned_ = false;
  }
  return outcome;
}

void Traffic::close(bool all_left) {
  stop_thread();
  const std::lock_guard lock(mutex_);
  is_open_ = false;
  if (!all_left) return;
  // One that a process never started cannot end, and MPI cannot cancel it.
  const Clock::time_point deadline = Clock::now() + kWaitToClose;
  wait_until([&] {
    advance();
    return pending_.empty() || Clock::now() > deadline;
  });
  if (!pending_.empty()) return;
  for (auto& [ranks, team] : teams_) {
    MPI_Comm_free(&team.comm);
    MPI_Comm_free(&team.check_comm);
  }
}

}  // namespace shardgrad::detail
