#include "backends/mpi/call_checker.h"

#include <cstring>
#include <tuple>

namespace shardgrad::detail {
namespace {

struct Offer {
  uint64_t kind, arguments;
  int64_t rank;
  std::array<char, 360> text;  // Ends with a null.
};

// All calls are the same if the least and the greatest are. Among equals, the first rank speaks.
struct Extremes {
  Offer least, greatest;
};

Extremes extremes_at(const void* bytes) {
  Extremes extremes{};
  std::memcpy(&extremes, bytes, sizeof(extremes));
  return extremes;
}

void keep_extremes(void* in, void* out, int* count, MPI_Datatype* /*type*/) {
  for (size_t at = 0; at < *count * sizeof(Extremes); at += sizeof(Extremes)) {
    const auto [least, greatest] = extremes_at(static_cast<char*>(in) + at);
    Extremes kept = extremes_at(static_cast<char*>(out) + at);
    const auto rising = [](const Offer& o) { return std::tuple(o.kind, o.arguments, o.rank); };
    const auto falling = [](const Offer& o) { return std::tuple(~o.kind, ~o.arguments, o.rank); };
    if (rising(least) < rising(kept.least)) kept.least = least;
    if (falling(greatest) < falling(kept.greatest)) kept.greatest = greatest;
    std::memcpy(static_cast<char*>(out) + at, &kept, sizeof(kept));
  }
}

}  // namespace

CallChecker::CallChecker(Traffic& traffic) : traffic_(traffic) {
  check_mpi(MPI_Type_contiguous(sizeof(Extremes), MPI_BYTE, &type_));
  check_mpi(MPI_Type_commit(&type_));
  check_mpi(MPI_Op_create(keep_extremes, 1, &operation_));
  traffic.add_handle(type_, operation_);
}

void CallChecker::start(Team& team, const CollectiveCall& call) {
  Offer offer{call.kind, call.arguments, traffic_.rank(), {}};
  call.text.copy(offer.text.data(), offer.text.size() - 1);
  const Extremes own{offer, offer};
  const auto transfer = std::make_shared<Transfer>();
  transfer->bytes.assign(reinterpret_cast<const char*>(&own), sizeof(own));
  transfer->purpose = call.text;
  const std::lock_guard lock(mutex_);
  traffic_.start(team, transfer, {MpiCall::check, transfer->bytes.data(), type_, 1, operation_});
  started_.push_back(transfer);
}

std::optional<Disagreement> CallChecker::finish() {
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<Transfer>& transfer : std::exchange(started_, {})) {
    traffic_.wait(*transfer);
    auto [first, second] = extremes_at(transfer->bytes.data());
    if (first.kind == second.kind && first.arguments == second.arguments) continue;
    if (first.rank > second.rank) std::swap(first, second);
    return Disagreement{first.kind == second.kind,
                        {static_cast<int>(first.rank), static_cast<int>(second.rank)},
                        {first.text.data(), second.text.data()}};
  }
  return std::nullopt;
}

void CallChecker::close() {
  MPI_Op_free(&operation_);
  MPI_Type_free(&type_);
}

}  // namespace shardgrad::detail
