#include <shardgrad/framework/profiler.h>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>

#include "framework/context/observer.h"
#include "framework/sharding/mesh.h"

namespace shardgrad {

using namespace detail;

namespace {

class ProfileObserver final : public Observer {
 public:
  explicit ProfileObserver(std::vector<ProfileEvent>& events) : events_(events) {}

  void on_work(const WorkEvent& work) override {
    if (innermost_observer<ProfileObserver>() != this) return;
    work.wait();
    for (const int64_t position : work.mesh.local_positions)
      synchronize(work.mesh.devices[position]);
    const int64_t start = std::max(work.start_ns, origin_ns_);
    events_.push_back({std::string(current_op), std::string(work.name), start - origin_ns_,
                       now_ns() - start, work.bytes});
  }

 private:
  std::vector<ProfileEvent>& events_;
  int64_t origin_ns_ = now_ns();
};

}  // namespace

Profiler::Profiler() : observer_(std::make_unique<ProfileObserver>(events_)) {}
Profiler::~Profiler() = default;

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
