#include "backends/mpi/mailbox.h"

#include "backends/mpi/transfer.h"

namespace shardgrad::detail {

void Letter::add_list(std::span<const int> numbers) {
  add(std::ssize(numbers));
  words_.insert(words_.end(), numbers.begin(), numbers.end());
}

void Letter::add_text(std::string_view text) {
  add_list(std::vector<int>(text.begin(), text.end()));
}

std::vector<int> Letter::next_list() {
  std::vector<int> numbers(next());
  for (int& number : numbers) number = static_cast<int>(next());
  return numbers;
}

std::string Letter::next_text() {
  const std::vector<int> characters = next_list();
  return {characters.begin(), characters.end()};
}

void Mailbox::open(MPI_Comm world) { check_mpi(MPI_Comm_dup(world, &comm_)); }

void Mailbox::send(int rank, const Letter& letter) {
  has_sent_all();  // Lets go of the old ones.
  Outgoing& last = outgoing_.emplace_back(Outgoing{letter.words_});
  check_mpi(MPI_Isend(last.words.data(), static_cast<int>(last.words.size()), MPI_INT64_T, rank, 0,
                      comm_, &last.request));
}

std::optional<Letter> Mailbox::receive() {
  int arrived = 0;
  MPI_Status from;
  check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, 0, comm_, &arrived, &from));
  if (arrived == 0) return std::nullopt;
  int count = 0;
  check_mpi(MPI_Get_count(&from, MPI_INT64_T, &count));
  Letter letter(Letter::farewell);
  letter.sender = from.MPI_SOURCE;
  letter.words_.resize(count);
  check_mpi(MPI_Recv(letter.words_.data(), count, MPI_INT64_T, letter.sender, 0, comm_,
                     MPI_STATUS_IGNORE));
  return letter;
}

bool Mailbox::has_sent_all() {
  for (; !outgoing_.empty(); outgoing_.pop_front()) {
    int sent = 0;
    check_mpi(MPI_Test(&outgoing_.front().request, &sent, MPI_STATUS_IGNORE));
    if (sent == 0) return false;
  }
  return true;
}

}  // namespace shardgrad::detail
