#include "tests/cuda/stand_in/nccl_requests.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "tests/cuda/stand_in/machine.h"

namespace stand_in {
namespace {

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
void run_as(const Match& match) {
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
    if (match[rank].out == nullptr) continue;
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

}  // namespace

size_t size_of(ncclDataType_t type) {
  return with_type(type, [](auto zero) { return sizeof zero; });
}

size_t input_bytes(const Request& request, int ranks) {
  if (request.kind == Kind::receive) return 0;
  return request.count * size_of(request.type) * (request.kind == Kind::reduce_scatter ? ranks : 1);
}

void check_buffers(const Request& request, int device, int rank, int ranks) {
  if (request.count == 0) return;
  const size_t size = size_of(request.type), piece = request.count * size;
  const size_t in_bytes = input_bytes(request, ranks);
  const size_t out_bytes = request.kind == Kind::all_gather ? piece * ranks : piece;
  if (request.kind != Kind::receive) require_extent(device, request.in, in_bytes, size);
  if (request.kind != Kind::send) require_extent(device, request.out, out_bytes, size);
  if (request.peer >= 0) return;
  const auto* in = static_cast<const std::byte*>(request.in);
  const auto* out = static_cast<const std::byte*>(request.out);
  const size_t own = piece * rank;
  const bool in_place = in + (in_bytes > piece ? own : 0) == out + (out_bytes > piece ? own : 0);
  require(in_place || in + in_bytes <= out || out + out_bytes <= in,
          "the buffers overlap, but not in the way that counts as in place");
}

void check_agreement(const Request& a, const Request& b) {
  require(a.peer < 0 ? a.kind == b.kind && a.op == b.op : b.peer >= 0,
          "the ranks call different collectives");
  require(a.count == b.count, "the ranks' counts differ");
  require(a.type == b.type, "the ranks' data types differ");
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
        }
      } else {
        const int from = next.kind == Kind::send ? rank : next.peer;
        const int to = next.kind == Kind::send ? next.peer : rank;
        match = {take(ranks[from], [&](auto& r) { return r.kind == Kind::send && r.peer == to; }),
                 take(ranks[to], [&](auto& r) { return r.kind != Kind::send && r.peer == from; })};
      }
      for (const Request& request : match) check_agreement(next, request);
    }
  }
  return matches;
}

void run(const Match& match) {
  if (match[0].count > 0) with_type(match[0].type, [&]<class T>(T) { run_as<T>(match); });
}

}  // namespace stand_in
