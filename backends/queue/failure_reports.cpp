#include "backends/queue/failure_reports.h"

#include <algorithm>

#include "backends/base/hash.h"

namespace shardgrad::detail {

void FailureReports::add(uint64_t tag, FailureListener listener) {
  for (auto op = ops_.rbegin(); op != ops_.rend() && op->tag == tag; ++op) {
    if (op->listener.subject == listener.subject) return;
  }
  ops_.push_back({tag, listener});
  reports_.reserve(ops_.capacity());
}

void FailureReports::note_undone(uint64_t tag, bool drops_write) noexcept {
  for (Op& op : std::ranges::equal_range(ops_, tag, {}, &Op::tag)) {
    op.is_undone = true;
    op.drops_write |= drops_write;
  }
}

// Ops are counted from the last, since a read may have run the earlier ones in one process alone.
uint64_t FailureReports::dropped_writes_of(const void* subject) const {
  uint64_t hash = 0, place = 0;
  for (size_t i = ops_.size(); i-- > 0;) {
    if (ops_[i].listener.subject != subject) continue;
    if (ops_[i].drops_write) hash = hash_next(hash, place);
    ++place;
  }
  return hash;
}

void FailureReports::end_run() noexcept {
  if (ops_.empty()) return;
  for (const Op& op : ops_) {
    if (!op.is_undone) continue;
    if (sent_ != nullptr) reports_.clear();
    sent_ = nullptr;
    if (!has_report_for(op.listener.subject))
      reports_.push_back({op.listener, dropped_writes_of(op.listener.subject)});
  }
  // The latest op may go on to queue more.
  const uint64_t latest = ops_.back().tag;
  std::erase_if(ops_, [&](const Op& op) { return op.tag != latest; });
  for (Op& op : ops_) op.is_undone = op.drops_write = false;
}

void FailureReports::send(const std::exception& error) noexcept {
  if (sent_ != nullptr) reports_.clear();
  sent_ = &error;
  sent_owner_ = std::current_exception();
  for (const auto& [listener, dropped_writes] : reports_) {
    listener.report(listener.subject, error, dropped_writes);
  }
}

bool FailureReports::was_sent(const void* subject, const std::exception& error) const {
  return sent_ == &error && has_report_for(subject);
}

bool FailureReports::has_report_for(const void* subject) const {
  return std::ranges::any_of(reports_,
                             [&](const Report& each) { return each.listener.subject == subject; });
}

}  // namespace shardgrad::detail
