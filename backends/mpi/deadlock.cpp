#include "backends/mpi/deadlock.h"

#include "backends/base/fail.h"

namespace shardgrad::detail {
namespace {

bool holds_up(const Wait& other, const Wait& wait) {
  const auto begun = other.begun.find(wait.team);
  return begun == other.begun.end() || begun->second < wait.step;
}

}  // namespace

Letter Wait::to_letter() const {
  Letter letter(Letter::waiting);
  letter.add(team);
  letter.add(step);
  letter.add_list(members);
  letter.add_text(purpose);
  letter.add(std::ssize(begun));
  for (const auto& [key, last] : begun) {
    letter.add(key);
    letter.add(last);
  }
  return letter;
}

Wait Wait::from(Letter& letter) {
  Wait wait{letter.next(), letter.next(), letter.next_list(), {}, letter.next_text()};
  for (int64_t count = letter.next(); count > 0; --count) {
    const int64_t key = letter.next();
    wait.begun[key] = letter.next();
  }
  return wait;
}

std::string find_deadlock(const std::map<int, Wait>& waits, int rank) {
  std::map<int, int> waiter_of;
  for (std::deque<int> queue{rank}; !queue.empty(); queue.pop_front()) {
    const Wait& wait = waits.at(queue.front());
    for (const int member : wait.members) {
      const auto other = waits.find(member);
      if (other == waits.end() || !holds_up(other->second, wait)) continue;
      if (waiter_of.emplace(member, queue.front()).second) queue.push_back(member);
    }
  }
  if (!waiter_of.contains(rank)) return {};
  std::string text = "the processes make calls on different meshes, and wait for each other";
  for (int awaited = rank;;) {
    const int waiter = waiter_of.at(awaited);
    text += format("; process {} waits for {} in {}", waiter, awaited, waits.at(waiter).purpose);
    if (waiter == rank) return text;
    awaited = waiter;
  }
}

}  // namespace shardgrad::detail
