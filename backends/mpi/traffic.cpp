#include "backends/mpi/traffic.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <numeric>

#include "backends/api/fail.h"

namespace shardgrad::detail {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kFarewellTag = 1, kNewTeamTag = 2;
constexpr std::chrono::microseconds kBusyWait = 2ms, kNap = 50us, kBackgroundNap = 500us;
constexpr std::chrono::seconds kWaitAfterFailure = 2s;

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

Team& Traffic::team(const std::vector<int>& ranks) {
  const std::lock_guard lock(mutex_);
  check_open();
  if (const auto found = teams_.find(ranks); found != teams_.end()) return found->second;
  Team team{.ranks = ranks};
  MPI_Group all = MPI_GROUP_NULL;
  MPI_Group some = MPI_GROUP_NULL;
  check_mpi(MPI_Comm_group(everyone_->comm, &all));
  check_mpi(MPI_Group_incl(all, team.size(), ranks.data(), &some));
  check_mpi(MPI_Comm_create_group(everyone_->comm, some, kNewTeamTag, &team.comm));
  check_mpi(MPI_Comm_set_errhandler(team.comm, MPI_ERRORS_RETURN));
  MPI_Group_free(&some);
  MPI_Group_free(&all);
  return teams_.emplace(ranks, team).first->second;
}

void Traffic::start(Team& team, const std::shared_ptr<Transfer>& transfer, Start call) {
  const std::lock_guard lock(mutex_);
  check_open();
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

std::string Traffic::describe(int rank, const Farewell& farewell) const {
  return format("process {} {} while process {} waited for it", rank,
                farewell.failed != 0 ? "failed" : "ended its mpi::Session", rank_);
}

void Traffic::count(Team& team) {
  const std::lock_guard lock(mutex_);
  ++team.started;
}

std::string Traffic::lost_peer() {
  const std::lock_guard lock(mutex_);
  check_open();
  // Any thread may wait for a GPU, but MPI may have been started for one alone.
  if (may_use_thread_ || std::this_thread::get_id() == opener_) hear_farewells();
  for (const auto& [rank, farewell] : heard_) {
    // One that fails aborts even the collectives that it has started.
    if (farewell.failed != 0 || farewell.finished < started_with(rank)) {
      return describe(rank, farewell);
    }
  }
  return {};
}

void Traffic::wait(const Transfer& transfer) {
  wait_until([&] {
    const std::lock_guard lock(mutex_);
    check_open();
    advance();
    if (transfer.done_) return true;
    hear_farewells();
    for (const auto& [rank, farewell] : heard_) {
      // One that merely finished first has done its part.
      if (farewell.finished < started_with(rank)) fail<DeviceError>("{}", describe(rank, farewell));
    }
    return false;
  });
  check_mpi(transfer.status_);
}

bool Traffic::leave(bool failed) {
  stop_thread();
  check_open();
  try {
    while (!failed && !pending_.empty()) wait(*std::shared_ptr(pending_.front()));
  } catch (const DeviceError&) {
    failed = true;
  }

  const std::lock_guard lock(mutex_);
  said_.resize(everyone_->size());
  std::vector<MPI_Request> sends(said_.size(), MPI_REQUEST_NULL);
  for (const int rank : everyone_->ranks) {
    if (rank == rank_) continue;
    const auto unfinished = std::ranges::count_if(pending_, [&](const auto& transfer) {
      return transfer->team_->index_of(rank) < transfer->team_->size();
    });
    said_[rank] = {failed ? 1 : 0, started_with(rank) - unfinished};
    check_mpi(MPI_Isend(&said_[rank], sizeof(Farewell), MPI_BYTE, rank, kFarewellTag,
                        everyone_->comm, &sends[rank]));
  }

  Clock::time_point deadline = Clock::time_point::max();
  wait_until([&] {
    hear_farewells();
    for (const auto& [rank, farewell] : heard_) failed = failed || farewell.failed != 0;
    if (failed) deadline = std::min(deadline, Clock::now() + kWaitAfterFailure);
    int sent = 0;
    check_mpi(MPI_Testall(everyone_->size(), sends.data(), &sent, MPI_STATUSES_IGNORE));
    return (sent != 0 && heard_.size() + 1 == said_.size()) || Clock::now() > deadline;
  });
  if (!failed) heard_.clear();  // All are still here for whatever runs as the job closes.
  return !failed;
}

void Traffic::close(bool in_good_order) {
  stop_thread();
  const std::lock_guard lock(mutex_);
  is_open_ = false;
  if (!in_good_order) return;
  for (auto& [ranks, team] : teams_) MPI_Comm_free(&team.comm);
}

}  // namespace shardgrad::detail
