#include "backends/queue/failure_reports.h"

#include <algorithm>
#include <utility>

#include "backends/base/hash.h"

namespace shardgrad::detail {
namespace {

constexpr auto subject_of = [](const auto& entry) { return entry.listener.subject; };

}  // namespace

void FailureReports::add(FailureListener listener, bool is_write, size_t place, uint64_t tag) {
  uint64_t& writes = writes_[listener.subject];
  reports_.reserve(writes_.size());
  ops_.push_back({listener, is_write ? ++writes : 0, place, tag});
}

FailureReports::Op* FailureReports::owner_of(size_t place, uint64_t tag) {
  const auto after = std::ranges::upper_bound(ops_, place, {}, &Op::place);
  return after != ops_.begin() && std::prev(after)->tag == tag ? &*std::prev(after) : nullptr;
}

void FailureReports::note_undone(size_t place, uint64_t tag) noexcept {
  first_undone_ = std::min(first_undone_, place);
  if (Op* const owner = owner_of(place, tag)) owner->has_undone = true;
  for (Op& op : std::ranges::equal_range(ops_, tag, {}, &Op::tag)) {
    if (std::exchange(op.is_hit, true)) return;
  }
}

void FailureReports::note_done(size_t place, uint64_t tag) noexcept {
  if (Op* const owner = owner_of(place, tag)) owner->has_done = true;
}

void FailureReports::make_reports() {
  reports_.clear();
  sent_ = nullptr;
  for (const Op& op : ops_) {
    if (op.is_hit && std::ranges::count(reports_, subject_of(op), subject_of) == 0)
      reports_.push_back({op.listener});
  }
  for (const Op& op : ops_) {
    // A write to an empty shard is in no plan, and is taken to have kept its turn.
    const bool is_undone = op.has_undone || (!op.has_done && op.place > first_undone_);
    if (op.write == 0 || !is_undone) continue;
    const auto report = std::ranges::find(reports_, subject_of(op), subject_of);
    if (report != reports_.end())
      report->undone_writes = hash_next(report->undone_writes, op.write);
  }
}

void FailureReports::end_run() noexcept {
  if (first_undone_ != SIZE_MAX) make_reports();
  first_undone_ = SIZE_MAX;
  if (ops_.empty()) return;
  // The latest op may go on to queue more. A move has two entries, one for each mesh.
  const Op latest = ops_.back();
  std::erase_if(ops_,
                [&](const Op& op) { return op.tag != latest.tag || op.place != latest.place; });
  for (Op& op : ops_) op = {op.listener, op.write, 0, op.tag};
}

void FailureReports::send(const std::exception& error) noexcept {
  if (sent_ != nullptr) reports_.clear();
  sent_ = &error;
  sent_owner_ = std::current_exception();
  for (const auto& [listener, undone_writes] : reports_) {
    listener.report(listener.subject, error, undone_writes);
  }
}

bool FailureReports::was_sent(const void* subject, const std::exception& error) const {
  return sent_ == &error && std::ranges::count(reports_, subject, subject_of) > 0;
}

}  // namespace shardgrad::detail
