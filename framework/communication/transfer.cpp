#include "framework/communication/transfer.h"

#include <algorithm>
#include <set>

#include "backends/api/backend.h"
#include "backends/api/process_group.h"
#include "framework/communication/agreement.h"
#include "framework/communication/lineage.h"
#include "framework/communication/processes.h"
#include "framework/communication/reshard.h"
#include "framework/context/observer.h"

namespace shardgrad::detail {
namespace {

// Visits the positions that hold part of a window, of those that differ from `position` only along
// the axes that split dimension `dim` and later ones. `held` and `depth` tell how far `dim` is cut.
void for_each_holder(const Layout& layout, std::span<const Range> window, int64_t position,
                     FunctionRef<void(int64_t)> visit, int64_t dim = -1, Range held = {},
                     size_t depth = 0) {
  const AxisList axes = dim < 0 ? AxisList() : layout.mapping.axes_of(dim);
  if (depth >= axes.size()) {
    if (++dim == rank(layout.shape)) return visit(position);
    return for_each_holder(layout, window, position, visit, dim, {0, layout.shape[dim]});
  }
  const Mesh& mesh = *layout.mapping.mesh;
  const size_t axis = axes[depth];
  const int64_t step = ceil_div(length(held), mesh.axis_size(axis));
  const int64_t stop = std::min(window[dim].stop, held.stop) - held.start;
  for (int64_t i = std::max<int64_t>(window[dim].start - held.start, 0) / step; i * step < stop;
       ++i) {
    for_each_holder(layout, window, mesh.with_coordinate(position, axis, i), visit, dim,
                    cut(held, mesh.axis_size(axis), i), depth + 1);
  }
}

// A host for the first process of `from`, and for each process of `to` that has no part of `from`.
// Empty if there is no such process.
std::vector<Device> hosts_to_reach(const Mesh& from, const Mesh& to) {
  ProcessGroup* job = ProcessGroup::of(from.devices[0]);
  if (job == nullptr || ProcessGroup::of(to.devices[0]) != job) return {};
  std::set<int> ranks;
  for (const Device device : to.devices) ranks.insert(ProcessGroup::owner(device));
  for (const Device device : from.devices) ranks.erase(ProcessGroup::owner(device));
  if (ranks.empty()) return {};
  std::vector<Device> hosts{job->on_rank(cpu(), ProcessGroup::owner(from.devices[0]))};
  for (const int rank : ranks) hosts.push_back(job->on_rank(cpu(), rank));
  return hosts;
}

// The whole value, from the first host to the others.
ValuePtr broadcast(const Value& value, std::span<const Device> hosts) {
  const Layout& layout = value.layout;
  const Immediately now;  // The host sends these bytes itself.
  const ValuePtr whole = allocate(layout.on(Mapping{&Mesh::of(cpu())}));
  const Strided& array = whole->shards[0];
  Processes(hosts).collective(format("transfer of {} {}", layout.dtype, layout.shape), 0, [&] {
    if (ProcessGroup::is_local(hosts[0])) read_window(array, filled(array.rank(), 0), value);
    ProcessGroup::of(hosts[0])->broadcast({array.data, static_cast<size_t>(array.bytes())}, hosts);
  });
  return whole;
}

// Each device copies just its own shard, from wherever the parts of it are.
void fill_shards(const Value& result, const ValuePtr& value) {
  const Mesh& mesh = result.mesh();
  ValuePtr source = readable(value);
  const std::vector<Device> hosts = hosts_to_reach(value->mesh(), mesh);
  if (ProcessGroup::of(value->mesh().devices[0]) == nullptr) {
    set_lineage(result, check_same_data(mesh, source));
  } else if (hosts.empty()) {
    set_lineage(result, lineage_of(*value));
  } else {
    if (std::ranges::any_of(hosts, ProcessGroup::is_local)) source = broadcast(*source, hosts);
    set_fresh_lineage(result);
  }
  for (size_t i = 0; i < result.shards.size(); ++i) {
    Shape start;
    for (int64_t dim = 0; dim < rank(result.layout.shape); ++dim) {
      start.push_back(result.layout.range(dim, mesh.local_positions[i]).start);
    }
    read_window(result.shards[i], start, *source);
  }
}

}  // namespace

void check_has_values(const Layout& layout) {
  check_known(layout);
  const Mesh& mesh = *layout.mapping.mesh;
  if (mesh.is_dry_run()) {
    fail<ShardingError>("{} has no values: plan_sharding works on shapes alone", describe(layout));
  }
  if (mesh.is_meta()) fail<ValueError>("{} has no values: it is on meta", describe(layout));
}

ValuePtr readable(const ValuePtr& value) {
  check_has_values(value->layout);
  const Mesh& mesh = value->mesh();
  const Mapping target = mesh.is_all_local() ? value->layout.mapping.reduced() : Mapping{&mesh};
  return target == value->layout.mapping ? value : reshard(value, target, Sharing::allowed);
}

std::shared_ptr<Value> transfer(const ValuePtr& value, const Mapping& target) {
  const Layout& layout = value->layout;
  std::shared_ptr<Value> result = allocate(layout.on(target));
  if (!target.mesh->is_meta()) fill_shards(*result, value);
  report_collective(Collective::transfer, "", numel(layout.shape) * element_size(layout.dtype));
  return result;
}

void read_window(const Strided& out, const Shape& start, const Value& value) try {
  const std::vector<int64_t>& positions = value.mesh().local_positions;
  if (positions.empty()) {
    fail<ShardingError>("this process holds no shard of {}; move it to a mesh that spans this one",
                        describe(value.layout));
  }
  if (out.numel() == 0) return;
  // A replica on the same GPU spares a copy between two. No machine has more than this many.
  const std::span nearby(value.shards.data(), std::min<size_t>(value.shards.size(), 64));
  const auto here = std::ranges::find(nearby, out.device, &Strided::device);
  SmallVector<Range, kMaxRank> window;
  for (int64_t dim = 0; dim < out.rank(); ++dim)
    window.push_back({start[dim], start[dim] + out.shape[dim]});
  for_each_holder(value.layout, window, positions[here == nearby.end() ? 0 : here - nearby.begin()],
                  [&](int64_t at) { read_overlap(out, start, value, value.mesh().shard_at(at)); });
} catch (const std::exception& error) {
  Processes(value.mesh()).report_failure(error);  // A GPU tells of a bad label only now.
  throw;
}

void read_overlap(const Strided& out, const Shape& start, const Value& value, size_t shard) {
  Strided to = out;
  Strided from = value.shards[shard];
  for (int64_t dim = 0; dim < out.rank(); ++dim) {
    const Range held = value.layout.range(dim, value.mesh().local_positions[shard]);
    const int64_t first = std::max(held.start, start[dim]);
    const int64_t count =
        std::max<int64_t>(std::min(held.stop, start[dim] + out.shape[dim]) - first, 0);
    to = to.sliced(dim, first - start[dim], count);
    from = from.sliced(dim, first - held.start, count);
  }
  if (to.numel() > 0) copy(to, from);
}

}  // namespace shardgrad::detail
