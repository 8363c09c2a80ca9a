#include "framework/communication/transfer.h"

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "backends/api/backend.h"
#include "backends/api/process_group.h"
#include "backends/base/hash.h"
#include "framework/communication/agreement.h"
#include "framework/communication/lineage.h"
#include "framework/communication/link.h"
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

Shape start_of(const Layout& layout, int64_t position) {
  Shape start;
  for (int64_t dim = 0; dim < rank(layout.shape); ++dim) {
    start.push_back(layout.range(dim, position).start);
  }
  return start;
}

// Each device copies just its own shard, from wherever the parts of it are in this process.
void fill_shards(const Value& result, const ValuePtr& value) {
  const Mesh& mesh = result.mesh();
  const ValuePtr source = readable(value);
  set_lineage(result, job_of(value->mesh()) == nullptr ? check_same_data(mesh, source)
                                                       : lineage_of(*value));
  for (size_t i = 0; i < result.shards.size(); ++i) {
    read_window(result.shards[i], start_of(result.layout, mesh.local_positions[i]), *source);
  }
}

ValuePtr without_partial(const ValuePtr& value) {
  const Mapping& mapping = value->layout.mapping;
  return mapping.has(Use::partial) ? reshard(value, mapping.reduced(), Sharing::allowed) : value;
}

// The same shards, in the memory of their processes' hosts.
std::shared_ptr<Value> allocate_on_hosts(Layout layout) {
  const Mesh& mesh = *layout.mapping.mesh;
  std::vector<Device> hosts;
  hosts.reserve(mesh.devices.size());
  for (const Device device : mesh.devices) {
    hosts.push_back(job_of(mesh)->on_rank(cpu(), ProcessGroup::owner(device)));
  }
  layout.mapping.mesh = &Mesh::intern(std::move(hosts), mesh.shape, mesh.names);
  return allocate(layout);
}

void copy_shards(const Value& to, const Value& from) {
  for (size_t i = 0; i < to.shards.size(); ++i) copy(to.shards[i], from.shards[i]);
}

// A box of a tensor that a position of one mesh has, and a position of another needs.
struct Box {
  int64_t from, to;
  SmallVector<Range, kMaxRank> ranges;

  /// In the value's shard at that position. Nothing if it is in another process.
  [[nodiscard]] std::optional<Strided> in(const Value& value, int64_t position) const {
    const Mesh& mesh = value.mesh();
    if (!ProcessGroup::is_local(mesh.devices[position])) return std::nullopt;
    Strided array = value.shards[mesh.shard_at(position)];
    for (int64_t dim = 0; dim < array.rank(); ++dim) {
      const int64_t first = value.layout.range(dim, position).start;
      array = array.sliced(dim, ranges[dim].start - first, length(ranges[dim]));
    }
    return array;
  }
};

// Among replicas, a position takes from one in its own process. Failing that, it takes from the one
// with its own number, so that between two stages each device has one partner.
void for_each_box(const Layout& from, const Layout& to, FunctionRef<void(const Box&)> visit) {
  const std::vector<Device>& senders = from.mapping.mesh->devices;
  const std::vector<Device>& receivers = to.mapping.mesh->devices;
  std::unordered_map<int, int64_t> first_in_process;
  for (int64_t i = 0; i < std::ssize(senders); ++i) {
    first_in_process.try_emplace(ProcessGroup::owner(senders[i]), i);
  }
  for (int64_t position = 0; position < std::ssize(receivers); ++position) {
    if (numel(to.local_shape(position)) == 0) continue;
    const int process = ProcessGroup::owner(receivers[position]);
    int64_t partner = position % std::ssize(senders);
    if (ProcessGroup::owner(senders[partner]) != process && first_in_process.contains(process)) {
      partner = first_in_process[process];
    }
    SmallVector<Range, kMaxRank> window;
    for (int64_t dim = 0; dim < rank(to.shape); ++dim) window.push_back(to.range(dim, position));
    for_each_holder(from, window, partner, [&](int64_t holder) {
      Box box{holder, position, window};
      for (int64_t dim = 0; dim < rank(to.shape); ++dim) {
        const Range held = from.range(dim, holder);
        box.ranges[dim] = {std::max(held.start, window[dim].start),
                           std::min(held.stop, window[dim].stop)};
      }
      visit(box);
    });
  }
}

// Between meshes of one job and one kind of device. Only their own processes take part.
Started send_boxes(const Value& from, const Value& to) {
  if (from.shards.empty() && to.shards.empty()) return nullptr;
  Link& link = Link::between(from.mesh(), to.mesh());
  std::deque<Strided> arrays;
  std::vector<Route> routes;
  bool crosses_processes = false;
  for_each_box(from.layout, to.layout, [&](const Box& box) {
    const Device sender = from.mesh().devices[box.from];
    const Device receiver = to.mesh().devices[box.to];
    crosses_processes |= ProcessGroup::owner(sender) != ProcessGroup::owner(receiver);
    const std::optional<Strided> in = box.in(from, box.from);
    const std::optional<Strided> out = box.in(to, box.to);
    if (in && out) return copy(*out, *in);
    if (!in && !out) return;
    const Strided* here = &arrays.emplace_back(in ? *in : *out);
    routes.push_back({link.member_of(sender), link.member_of(receiver), in ? here : nullptr,
                      in ? nullptr : here});
  });
  // A process outside the source's mesh has not followed its lineage, even if it gets no elements.
  if (crosses_processes || !std::ranges::includes(owners_of(from.mesh()), owners_of(to.mesh()))) {
    set_fresh_lineage(to);
  } else {
    set_lineage(to, lineage_of(from));
  }
  if (!crosses_processes) return nullptr;
  Started started;
  link.processes().collective("transfer of " + describe(from.layout), hash_of(describe(to.layout)),
                              [&] { started = link.communicator().permute(routes); });
  return started;
}

// Each mesh is one device here. It is the message that an estimate of the time needs.
std::pair<Started, Started> send_on_meta(const Value& from, const Value& to) {
  const Device sender = from.mesh().devices[0];
  const Device receiver = to.mesh().devices[0];
  const Strided& out = to.shards[0];
  if (sender == receiver || out.numel() == 0) return {};
  Strided in = from.shards[0];
  if (in.shape != out.shape) {
    in.shape = out.shape;
    in.strides = filled(in.rank(), 0);
  }
  Link& link = Link::between(from.mesh(), to.mesh());
  const Route departure{link.member_of(sender), link.member_of(receiver), &in, nullptr};
  const Route arrival{departure.from, departure.to, nullptr, &out};
  return {link.communicator().permute({&departure, 1}), link.communicator().permute({&arrival, 1})};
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

MeshTransfer::MeshTransfer(const ValuePtr& value, const Mapping& target)
    : result_(allocate(value->layout.on(target))) {
  const Layout& layout = value->layout;
  const Mesh& from = value->mesh();
  const Mesh& to = *target.mesh;
  check_known(layout);
  if (to.is_meta()) {
    if (from.is_meta() && !from.is_dry_run() && !to.is_dry_run()) {
      sent_ = without_partial(value);
      std::tie(sending_, receiving_) = send_on_meta(*sent_, *result_);
    }
  } else if (job_of(from) == nullptr || job_of(from) != job_of(to)) {
    fill_shards(*result_, value);
  } else {
    sent_ = without_partial(value);
    // Between CPUs and GPUs, the hosts carry it.
    if (to.devices[0].is_cpu() && !from.devices[0].is_cpu()) {
      const ValuePtr on_gpus = std::exchange(sent_, allocate_on_hosts(sent_->layout));
      copy_shards(*sent_, *on_gpus);
    } else if (from.devices[0].is_cpu() && !to.devices[0].is_cpu()) {
      on_hosts_ = allocate_on_hosts(result_->layout);
    }
    (result_->shards.empty() ? sending_ : receiving_) =
        send_boxes(*sent_, on_hosts_ ? *on_hosts_ : *result_);
  }
  report_collective(Collective::transfer, "", numel(layout.shape) * element_size(layout.dtype));
}

void MeshTransfer::wait_for_arrival() {
  wait_for(std::exchange(receiving_, nullptr));
  if (!sending_) sent_.reset();
  if (const ValuePtr arrived = std::exchange(on_hosts_, nullptr)) {
    copy_shards(*result_, *arrived);
    set_fresh_lineage(*result_);
  }
}

const std::shared_ptr<Value>& MeshTransfer::wait() {
  wait_for(std::exchange(sending_, nullptr));
  wait_for_arrival();
  return result_;
}

std::shared_ptr<Value> MeshTransfer::receive() {
  wait_for_arrival();
  return std::move(result_);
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
  report_failure(value.mesh(), error);  // A GPU tells of a bad label only now.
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
