// NCCL among the devices of one process, driven by one thread. Calls are matched when their group
// ends, and then run as one piece of work on all of their streams.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <nccl.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "tests/cuda/stand_in/machine.h"

namespace stand_in {
namespace {

/// What the ranks of a communicator share.
struct Clique {
  int size;
  Devices devices = 0;
  unsigned ranks = 0;
  bool aborted = false;
};

}  // namespace
}  // namespace stand_in

struct ncclComm {
  std::shared_ptr<stand_in::Clique> clique;
  int rank, device;
};

namespace stand_in {
namespace {

enum class Kind { all_reduce, all_gather, reduce_scatter, send, receive };

struct Request {
  Kind kind;
  const void* in;
  void* out;
  size_t count;
  ncclDataType_t type;
  cudaStream_t stream;
  ncclRedOp_t op = ncclSum;
  int peer = -1;
};

/// One request of each rank, or a send and its receive.
using Match = std::vector<Request>;
using RequestsByRank = std::vector<std::vector<Request>>;

struct Group {
  int depth = 0;
  std::map<uint64_t, std::shared_ptr<Clique>> forming;  // By unique id.
  std::vector<std::pair<std::shared_ptr<Clique>, RequestsByRank>> requests;
};
thread_local Group group;
std::array<Peer, kDevices> peers{};

bool any_peer_is(Peer state, Devices devices) {
  for (int device = 0; device < kDevices; ++device) {
    if ((devices & only(device)) != 0 && peers[device] == state) return true;
  }
  return false;
}

template <class Visitor>
auto with_type(ncclDataType_t type, Visitor visitor) {
  switch (type) {
    case ncclInt8: return visitor(int8_t{});
    case ncclUint8: return visitor(uint8_t{});
    case ncclInt32: return visitor(int32_t{});
    case ncclInt64: return visitor(int64_t{});
    case ncclFloat16: return visitor(__half{});
    case ncclBfloat16: return visitor(__nv_bfloat16{});
    case ncclFloat32: return visitor(float{});
    case ncclFloat64: return visitor(double{});
    default: misuse("the stand-in does not know this data type");
  }
}

size_t size_of(ncclDataType_t type) {
  return with_type(type, [](auto zero) { return sizeof zero; });
}

// NCCL promises nothing about NaN in a maximum or a minimum, so here it is lost.
template <class T>
T combine(ncclRedOp_t op, T a, T b) {
  if constexpr (!std::is_arithmetic_v<T>) {
    return T(combine(op, static_cast<float>(a), static_cast<float>(b)));
  } else {
    using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
    switch (op) {
      case ncclSum: return static_cast<T>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
      case ncclProd: return static_cast<T>(static_cast<Wrapping>(a) * static_cast<Wrapping>(b));
      case ncclMax: return std::isnan(a) || b > a ? b : a;
      case ncclMin: return std::isnan(a) || b < a ? b : a;
      default: misuse("the stand-in does not know this reduction");
    }
  }
}

template <class T>
void run(const Match& match) {
  const Request& first = match.front();
  const auto input = [](const Request& request) { return static_cast<const T*>(request.in); };
  if (first.kind == Kind::send) {
    std::memmove(match[1].out, first.in, first.count * sizeof(T));
    return;
  }
  std::vector<T> whole;
  const bool scatters = first.kind == Kind::reduce_scatter;
  const size_t length = scatters ? first.count * match.size() : first.count;
  for (const Request& request : match) {
    if (first.kind == Kind::all_gather || &request == &first) {
      whole.insert(whole.end(), input(request), input(request) + length);
    } else {
      for (size_t i = 0; i < length; ++i) whole[i] = combine(first.op, whole[i], input(request)[i]);
    }
  }
  for (size_t rank = 0; rank < match.size(); ++rank) {
    std::copy_n(whole.begin() + (scatters ? rank * first.count : 0),
                scatters ? first.count : whole.size(), static_cast<T*>(match[rank].out));
  }
}

// Removes the first request that `wanted` accepts.
template <class Predicate>
Request take(std::vector<Request>& requests, Predicate wanted) {
  const auto found = std::ranges::find_if(requests, wanted);
  require(found != requests.end(), "a call has no counterpart on another rank, and would hang");
  const Request request = *found;
  requests.erase(found);
  return request;
}

std::vector<Match> match_up(RequestsByRank ranks) {
  std::vector<Match> matches;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    while (!ranks[rank].empty()) {
      const Request next = ranks[rank].front();
      Match& match = matches.emplace_back();
      if (next.peer < 0) {
        for (auto& requests : ranks) {
          match.push_back(take(requests, [](const Request& other) { return other.peer < 0; }));
          require(match.back().kind == next.kind && match.back().op == next.op,
                  "the ranks call different collectives");
        }
      } else {
        const int from = next.kind == Kind::send ? rank : next.peer;
        const int to = next.kind == Kind::send ? next.peer : rank;
        match = {take(ranks[from], [&](auto& r) { return r.kind == Kind::send && r.peer == to; }),
                 take(ranks[to], [&](auto& r) { return r.kind != Kind::send && r.peer == from; })};
      }
      for (const Request& request : match) {
        require(request.count == next.count, "the ranks' counts differ");
        require(request.type == next.type, "the ranks' data types differ");
      }
    }
  }
  return matches;
}

void submit(const std::shared_ptr<Clique>& clique, const RequestsByRank& ranks) {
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
    for (const Match& match : matches) {
      if (match[0].count > 0) with_type(match[0].type, [&]<class T>(T) { run<T>(match); });
    }
  };
  const auto can_run = [clique, devices] {
    return clique->aborted ||
           !(any_peer_is(Peer::silent, devices) || any_peer_is(Peer::crashed, devices));
  };
  enqueue(streams, {devices, run_all, can_run});
}

// Acts on what has been asked for, unless a group is still open.
ncclResult_t flush() {
  if (group.depth > 0) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  require(ended.forming.empty() || ended.requests.empty(),
          "a group both makes communicators and uses them");
  for (const auto& [id, clique] : ended.forming) {
    require(clique->ranks == (1U << clique->size) - 1, "a rank never joins, so this would hang");
  }
  for (const auto& [clique, ranks] : ended.requests) submit(clique, ranks);
  return ncclSuccess;
}

// A failure spoils the whole group: none of it runs.
thread_local bool spoiled = false;

void check_buffers(const ncclComm& comm, const Request& request) {
  if (request.count == 0) return;
  const size_t size = size_of(request.type), piece = request.count * size;
  const size_t in_bytes = request.kind == Kind::reduce_scatter ? piece * comm.clique->size : piece;
  const size_t out_bytes = request.kind == Kind::all_gather ? piece * comm.clique->size : piece;
  if (request.kind != Kind::receive) require_extent(comm.device, request.in, in_bytes, size);
  if (request.kind != Kind::send) require_extent(comm.device, request.out, out_bytes, size);
  if (request.peer >= 0) return;
  const auto* in = static_cast<const std::byte*>(request.in);
  const auto* out = static_cast<const std::byte*>(request.out);
  const size_t own = piece * comm.rank;
  const bool in_place = in + (in_bytes > piece ? own : 0) == out + (out_bytes > piece ? own : 0);
  require(in_place || in + in_bytes <= out || out + out_bytes <= in,
          "the buffers overlap, but not in the way that counts as in place");
}

ncclResult_t ask(const Call& call, ncclComm_t comm, const Request& request) {
  if (call.fails()) {
    spoiled = group.depth > 0;
    return ncclInternalError;
  }
  require(comm != nullptr && comm->clique != nullptr, "the communicator does not exist");
  require(device_of_stream(request.stream) == comm->device, "the stream is another device's");
  const bool direct = request.kind == Kind::send || request.kind == Kind::receive;
  require(!direct || (request.peer >= 0 && request.peer < comm->clique->size), "no such peer");
  check_buffers(*comm, request);
  auto found = std::ranges::find_if(group.requests,
                                    [&](const auto& entry) { return entry.first == comm->clique; });
  if (found == group.requests.end()) {
    found = group.requests.emplace(found, comm->clique, RequestsByRank(comm->clique->size));
  }
  found->second[comm->rank].push_back(request);
  return flush();
}

// The handle's memory stays, so that a later use can be told.
void retire(ncclComm_t comm, bool abort) {
  static auto* retired = new std::vector<ncclComm_t>;
  require(comm->clique != nullptr, "the communicator does not exist");
  comm->clique->aborted |= abort;
  comm->clique = nullptr;
  retired->push_back(comm);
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
  if (call.fails()) return ncclSystemError;
  static uint64_t issued = 0;
  ++issued;
  *uniqueId = {};
  std::memcpy(uniqueId->internal, &issued, sizeof issued);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  const Call call(__func__);
  if (call.fails()) {
    spoiled = group.depth > 0;
    return ncclSystemError;
  }
  uint64_t id = 0;
  std::memcpy(&id, commId.internal, sizeof id);
  require(id != 0, "the id is not from ncclGetUniqueId");
  require(rank >= 0 && rank < nranks && nranks <= kDevices, "no such rank");
  auto& clique = group.forming[id];
  if (!clique) clique = std::make_shared<Clique>(Clique{nranks});
  require(clique->size == nranks && (clique->ranks >> rank & 1U) == 0, "the ranks disagree");
  require((clique->devices & only(current_device())) == 0, "two ranks share a device");
  clique->ranks |= 1U << rank;
  clique->devices |= only(current_device());
  *comm = new ncclComm{clique, rank, current_device()};
  return flush();
}

ncclResult_t ncclGroupStart() {
  const Call call(__func__);
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Call call(__func__);
  require(group.depth-- > 0, "no group is open");
  spoiled |= call.fails();
  if (group.depth > 0 || !std::exchange(spoiled, false)) return flush();
  group = {};
  return ncclInternalError;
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
  require(comm != nullptr && comm->clique != nullptr, "the communicator does not exist");
  *asyncError = any_peer_is(Peer::crashed, comm->clique->devices) ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const Call call(__func__);
  if (comm != nullptr) retire(comm, true);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Call call(__func__);
  if (comm != nullptr) retire(comm, false);
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess: return "no error";
    case ncclRemoteError: return "a peer has gone";
    default: return "the call failed";
  }
}
