#include "backends/cuda/nccl_ranks.h"

#include <shardgrad/backends/gpu.h>

#include "backends/api/fail.h"
#include "backends/api/process_group.h"

namespace shardgrad::detail::cuda {
namespace {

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

}  // namespace

void check(ncclResult_t status, const char* call) {
  if (status != ncclSuccess) fail<DeviceError>("{} failed: {}", call, ncclGetErrorString(status));
}

NcclRanks& NcclRanks::start(std::span<const Device> members) {
  ProcessGroup* processes = ProcessGroup::of(members[0]);
  // The status travels with the id, so that a failure here leaves no other process waiting.
  struct {
    ncclResult_t status;
    ncclUniqueId id;
  } invitation{};
  if (ProcessGroup::is_local(members[0])) invitation.status = ncclGetUniqueId(&invitation.id);
  if (processes != nullptr) {
    processes->broadcast(std::as_writable_bytes(std::span(&invitation, 1)), members);
  }
  check(invitation.status, "ncclGetUniqueId");

  auto group = std::make_unique<NcclRanks>();
  group->ranks_.reserve(members.size());  // NCCL writes to them as the group ends.
  in_group([&] {
    for (int i = 0; i < std::ssize(members); ++i) {
      if (!ProcessGroup::is_local(members[i])) continue;
      Rank& rank = group->ranks_.emplace_back(Rank{&Context::of(members[i].index()), nullptr});
      const OnDevice on(members[i].index());
      check(ncclCommInitRank(&rank.communicator, std::ssize(members), invitation.id, i),
            "ncclCommInitRank");
    }
  });
  for (const Rank& rank : group->ranks_) rank.context->watch_peers(watch);
  NcclRanks& started = *group.release();
  if (processes != nullptr) processes->on_close([&started] { started.close(); });
  const std::lock_guard lock(registry().mutex);
  registry().groups.push_back(&started);
  return started;
}

void NcclRanks::issue(Call call) {
  const std::lock_guard lock(registry().mutex);
  registry().check_alive();
  if (closed_) fail<DeviceError>("the processes of this mesh have already parted");
  for (const Rank& rank : ranks_) {
    Event(rank.context->stream()).precede(rank.context->communication_stream());
  }
  in_group([&] {
    for (size_t i = 0; i < ranks_.size(); ++i) {
      const OnDevice on(ranks_[i].context->index());
      call(i, ranks_[i].communicator, ranks_[i].context->communication_stream().handle);
    }
  });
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

void NcclRanks::watch(bool overdue) {
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  all.check_alive();
  if (overdue) {
    all.failure = detail::format("one did not end within {} seconds, so a peer may be dead",
                                 gpu_collective_timeout());
  }
  for (const NcclRanks* group : all.groups) {
    for (const Rank& rank : group->ranks_) {
      ncclResult_t status = ncclSuccess;
      check(ncclCommGetAsyncError(rank.communicator, &status), "ncclCommGetAsyncError");
      if (status != ncclSuccess && status != ncclInProgress) {
        all.failure = ncclGetErrorString(status);
      }
    }
  }
  if (all.failure.empty()) return;
  for (NcclRanks* group : std::exchange(all.groups, {})) {
    group->closed_ = true;
    // The first failure is the one to report, whatever comes of this.
    for (const Rank& rank : group->ranks_) ncclCommAbort(rank.communicator);
  }
  all.check_alive();
}

void NcclRanks::close() {
  Registry& all = registry();
  if (const std::lock_guard lock(all.mutex); closed_) return;
  for (const Rank& rank : ranks_) rank.context->drain();
  const std::lock_guard lock(all.mutex);
  closed_ = true;
  std::erase(all.groups, this);
  for (const Rank& rank : ranks_) check(ncclCommDestroy(rank.communicator), "ncclCommDestroy");
}

}  // namespace shardgrad::detail::cuda
