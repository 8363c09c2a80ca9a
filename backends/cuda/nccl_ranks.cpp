#include "backends/cuda/nccl_ranks.h"

#include <shardgrad/backends/gpu.h>

#include <bit>

#include "backends/api/process_group.h"
#include "backends/base/fail.h"

namespace shardgrad::detail::cuda {
namespace {

// A generous guess at what NCCL may take on a GPU as it connects.
constexpr size_t kRoomForNccl = size_t{1} << 30;

// Groups share streams, so when one is stuck all are, and all are given up together.
struct Registry {
  std::mutex mutex;  // Also keeps threads from issuing collectives in different orders.
  std::vector<NcclRanks*> groups;
  std::string failure;

  void check_alive() const {
    if (!failure.empty()) fail<DeviceError>("NCCL's collectives were aborted: {}", failure);
  }
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

// One thread may drive several GPUs only inside a group, which must be closed whatever happens.
void in_group(FunctionRef<void()> calls) {
  check(ncclGroupStart(), "ncclGroupStart");
  try {
    calls();
  } catch (...) {
    ncclGroupEnd();
    throw;
  }
  check(ncclGroupEnd(), "ncclGroupEnd");
}

// Each abort waits for its GPU, which another communicator's stuck kernel may hold. In a group, all
// kernels are told to stop before any abort waits. The first failure is the one to report, whatever
// comes of these calls.
void abort_together(const std::vector<ncclComm_t>& communicators) {
  ncclGroupStart();
  for (ncclComm_t communicator : communicators) {
    if (communicator != nullptr) ncclCommAbort(communicator);
  }
  ncclGroupEnd();
}

// The code alone says little: two processes on one GPU are an "invalid usage".
std::string describe(ncclResult_t status) {
  const std::string_view last = ncclGetLastError(nullptr);
  if (last.empty()) return ncclGetErrorString(status);
  return detail::format("{}; NCCL's last message is: {}", ncclGetErrorString(status), last);
}

// NCCL allocates outside our pool, and cannot try again if that fails.
void reserve_on_host(Context& context) {
  const OnDevice on(context.index());
  size_t free = 0, total = 0;
  cuda::check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  if (free < kRoomForNccl) context.device().release_cache();
}

}  // namespace

void check(ncclResult_t status, const char* call) {
  if (status != ncclSuccess) fail<DeviceError>("{} failed: {}", call, describe(status));
}

NcclRanks& NcclRanks::start(std::span<const Device> members) {
  auto group = std::make_unique<NcclRanks>();
  group->members_.assign(members.begin(), members.end());
  group->processes_ = ProcessGroup::of(members[0]);
  for (const Device member : members) {
    if (!ProcessGroup::is_local(member)) continue;
    group->ranks_.push_back({&Context::of(member.index()), nullptr});
  }
  group->drain();  // Joining, and the abort after a failure, wait for the GPUs with no deadline.
  group->prepare_to_connect();
  group->join();

  NcclRanks& started = *group.release();
  for (const Rank& rank : started.ranks_) rank.context->watch_peers(watch);
  if (started.processes_ != nullptr) {
    started.processes_->on_close([&started] { started.drain(); },
                                 [&started](bool failed) { started.release(failed); });
  }
  const std::lock_guard lock(registry().mutex);
  registry().groups.push_back(&started);
  return started;
}

void NcclRanks::join() {
  // The status travels with the id, so that a failure here leaves no other process waiting.
  struct {
    ncclResult_t status;
    ncclUniqueId id;
  } invitation{};
  if (ProcessGroup::is_local(members_[0])) invitation.status = ncclGetUniqueId(&invitation.id);
  if (processes_ != nullptr) {
    processes_->broadcast(std::as_writable_bytes(std::span(&invitation, 1)), members_);
  }
  check(invitation.status, "ncclGetUniqueId");

  try {
    in_group([&] {
      auto rank = ranks_.begin();
      for (int i = 0; i < std::ssize(members_); ++i) {
        if (!ProcessGroup::is_local(members_[i])) continue;
        const OnDevice on(members_[i].index());
        check(ncclCommInitRank(&rank++->communicator, std::ssize(members_), invitation.id, i),
              "ncclCommInitRank");
      }
    });
  } catch (const Error&) {
    std::vector<ncclComm_t> begun;
    begun.reserve(ranks_.size());
    for (const Rank& rank : ranks_) begun.push_back(rank.communicator);
    abort_together(begun);
    throw;
  }
}

// As NCCL connects, it allocates, and blocks until every member has come. So the processes meet
// first, in a way that notices one that has left.
void NcclRanks::prepare_to_connect() {
  for (const Rank& rank : ranks_) reserve_on_host(*rank.context);
  if (processes_ != nullptr) processes_->first_text("", members_);
}

void NcclRanks::issue(Kind kind, int64_t bytes, Call call) {
  // NCCL picks an algorithm by kind and size, and connects for each when it is first used.
  const std::pair<Kind, int> use(kind, std::bit_width(static_cast<uint64_t>(bytes)));
  std::unique_lock lock(registry().mutex);
  check_usable();
  const bool may_connect = !connected_.contains(use);
  lock.unlock();  // What follows may wait for a GPU, and so call `watch`.

  // Another process cannot see our faults, and would read a wrong result as if it were right.
  if (ranks_.size() < members_.size()) check_shared_faults();
  if (may_connect) prepare_to_connect();
  SmallVector<cudaStream_t, 8> streams;
  for (const Rank& rank : ranks_) {
    Event(rank.context->stream()).precede(rank.context->communication_stream());
    streams.push_back(rank.context->communication_stream().handle);
  }
  if (processes_ != nullptr) processes_->count_collective(members_);

  lock.lock();
  check_usable();
  connected_.insert(use);
  try {
    in_group([&] {
      for (size_t i = 0; i < ranks_.size(); ++i) {
        const OnDevice on(ranks_[i].context->index());
        call(i, ranks_[i].communicator, streams[i]);
      }
    });
  } catch (const std::exception& error) {
    abort_all(error.what());  // NCCL allows nothing else now, and the members are out of step.
    throw;
  }
}

std::vector<Event> NcclRanks::mark() const {
  std::vector<Event> marks;
  marks.reserve(ranks_.size());
  for (const Rank& rank : ranks_) marks.emplace_back(rank.context->communication_stream());
  return marks;
}

void NcclRanks::rejoin(const std::vector<Event>& marks) const {
  for (size_t i = 0; i < marks.size(); ++i) marks[i].precede(ranks_[i].context->stream());
}

void NcclRanks::check_usable() const {
  registry().check_alive();
  if (closed_) fail<DeviceError>("the processes of this mesh have already parted");
}

std::string NcclRanks::find_failure() const {
  if (processes_ != nullptr) {
    if (std::string lost = processes_->lost_peer(); !lost.empty()) return lost;
  }
  for (const Rank& rank : ranks_) {
    ncclResult_t status = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(rank.communicator, &status);
    if (asked != ncclSuccess) return describe(asked);
    if (status != ncclSuccess && status != ncclInProgress) return describe(status);
  }
  return {};
}

void NcclRanks::watch(bool overdue) {
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  all.check_alive();
  std::string failure;
  for (const NcclRanks* group : all.groups) {
    if (failure.empty()) failure = group->find_failure();
  }
  if (failure.empty() && overdue) {
    failure = detail::format("one did not end within {} seconds, so a peer may be dead",
                             gpu_collective_timeout());
  }
  if (!failure.empty()) abort_all(std::move(failure));
  all.check_alive();
}

void NcclRanks::abort_all(std::string cause) {
  registry().failure = std::move(cause);
  std::vector<ncclComm_t> communicators;
  for (NcclRanks* group : std::exchange(registry().groups, {})) {
    group->closed_ = true;
    for (const Rank& rank : group->ranks_) communicators.push_back(rank.communicator);
  }
  abort_together(communicators);
}

void NcclRanks::drain() {
  for (const Rank& rank : ranks_) rank.context->drain();
}

void NcclRanks::release(bool failed) {
  const std::lock_guard lock(registry().mutex);
  if (closed_) return;
  if (failed) return abort_all("a process of the mpi::Session failed");
  closed_ = true;
  std::erase(registry().groups, this);
  for (const Rank& rank : ranks_) check(ncclCommDestroy(rank.communicator), "ncclCommDestroy");
}

}  // namespace shardgrad::detail::cuda
