#include "framework/inspection/profiler.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <chrono>
#include <map>

#include "backends/base/fail.h"

namespace shardgrad {

using namespace detail;

int64_t ProfileScope::now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void ProfileScope::finish(std::string_view step, const Mesh& mesh, int64_t bytes) const {
  if (!is_on()) return;
  for (const int64_t position : mesh.local_positions) synchronize(mesh.devices[position]);
  const int64_t duration = now_ns() - start_ns_;
  current_profiler->events_.push_back({std::string(current_op), std::string(step),
                                       start_ns_ - current_profiler->origin_ns_, duration, bytes});
}

Profiler::Profiler()
    : origin_ns_(ProfileScope::now_ns()), outer_(std::exchange(current_profiler, this)) {}

Profiler::~Profiler() {
  Profiler** link = &current_profiler;
  while (*link != nullptr && *link != this) link = &(*link)->outer_;
  if (*link == this) *link = outer_;
}

std::string Profiler::chrome_trace() const {
  nlohmann::json events = nlohmann::json::array();
  for (const ProfileEvent& event : events_) {
    events.push_back({{"name", event.op},
                      {"cat", event.op.ends_with("backward") ? "backward" : "forward"},
                      {"ph", "X"},
                      {"ts", static_cast<double>(event.start_ns) / 1e3},
                      {"dur", static_cast<double>(event.duration_ns) / 1e3},
                      {"pid", 0},
                      {"tid", 0},
                      {"args", {{"step", event.step}, {"bytes", event.bytes}}}});
  }
  return nlohmann::json{{"traceEvents", std::move(events)}}.dump(
      -1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string to_string(const ProfileEvent& event) {
  return detail::format("{} ({}): {} ns, {} bytes", escaped(event.op), escaped(event.step),
                        event.duration_ns, event.bytes);
}

std::string to_string(const Profiler& profiler) {
  struct Row {
    std::string op;
    int64_t steps = 0, ns = 0, bytes = 0;
  };
  std::map<std::string, Row> by_op;
  Row total{"total"};
  for (const ProfileEvent& event : profiler.events()) {
    for (Row* row : {&by_op[event.op], &total}) {
      ++row->steps;
      row->ns += event.duration_ns;
      row->bytes += event.bytes;
    }
  }
  std::vector<Row> rows;
  size_t width = total.op.size();
  for (auto& [op, row] : by_op) {
    row.op = escaped(op);
    width = std::max(width, row.op.size());
    rows.push_back(row);
  }
  std::ranges::sort(rows, std::ranges::greater(), &Row::ns);
  rows.push_back(total);

  std::string table = detail::format("{:<{}}  {:>8}  {:>10}  {:>6}  {:>14}\n", "op", width, "steps",
                                     "ms", "share", "bytes");
  for (const Row& row : rows) {
    const auto ns = static_cast<double>(row.ns);
    table += detail::format(
        "{:<{}}  {:>8}  {:>10.3f}  {:>5.1f}%  {:>14}\n", row.op, width, row.steps, ns / 1e6,
        100 * ns / static_cast<double>(std::max<int64_t>(total.ns, 1)), row.bytes);
  }
  return table;
}

}  // namespace shardgrad
