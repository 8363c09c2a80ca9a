#include "backends/cuda/nccl_ranks.h"

#include <shardgrad/backends/gpu.h>

#include <bit>
#include <map>
#include <numeric>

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

NcclRanks& NcclRanks::of(std::span<const Device> members) {
  std::unique_lock lock(registry().mutex);
  for (NcclRanks* group : registry().groups) {
    if (std::ranges::equal(group->members_, members)) return *group;
  }
  lock.unlock();
  return start(members);
}

NcclRanks& NcclRanks::start(std::span<const Device> members) {
  auto group = std::make_unique<NcclRanks>();
  group->members_.assign(members.begin(), members.end());
  group->processes_ = ProcessGroup::of(members[0]);
  for (int64_t i = 0; i < std::ssize(members); ++i) {
    if (!ProcessGroup::is_local(members[i])) continue;
    group->ranks_.push_back({&Context::of(members[i].index()), i});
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
      for (Rank& rank : ranks_) {
        const OnDevice on(rank.context->index());
        check(
            ncclCommInitRank(&rank.communicator, std::ssize(members_), invitation.id, rank.member),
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

NcclRanks::Marks NcclRanks::issue(std::span<const Use> uses, Call call) {
  // NCCL picks an algorithm by kind and size, and connects for each when it is first used.
  std::set<std::pair<Kind, int>> fresh;
  std::unique_lock lock(registry().mutex);
  check_usable();
  for (const auto& [kind, bytes] : uses) {
    const std::pair<Kind, int> use(kind, std::bit_width(static_cast<uint64_t>(bytes)));
    if (!connected_.contains(use)) fresh.insert(use);
  }
  lock.unlock();  // What follows may wait for a GPU, and so call `watch`.

  // Another process cannot see our faults, and would read a wrong result as if it were right.
  if (ranks_.size() < members_.size()) check_shared_faults();
  if (!fresh.empty()) prepare_to_connect();
  if (processes_ != nullptr) processes_->count_collective(members_);
  std::vector<size_t> all(ranks_.size());
  std::iota(all.begin(), all.end(), 0);
  Marks marks = launch(all, call);
  lock.lock();
  connected_.merge(fresh);
  return marks;
}

NcclRanks::Marks NcclRanks::issue(std::span<const Route> routes, Call call) {
  struct Peer {
    std::vector<Device> ends;
    bool may_connect = false;
  };
  std::map<int, Peer> peers;  // All meet their peers in the order of rank, so none form a cycle.
  std::set<std::pair<int64_t, int64_t>> fresh;
  std::set<int64_t> ends;
  std::unique_lock lock(registry().mutex);
  check_usable();
  for (const auto& [from, to, in, out] : routes) {
    ends.insert({from, to});
    const bool is_fresh = !connected_routes_.contains({from, to});
    if (is_fresh) fresh.emplace(from, to);
    if (in != nullptr && out != nullptr) continue;
    Peer& peer = peers[ProcessGroup::owner(members_[in != nullptr ? to : from])];
    peer = {{members_[from], members_[to]}, peer.may_connect || is_fresh};
  }
  lock.unlock();

  if (!peers.empty()) check_shared_faults();
  std::vector<size_t> involved;
  for (size_t i = 0; i < ranks_.size(); ++i) {
    if (!ends.contains(ranks_[i].member)) continue;
    involved.push_back(i);
    if (!fresh.empty()) reserve_on_host(*ranks_[i].context);
  }
  for (const auto& [rank, peer] : peers) {
    if (peer.may_connect) processes_->first_text("", peer.ends);
  }
  for (const auto& [rank, peer] : peers) processes_->count_collective(peer.ends);
  Marks marks = launch(involved, call);
  lock.lock();
  connected_routes_.merge(fresh);
  return marks;
}

NcclRanks::Marks NcclRanks::launch(std::span<const size_t> involved, Call call) {
  SmallVector<cudaStream_t, 8> streams;
  for (const size_t i : involved) {
    Context& context = *ranks_[i].context;
    Event(context.stream()).precede(context.communication_stream());
    streams.push_back(context.communication_stream().handle);
  }
  std::unique_lock lock(registry().mutex);
  check_usable();
  try {
    in_group([&] {
      for (size_t at = 0; at < involved.size(); ++at) {
        const Rank& rank = ranks_[involved[at]];
        const OnDevice on(rank.context->index());
        call(involved[at], rank.communicator, streams[at]);
      }
    });
  } catch (const std::exception& error) {
    abort_all(error.what());  // NCCL allows nothing else now, and the members are out of step.
    throw;
  }
  lock.unlock();
  Marks marks;
  marks.reserve(involved.size());
  for (const size_t i : involved) {
    marks.push_back({ranks_[i].context, Event(ranks_[i].context->communication_stream())});
  }
  return marks;
}

void NcclRanks::rejoin(const Marks& marks) {
  for (const auto& [context, end] : marks) end.precede(context->stream());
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
