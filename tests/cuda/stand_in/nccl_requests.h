// What one rank asks of NCCL, and what comes of it when the ranks' requests meet.
#pragma once

#include <nccl.h>

#include <vector>

namespace stand_in {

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

size_t size_of(ncclDataType_t type);
/// The bytes that a request reads, in a communicator of `ranks`.
size_t input_bytes(const Request& request, int ranks);
void check_buffers(const Request& request, int device, int rank, int ranks);

/// The two must be parts of one collective, or a send and its receive.
void check_agreement(const Request& a, const Request& b);
/// For a communicator whose ranks are all in this process.
std::vector<Match> match_up(RequestsByRank ranks);
/// Writes the results, except where a request's `out` is null.
void run(const Match& match);

}  // namespace stand_in
