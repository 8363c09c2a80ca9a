// Short messages between processes, outside the order of their collectives.
#pragma once

#include <mpi.h>

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace shardgrad::detail {

/// Numbers and text, which are read in the order in which they were added.
class Letter {
 public:
  enum Kind : uint8_t { farewell, greeting, waiting };

  explicit Letter(Kind kind) : words_{kind} {}
  [[nodiscard]] Kind kind() const { return static_cast<Kind>(words_[0]); }

  void add(int64_t number) { words_.push_back(number); }
  void add_list(std::span<const int> numbers);
  void add_text(std::string_view text);

  int64_t next() { return words_.at(read_++); }
  std::vector<int> next_list();
  std::string next_text();

  int sender = 0;

 private:
  friend class Mailbox;
  std::vector<int64_t> words_;
  size_t read_ = 1;
};

/// One process's letters reach another in order. No call waits.
class Mailbox {
 public:
  /// Every process of `world` makes this call.
  void open(MPI_Comm world);
  void close() { MPI_Comm_free(&comm_); }

  void send(int rank, const Letter& letter);
  std::optional<Letter> receive();
  bool has_sent_all();

 private:
  struct Outgoing {
    std::vector<int64_t> words;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  MPI_Comm comm_ = MPI_COMM_NULL;
  std::deque<Outgoing> outgoing_;
};

}  // namespace shardgrad::detail
