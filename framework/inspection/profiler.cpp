#include <shardgrad/framework/profiler.h>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>

#include "backends/api/process_group.h"
#include "backends/queue/call.h"
#include "framework/inspection/device_tracks.h"
#include "framework/storage/value.h"

namespace shardgrad {
namespace detail {
namespace {

// Each name once, in the order of the work.
std::string names_of(std::span<const CoveredOp> ops) {
  std::vector<std::string_view> names;
  for (const CoveredOp& op : ops) {
    if (std::ranges::find(names, op.name) == names.end()) names.push_back(op.name);
  }
  return join(names, " + ");
}

void add_shards(SmallVector<const Strided*, 8>& arrays, std::span<const Value* const> values) {
  for (const Value* value : values) {
    if (value == nullptr) continue;
    for (const Strided& shard : value->shards) arrays.push_back(&shard);
  }
}

DeviceWork work_of(const WorkEvent& event) {
  DeviceWork work;
  if (event.mesh.is_dry_run()) return work;
  for (size_t shard = 0; shard < event.mesh.local_positions.size(); ++shard) {
    work.devices.push_back(&event.mesh.device_of(shard));
  }
  add_shards(work.read, event.read);
  add_shards(work.written, event.written);
  return work;
}

// A collective is the work of the devices that send. To wait for one is no work.
DeviceWork work_of(const KernelEvent& event) {
  DeviceWork work;
  if (event.call == nullptr || !is_collective(event.call->kind)) {
    work.devices.push_back(&event.device);
  }
  if (event.call == nullptr || event.call->kind == CallKind::wait) return work;
  for (const auto& [array, access] : event.call->arrays) {
    if (array == nullptr) continue;
    if (writes(access)) work.written.push_back(array);
    if (!reads(access)) continue;
    work.read.push_back(array);
    if (is_collective(event.call->kind) && array->device != nullptr) {
      work.devices.push_back(array->device);
    }
  }
  return work;
}

}  // namespace

class ProfileObserver final : public Observer {
 public:
  void on_start(LocalDevice& device) override {
    if (is_timing()) devices.start(device);
  }

  void on_work(const WorkEvent& work) override {
    if (const ProcessGroup* job = ProcessGroup::of(work.mesh.devices[0])) rank = job->rank();
    if (!is_timing()) return;
    devices.add(std::string(current_op), work.name, work.start_ns, work.bytes, work_of(work));
  }

  void on_kernel(const KernelEvent& kernel) override {
    if (!is_innermost()) return;
    std::string names = names_of(kernel.ops);
    if (names.empty()) return;  // No op asked for it.
    devices.add(std::move(names), kernel.ops.size() > 1 ? "fused" : "kernel", kernel.start_ns,
                kernel.bytes, work_of(kernel));
  }

  DeviceTracks devices;
  int rank = 0;

 private:
  [[nodiscard]] bool is_innermost() const { return innermost_observer<ProfileObserver>() == this; }
  // An op that is compiled only queues its kernels, and `on_kernel` will hear of them.
  [[nodiscard]] bool is_timing() const {
    return kernel_timing != Timing::deferred && is_innermost();
  }
};

}  // namespace detail

using namespace detail;

// Inside a compiled function it must see the kernels of its own ops, and no earlier ones.
Profiler::Profiler() {
  flush_queue();
  observer_ = std::make_unique<ProfileObserver>();
}
Profiler::~Profiler() = default;

const std::vector<ProfileEvent>& Profiler::events() const {
  flush_queue();
  return observer_->devices.events();
}

std::string Profiler::chrome_trace() const {
  const std::vector<ProfileEvent>& timed = events();
  nlohmann::json trace = nlohmann::json::array();
  int tid = 0;
  for (const auto& [device, track] : observer_->devices.tracks()) {
    if (track.intervals.empty()) continue;
    trace.push_back({{"name", "thread_name"},
                     {"ph", "M"},
                     {"pid", observer_->rank},
                     {"tid", tid},
                     {"args", {{"name", detail::format("{}:{}", device.first, device.second)}}}});
    for (const auto& [index, start_ns, end_ns] : track.intervals) {
      const ProfileEvent& event = timed[index];
      trace.push_back({{"name", event.op},
                       {"cat", is_backward(event.op) ? "backward" : "forward"},
                       {"ph", "X"},
                       {"ts", static_cast<double>(start_ns) / 1e3},
                       {"dur", static_cast<double>(end_ns - start_ns) / 1e3},
                       {"pid", observer_->rank},
                       {"tid", tid},
                       {"args", {{"step", event.step}, {"bytes", event.bytes}}}});
    }
    ++tid;
  }
  return nlohmann::json{{"traceEvents", std::move(trace)}}.dump(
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
