// Calls are compared within a team, so processes that wait in different teams meet in no check.
// Instead, each that has waited long tells the others what for, and they look for a cycle.
#pragma once

#include <map>

#include "backends/mpi/mailbox.h"

namespace shardgrad::detail {

/// A team's steps are its founding, which is 1, and then its checks. None ends before every member
/// has begun it, so a cycle is a deadlock however old the news of it is.
struct Wait {
  int64_t team = 0, step = 0;
  std::vector<int> members;
  std::map<int64_t, int64_t> begun;  // The process's last step in each team, by key.
  std::string purpose;

  [[nodiscard]] Letter to_letter() const;
  static Wait from(Letter& letter);
};

/// Describes a cycle of waits through this rank. Empty if there is none.
std::string find_deadlock(const std::map<int, Wait>& waits, int rank);

}  // namespace shardgrad::detail
