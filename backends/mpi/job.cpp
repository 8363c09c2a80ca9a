#include "backends/mpi/job.h"

#include <shardgrad/backends/detail/mpi_scope.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstring>
#include <thread>

#include "backends/api/deferral.h"
#include "backends/base/fail.h"
#include "backends/mpi/communicator.h"
#include "backends/mpi/cores.h"

namespace shardgrad::detail {
namespace {

// MPI is still running then, but some of its processes may never answer.
constinit std::atomic<bool> a_job_is_unfinished = false;

// MPI's own max and min may lose a NaN.
template <class T, bool IsMax>
void keep_extremes(const T* in, T* out, int count) {
  for (int i = 0; i < count; ++i) {
    if (std::isnan(in[i]) || (IsMax ? in[i] > out[i] : in[i] < out[i])) out[i] = in[i];
  }
}

template <bool IsMax>
void extreme_operation(void* in, void* out, int* count, MPI_Datatype* type) {
  if (*type == MPI_FLOAT) {
    keep_extremes<float, IsMax>(static_cast<float*>(in), static_cast<float*>(out), *count);
  } else {
    keep_extremes<double, IsMax>(static_cast<double*>(in), static_cast<double*>(out), *count);
  }
}

}  // namespace

Job& Job::open() {
  int running = 0;
  int finalized = 0;
  MPI_Initialized(&running);
  MPI_Finalized(&finalized);
  if (finalized != 0) {
    fail<DeviceError>("mpi::Session: MPI has ended, and cannot start again; keep one session");
  }
  if (a_job_is_unfinished)
    fail<DeviceError>("mpi::Session: a process never left an earlier session");
  if (running == 0) {
    int provided = 0;
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided));
  }
  static std::mutex mutex;
  static auto* const jobs = new std::vector<Job*>;
  const std::lock_guard lock(mutex);
  return *jobs->emplace_back(new Job(running == 0));
}

Job::Job(bool started_mpi) : started_mpi_(started_mpi), places_(traffic_.everyone().size()) {
  MPI_Comm world = traffic_.everyone().comm;
  MPI_Comm machine = MPI_COMM_NULL;
  int place = 0;
  check_mpi(MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine));
  check_mpi(MPI_Comm_rank(machine, &place));
  check_mpi(MPI_Allgather(&place, 1, MPI_INT, places_.data(), 1, MPI_INT, world));
  share_cores(machine);
  agree_on_vectors(world);
  check_mpi(MPI_Comm_free(&machine));
  check_mpi(MPI_Op_create(extreme_operation<true>, 1, &float_max_));
  check_mpi(MPI_Op_create(extreme_operation<false>, 1, &float_min_));
  for (MPI_Op op : {float_max_, float_min_}) traffic_.add_handle(MPI_DATATYPE_NULL, op);
}

void Job::close(bool failed) noexcept {
  flush_queue();  // A session may end inside a compiled function, whose collectives need it.
  const auto attempt = [&](FunctionRef<void()> step) {
    try {
      step();
    } catch (...) {
      failed = true;
    }
  };
  for (const Closer& closer : closers_) {
    if (!failed) attempt(closer.finish);
  }
  Traffic::Outcome outcome;
  attempt([&] { outcome = traffic_.leave(failed); });
  failed = outcome.failed;
  for (; !closers_.empty(); closers_.pop_back()) attempt([&] { closers_.back().release(failed); });
  bool has_ended = false;
  attempt([&] { has_ended = traffic_.close(outcome.all_left); });
  if (!has_ended) {
    a_job_is_unfinished = true;
    return;
  }
  checker_.close();
  MPI_Op_free(&float_max_);
  MPI_Op_free(&float_min_);
  if (!started_mpi_) return;
  MPI_Finalize();
  // The launcher kills every process when one exits with an error. So those that know only that
  // another has failed give that one time to print why.
  if (outcome.followed) std::this_thread::sleep_for(std::chrono::seconds(1));
}

MPI_Op Job::operation(Combine combine, DType dtype) const {
  if (combine == Combine::sum) return MPI_SUM;
  if (combine == Combine::prod) return MPI_PROD;
  if (is_floating_point(dtype)) return combine == Combine::max ? float_max_ : float_min_;
  return combine == Combine::max ? MPI_MAX : MPI_MIN;
}

Team& Job::team_of(std::span<const Device> members) {
  std::vector<int> ranks;
  for (const Device member : members) ranks.push_back(owner(member));
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return traffic_.team(ranks);
}

void Job::sum(std::span<uint64_t> numbers, std::span<const Device> members) {
  const auto transfer = std::make_shared<Transfer>();
  transfer->numbers.assign(numbers.begin(), numbers.end());
  traffic_.run(team_of(members), transfer,
               {MpiCall::all_reduce, transfer->numbers.data(), MPI_UINT64_T,
                static_cast<int>(numbers.size()), MPI_SUM});
  std::ranges::copy(transfer->numbers, numbers.begin());
}

std::optional<Disagreement> Job::compare(const CollectiveCall& call,
                                         std::span<const Device> members) {
  // Reports of failures come first. Or the others could pass this check and start to move data,
  // while this process waited in another team, and no one would see the deadlock.
  std::optional<Disagreement> found = checker_.finish();
  if (!found) {
    checker_.start(team_of(members), call);
    found = checker_.finish();
  }
  traffic_.set_last_error({});
  return found;
}

void Job::report_failure(const CollectiveCall& failure, std::span<const Device> members) {
  checker_.start(team_of(members), failure);
  traffic_.set_last_error(failure.text);
  traffic_.advance_in_background();  // The others hear of it, whatever this process does next.
}

void Job::count_collective(std::span<const Device> members) { traffic_.count(team_of(members)); }

std::unique_ptr<Communicator> Job::make_communicator(std::span<const Device> members) {
  return make_mpi_communicator(members);
}

void Job::broadcast_in(Team& team, int root, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const size_t count = std::min<size_t>(bytes.size(), kRoundElements);
    const auto transfer = std::make_shared<Transfer>();
    transfer->bytes.assign(reinterpret_cast<const char*>(bytes.data()), count);
    traffic_.run(team, transfer,
                 {.kind = MpiCall::broadcast,
                  .data = transfer->bytes.data(),
                  .type = MPI_BYTE,
                  .count = static_cast<int>(count),
                  .root = root});
    std::memcpy(bytes.data(), transfer->bytes.data(), count);
    bytes = bytes.subspan(count);
  }
}

void Job::broadcast(std::span<std::byte> bytes, std::span<const Device> members) {
  Team& team = team_of(members);
  broadcast_in(team, team.index_of(owner(members[0])), bytes);
}

std::string Job::first_text(std::string text, std::span<const Device> members) {
  // The least of these numbers tells both who is first and how long its text is.
  constexpr int64_t kLengths = int64_t{1} << 32, kNone = INT64_MAX;
  Team& team = team_of(members);
  const auto transfer = std::make_shared<Transfer>();
  int64_t& first = transfer->number;
  first = text.empty() ? kNone : team.index_of(rank()) * kLengths + std::ssize(text);
  traffic_.run(team, transfer, {MpiCall::all_reduce, &first, MPI_INT64_T, 1, MPI_MIN});
  if (first == kNone) return {};
  text.resize(first % kLengths);
  broadcast_in(team, static_cast<int>(first / kLengths), std::as_writable_bytes(std::span(text)));
  return text;
}

MpiScope::MpiScope() : group_(&Job::open()), earlier_exceptions_(std::uncaught_exceptions()) {}

MpiScope::~MpiScope() {
  static_cast<Job*>(group_)->close(std::uncaught_exceptions() > earlier_exceptions_);
}

int MpiScope::rank() const { return group_->rank(); }
int MpiScope::size() const { return group_->size(); }

}  // namespace shardgrad::detail
