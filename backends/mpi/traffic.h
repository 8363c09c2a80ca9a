// The collectives that are under way. Waiting for one never outlasts a process that it needs.
#pragma once

#include <mpi.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "backends/api/function_ref.h"
#include "backends/api/local_device.h"

namespace shardgrad::detail {

/// DeviceError unless an MPI call succeeded.
void check_mpi(int status);

/// Some of the job's processes, with a communicator of their own.
struct Team {
  MPI_Comm comm = MPI_COMM_NULL;
  std::vector<int> ranks;               // In the job, ascending. An index here is a rank in `comm`.
  int64_t started = 0;                  // Collectives so far.
  MPI_Comm check_comm = MPI_COMM_NULL;  // For the CallChecker alone.
  int64_t checks = 0;                   // Those of `started` that were on it.

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }
  /// size() if it is not a member.
  [[nodiscard]] int index_of(int rank) const;
};

/// Where each process's part of a buffer is, in elements.
struct Parts {
  std::vector<int> counts, offsets;

  explicit Parts(std::vector<int> sizes = {});
  [[nodiscard]] int64_t total() const { return int64_t{offsets.back()} + counts.back(); }
};

/// One collective, and all the memory that MPI uses for it. MPI cannot cancel a collective, so
/// that memory is never a tensor's, and lives until the end however soon the caller gives up.
struct Transfer {
  Block sent, received;
  Parts sent_parts, received_parts;
  std::string bytes;
  std::vector<uint64_t> numbers;
  int64_t number = 0;
  std::string purpose;  // For errors. It may be empty.

 private:
  friend class Traffic;
  Team* team_ = nullptr;
  MPI_Request request_ = MPI_REQUEST_NULL;
  bool done_ = false;
  int status_ = MPI_SUCCESS;
};

class Traffic {
 public:
  using Start = FunctionRef<int(MPI_Comm, MPI_Request*)>;

  /// Every process of `world` makes one.
  explicit Traffic(MPI_Comm world);

  [[nodiscard]] int rank() const { return rank_; }
  Team& everyone() { return *everyone_; }
  /// The first call for these ranks is one that all of them make.
  Team& team(const std::vector<int>& ranks);

  void start(Team& team, const std::shared_ptr<Transfer>& transfer, Start call);
  /// Has a thread advance what has been started, since MPI itself works only inside its calls.
  void advance_in_background();
  /// If a process has left that would have had to take part, abandons and throws DeviceError.
  void wait(const Transfer& transfer);
  void run(Team& team, const std::shared_ptr<Transfer>& transfer, Start call) {
    start(team, transfer, call);
    wait(*transfer);
  }

  /// For a collective that MPI does not carry. The caller finishes it before `leave`.
  void count(Team& team);
  /// Says which process has failed, or has left before its part in a collective. Empty if none has.
  std::string lost_peer();

  /// What the others are told if this process leaves before it has joined another collective.
  void set_last_error(const std::string& error);
  /// Tells the others not to wait for this process, and refuses all later collectives.
  void abandon(const std::string& cause);

  struct Outcome {
    bool all_left = false, failed = true;
    int64_t most_checks = 0;  // That any process has started among everyone.
  };
  /// Tells the others that this process leaves, and waits for their word: after a failure, only
  /// for some seconds. If all have left, collectives may be started again, until `close`.
  Outcome leave(bool failed);
  /// Refuses all later use. If all have left, it first lets collectives end, and frees what it can.
  void close(bool all_left);

 private:
  struct Farewell {
    int32_t failed, left;  // One that abandons says so at once, and again as it leaves.
    int64_t finished;      // The collectives that the sender has finished with the receiver.
    int64_t checks;        // Those that it has started among everyone.
    std::array<char, 1000> cause;  // Ends with a null.
  };

  void check_open() const;
  void check_in_step() const;
  void advance();
  void say_farewell(bool failed, bool left);
  void hear_farewells();
  [[nodiscard]] int64_t started_with(int rank) const;
  [[nodiscard]] std::string describe(int rank, const Farewell& farewell,
                                     const std::string& purpose) const;
  void stop_thread();

  int rank_ = 0;
  const std::thread::id opener_ = std::this_thread::get_id();
  bool is_open_ = true;
  std::map<std::vector<int>, Team> teams_;
  Team* everyone_ = nullptr;
  std::vector<std::shared_ptr<Transfer>> pending_;
  std::map<int, Farewell> heard_;
  std::deque<Farewell> said_;
  std::vector<MPI_Request> sends_;  // Of `said_`.
  std::string last_error_;
  bool abandoned_ = false;  // Then `last_error_` is the cause.

  std::mutex mutex_;  // For all of the above.
  std::condition_variable work_;
  bool may_use_thread_ = false, thread_has_work_ = false;
  std::thread thread_;
};

}  // namespace shardgrad::detail
