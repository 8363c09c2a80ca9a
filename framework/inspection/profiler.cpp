#include <shardgrad/framework/profiler.h>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>

#include "backends/api/backend.h"
#include "framework/context/observer.h"
#include "framework/sharding/mesh.h"

namespace shardgrad {

using namespace detail;

namespace {

// Each name once, in the order of the work.
std::string names_of(std::span<const CoveredOp> ops) {
  std::vector<std::string_view> names;
  for (const CoveredOp& op : ops) {
    if (std::ranges::find(names, op.name) == names.end()) names.push_back(op.name);
  }
  return join(names, " + ");
}

class ProfileObserver final : public Observer {
 public:
  explicit ProfileObserver(std::vector<ProfileEvent>& events) : events_(events) {}

  void on_work(const WorkEvent& work) override {
    // An op that is compiled has only queued its kernels, and `on_kernel` will hear of them.
    if (kernel_timing == Timing::deferred || !is_innermost()) return;
    work.wait();
    for (const int64_t position : work.mesh.local_positions)
      synchronize(work.mesh.devices[position]);
    add(std::string(current_op), work.name, work.start_ns, work.bytes);
  }

  void on_kernel(const KernelEvent& kernel) override {
    if (!is_innermost()) return;
    kernel.device.kernels().synchronize(kernel.device.index());
    std::string names = names_of(kernel.ops);
    if (names.empty()) return;  // No op asked for it.
    add(std::move(names), kernel.ops.size() > 1 ? "fused" : "kernel", kernel.start_ns,
        kernel.bytes);
  }

 private:
  [[nodiscard]] bool is_innermost() const { return innermost_observer<ProfileObserver>() == this; }

  void add(std::string op, std::string_view step, int64_t start_ns, int64_t bytes) {
    const int64_t start = std::max(start_ns, origin_ns_);
    events_.push_back(
        {std::move(op), std::string(step), start - origin_ns_, now_ns() - start, bytes});
  }

  std::vector<ProfileEvent>& events_;
  int64_t origin_ns_ = now_ns();
};

}  // namespace

// Inside a compiled function it must see the kernels of its own ops, and no earlier ones.
Profiler::Profiler() {
  flush_queue();
  observer_ = std::make_unique<ProfileObserver>(events_);
}
Profiler::~Profiler() = default;

const std::vector<ProfileEvent>& Profiler::events() const {
  flush_queue();
  return events_;
}

std::string Profiler::chrome_trace() const {
  nlohmann::json events = nlohmann::json::array();
  for (const ProfileEvent& event : this->events()) {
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
