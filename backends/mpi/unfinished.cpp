#include "backends/mpi/unfinished.h"

#include <algorithm>

namespace shardgrad::detail {

void Unfinished::add_handle(MPI_Datatype type, MPI_Op op) {
  types_.push_back(type);
  ops_.push_back(op);
}

void Unfinished::write(const Transfers& pending, Letter& letter) const {
  letter.add(std::ssize(pending));
  for (const std::shared_ptr<Transfer>& transfer : pending) {
    const MpiCall& call = transfer->call;
    letter.add(transfer->team->key());
    letter.add(transfer->place);
    letter.add(call.kind);
    letter.add(std::ranges::find(types_, call.type) - types_.begin());
    letter.add(call.count);
    letter.add(std::ranges::find(ops_, call.op) - ops_.begin());
    letter.add(call.root);
    letter.add_list(transfer->sent_parts.counts);
    letter.add_list(transfer->received_parts.counts);
  }
}

void Unfinished::read(Letter& letter) {
  for (int64_t count = letter.next(); count > 0; --count) {
    const int64_t team = letter.next();
    const int64_t place = letter.next();
    const MpiCall call{.kind = static_cast<MpiCall::Kind>(letter.next()),
                       .data = nullptr,
                       .type = types_.at(letter.next()),
                       .count = static_cast<int>(letter.next()),
                       .op = ops_.at(letter.next()),
                       .root = static_cast<int>(letter.next())};
    heard_[{team, call.kind == MpiCall::check, place}].push_back(
        {letter.sender, call, Parts(letter.next_list()), Parts(letter.next_list())});
  }
}

void Unfinished::join(Team& team, int rank, Transfers& pending) const {
  for (const bool is_check : {false, true}) {
    while (true) {
      const int64_t place = (is_check ? team.checks : team.transfers) + 1;
      const auto next = heard_.find({team.key(), is_check, place});
      if (next == heard_.end()) break;
      pending.reserve(pending.size() + 1);
      pending.push_back(start(team, rank, next->second));
    }
  }
}

std::shared_ptr<Transfer> Unfinished::start(Team& team, int rank, std::span<const Heard> others) {
  auto transfer = std::make_shared<Transfer>();
  MpiCall call = others[0].call;
  transfer->sent_parts = others[0].sent;
  transfer->received_parts = others[0].received;
  if (call.kind == MpiCall::all_to_all) {  // Those that join late trade nothing with each other.
    std::vector<int> sent(team.size()), received(team.size());
    for (const Heard& other : others) {
      sent[team.index_of(other.rank)] = other.received.counts[team.index_of(rank)];
      received[team.index_of(other.rank)] = other.sent.counts[team.index_of(rank)];
    }
    transfer->sent_parts = Parts(std::move(sent));
    transfer->received_parts = Parts(std::move(received));
  }
  int element = 0;
  check_mpi(MPI_Type_size(call.type, &element));
  const int64_t sent = call.count + transfer->sent_parts.total() + 1;
  // Not from a pool, whose limit may be why this process never started.
  transfer->bytes.resize((sent + transfer->received_parts.total()) * element);
  call.data = transfer->bytes.data();
  call.target = transfer->bytes.data() + sent * element;
  transfer->start(team, call);
  return transfer;
}

}  // namespace shardgrad::detail
