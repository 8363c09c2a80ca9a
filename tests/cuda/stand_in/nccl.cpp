// NCCL's calls, and the life of a communicator. Among the devices of one process, driven by one
// thread, calls are matched when their group ends, and run as one piece of work on all of their
// streams. Between processes, each rank's part is work of its own.
#include <nccl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tests/cuda/stand_in/machine.h"
#include "tests/cuda/stand_in/nccl_link.h"

namespace stand_in {
namespace {

/// What a process's ranks of a communicator share.
struct Clique {
  LinkAddress address;
  int size;
  std::array<int, kDevices> device_of_rank{};
  Devices devices = 0;
  unsigned ranks = 0;                    // Those in this process, one bit each.
  std::shared_ptr<Link> link = nullptr;  // Null if that is all of them.
  unsigned connected = 0;                // The kinds of request so far, one bit each.
  std::array<int64_t, kDevices> held{};  // Bytes, by rank.
  bool failed = false, aborted = false;

  [[nodiscard]] bool has(int rank) const { return (ranks & only(rank)) != 0; }
};

}  // namespace
}  // namespace stand_in

struct ncclComm {
  std::shared_ptr<stand_in::Clique> clique;
  int rank, device;
};

namespace stand_in {
namespace {

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;  // A failure spoils the whole group: none of it runs.
  std::vector<std::shared_ptr<Clique>> forming;
  std::vector<std::pair<std::shared_ptr<Clique>, RequestsByRank>> requests;
  Devices freeing = 0;
};
thread_local Group group;
std::array<Peer, kDevices> peers{};

std::string& last_message() {
  static auto* message = new std::string;
  return *message;
}

ncclResult_t complain(ncclResult_t error, std::string message) {
  last_message() = std::move(message);
  return error;
}

ncclResult_t fail_as_asked() { return complain(ncclSystemError, "a test asked for this"); }

bool any_peer_is(Peer state, Devices devices) {
  for (int device = 0; device < kDevices; ++device) {
    if ((devices & only(device)) != 0 && peers[device] == state) return true;
  }
  return false;
}

ncclResult_t form(Clique& clique) {
  const bool is_whole = clique.ranks == only(clique.size) - 1;
  if (!is_whole) {
    clique.link = std::make_shared<Link>(clique.address, clique.size);
    for (int rank = 0; rank < clique.size; ++rank) {
      if (clique.has(rank)) clique.link->set_device(rank, clique.device_of_rank[rank]);
    }
    clique.link->meet(clique.ranks);
  }
  clique.address.close();
  Devices taken = 0;
  for (int rank = 0; rank < clique.size; ++rank) {
    const int device = is_whole ? clique.device_of_rank[rank] : clique.link->device(rank);
    if ((taken & only(device)) != 0) {
      return complain(ncclInvalidUsage, "two ranks are on GPU " + std::to_string(device));
    }
    taken |= only(device);
  }
  return ncclSuccess;
}

// The first request of each kind allocates. If it is a collective, it waits for the other hosts.
ncclResult_t connect(Clique& clique, const Request& request) {
  const unsigned kind = only(static_cast<int>(request.peer < 0 ? request.kind : Kind::send));
  if ((clique.connected & kind) != 0) return ncclSuccess;
  clique.connected |= kind;
  for (int rank = 0; rank < clique.size; ++rank) {
    if (!clique.has(rank)) continue;
    if (!reserve(clique.device_of_rank[rank], kNcclBufferBytes)) {
      return complain(ncclUnhandledCudaError, "out of memory for a connection's buffers");
    }
    clique.held[rank] += kNcclBufferBytes;
  }
  if (clique.link != nullptr && request.peer < 0) clique.link->meet(clique.ranks);
  return ncclSuccess;
}

void submit_together(const std::shared_ptr<Clique>& clique, const RequestsByRank& ranks) {
  std::vector<cudaStream_t> streams;
  Devices devices = 0;
  for (const auto& requests : ranks) {
    for (const Request& request : requests) {
      if (std::ranges::count(streams, request.stream) == 0) streams.push_back(request.stream);
      devices |= only(device_of_stream(request.stream));
    }
  }
  const auto run_all = [clique, matches = match_up(ranks)] {
    if (clique->aborted) return;
    for (const Match& match : matches) run(match);
  };
  const auto can_run = [clique, devices] {
    return clique->aborted ||
           !(any_peer_is(Peer::silent, devices) || any_peer_is(Peer::crashed, devices));
  };
  enqueue(streams, {devices, run_all, can_run});
}

void submit_apart(const std::shared_ptr<Clique>& clique, const RequestsByRank& ranks) {
  for (int rank = 0; rank < clique->size; ++rank) {
    if (ranks[rank].empty()) continue;
    cudaStream_t stream = ranks[rank][0].stream;
    require(std::ranges::count(ranks[rank], stream, &Request::stream) == std::ssize(ranks[rank]),
            "between processes, the stand-in takes one stream for each rank of a group");
    const auto exchange = std::make_shared<Link::Exchange>(clique->link, rank, ranks[rank]);
    const auto finish = [=] {
      if (!clique->aborted) exchange->write_results();
    };
    const auto can_finish = [=] { return clique->aborted || exchange->advance(); };
    enqueue(stream, {only(clique->device_of_rank[rank]), finish, can_finish});
    await_elsewhere(stream);
  }
}

ncclResult_t carry_out(const Group& ended) {
  require(ended.forming.empty() || ended.requests.empty(),
          "a group both makes communicators and uses them");
  for (int device = 0; device < kDevices; ++device) {
    if ((ended.freeing & only(device)) != 0) wait_for(device);  // As cudaFree does.
  }
  if (ended.error != ncclSuccess) return ended.error;
  for (const auto& clique : ended.forming) {
    if (const ncclResult_t error = form(*clique); error != ncclSuccess) return error;
  }
  for (const auto& [clique, ranks] : ended.requests) {
    for (const auto& requests : ranks) {
      for (const Request& request : requests) {
        if (const ncclResult_t error = connect(*clique, request); error != ncclSuccess)
          return error;
      }
    }
    (clique->link == nullptr ? submit_together : submit_apart)(clique, ranks);
  }
  return ncclSuccess;
}

// Ends a call. Unless a group is still open, this acts on all that has been asked for.
ncclResult_t flush(const Call& call) {
  const ncclResult_t own = call.fails() ? fail_as_asked() : ncclSuccess;
  if (own != ncclSuccess) group.error = own;
  if (group.depth > 0) return own;
  const Group ended = std::exchange(group, {});
  const ncclResult_t result = carry_out(ended);
  for (const auto& clique : ended.forming) clique->failed = result != ncclSuccess;
  for (const auto& [clique, ranks] : ended.requests) clique->failed = result != ncclSuccess;
  return result;
}

Clique& live(ncclComm_t comm) {
  require(comm != nullptr && comm->clique != nullptr, "the communicator does not exist");
  return *comm->clique;
}

ncclResult_t ask(const Call& call, ncclComm_t comm, const Request& request) {
  const Clique& clique = live(comm);
  require(!clique.failed, "after an error, a communicator can only be aborted");
  require(device_of_stream(request.stream) == comm->device, "the stream is another device's");
  const bool direct = request.kind == Kind::send || request.kind == Kind::receive;
  require(!direct || (request.peer >= 0 && request.peer < clique.size), "no such peer");
  check_buffers(request, comm->device, comm->rank, clique.size);
  auto found = std::ranges::find_if(group.requests,
                                    [&](const auto& entry) { return entry.first == comm->clique; });
  if (found == group.requests.end()) {
    found = group.requests.emplace(found, comm->clique, RequestsByRank(clique.size));
  }
  found->second[comm->rank].push_back(request);
  return flush(call);
}

// An abort stops the communicator's kernels at once. The wait for its device comes as the group
// ends. The handle's memory stays, so that a later use can be told.
ncclResult_t retire(const Call& call, ncclComm_t comm, bool abort) {
  static auto* retired = new std::vector<ncclComm_t>;
  if (comm == nullptr) return ncclSuccess;
  Clique& clique = live(comm);
  require(abort || !clique.failed, "after an error, a communicator can only be aborted");
  clique.aborted |= abort;
  reserve(comm->device, -clique.held[comm->rank]);
  group.freeing |= only(comm->device);
  comm->clique = nullptr;
  retired->push_back(comm);
  return flush(call);
}

}  // namespace

void set_peer(int device, Peer state) {
  const Call call(__func__);
  peers.at(device) = state;
}

}  // namespace stand_in

using namespace stand_in;

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  const Call call(__func__);
  if (call.fails()) return fail_as_asked();
  const LinkAddress address = LinkAddress::create();
  *uniqueId = {};
  std::memcpy(uniqueId->internal, &address, sizeof address);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  const Call call(__func__);
  *comm = nullptr;
  if (call.fails()) return flush(call);
  LinkAddress address{};
  std::memcpy(&address, commId.internal, sizeof address);
  require(address.process != 0, "the id is not from ncclGetUniqueId");
  require(rank >= 0 && rank < nranks && nranks <= kDevices, "no such rank");
  auto found = std::ranges::find(group.forming, address, &Clique::address);
  if (found == group.forming.end()) {
    found = group.forming.insert(found, std::make_shared<Clique>(Clique{address, nranks}));
  }
  Clique& clique = **found;
  require(clique.size == nranks && !clique.has(rank), "the ranks disagree");
  require((clique.devices & only(current_device())) == 0, "two ranks share a device");
  clique.ranks |= only(rank);
  clique.devices |= only(current_device());
  clique.device_of_rank[rank] = current_device();
  *comm = new ncclComm{*found, rank, current_device()};
  return flush(call);
}

ncclResult_t ncclGroupStart() {
  const Call call(__func__);
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Call call(__func__);
  require(group.depth-- > 0, "no group is open");
  return flush(call);
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return ask(Call(__func__), comm,
             {Kind::all_reduce, sendbuff, recvbuff, count, datatype, stream, op});
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return ask(Call(__func__), comm,
             {Kind::all_gather, sendbuff, recvbuff, sendcount, datatype, stream});
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return ask(Call(__func__), comm,
             {Kind::reduce_scatter, sendbuff, recvbuff, recvcount, datatype, stream, op});
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return ask(Call(__func__), comm,
             {Kind::send, sendbuff, nullptr, count, datatype, stream, ncclSum, peer});
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return ask(Call(__func__), comm,
             {Kind::receive, nullptr, recvbuff, count, datatype, stream, ncclSum, peer});
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  const Call call(__func__);
  *asyncError = ncclSuccess;
  if (any_peer_is(Peer::crashed, live(comm).devices)) {
    live(comm).failed = true;
    *asyncError = complain(ncclRemoteError, "a connection was closed");
  }
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { return retire(Call(__func__), comm, true); }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return retire(Call(__func__), comm, false); }

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  const Call call(__func__);
  return last_message().c_str();
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess: return "no error";
    case ncclRemoteError: return "a peer has gone";
    case ncclInvalidUsage: return "invalid usage";
    default: return "the call failed";
  }
}
