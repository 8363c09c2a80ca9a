#include "framework/communication/reshard.h"

#include <algorithm>

#include "backends/api/backend.h"
#include "backends/base/fail.h"
#include "framework/communication/groups.h"
#include "framework/communication/lineage.h"
#include "framework/communication/processes.h"
#include "framework/communication/transfer.h"
#include "framework/context/observer.h"
#include "framework/sharding/reshard_plan.h"

namespace shardgrad::detail {
namespace {

using Kind = ReshardStep::Kind;

bool is_cropped(const Crop* crop, int64_t dim) { return crop != nullptr && crop->span.dim == dim; }

// What a position holds of a dimension, before any cropping.
Range uncropped_range(Layout layout, const Crop* crop, int64_t dim, int64_t position) {
  if (is_cropped(crop, dim)) layout.shape[dim] = crop->size;
  return layout.range(dim, position);
}

// The part of a group's elements that each member holds, along the dimension of which the axis is
// the innermost splitter.
auto member_ranges(Layout layout, const Crop* crop, size_t axis, int64_t position) {
  const int64_t dim{layout.mapping.axes[axis].dim};
  const int64_t members = layout.mapping.mesh->axis_size(axis);
  layout.mapping.set(axis, Use::replicated);
  return
      [crop, dim, members, group = uncropped_range(layout, crop, dim, position)](int64_t member) {
        const auto kept = [&](Range all) {
          return is_cropped(crop, dim) ? crop->span.within(all) : all;
        };
        const Range held = kept(cut(group, members, member));
        const int64_t first = kept(group).start;
        return Range{held.start - first, held.stop - first};
      };
}

Started start_in(const DeviceGroup& group, Collective kind, size_t axis,
                 std::span<const Moved> values, Combine combine) {
  const Mesh& mesh = values[0].from->mesh();
  std::vector<std::vector<Range>> cuts;  // The ranges stay where they are as it grows.
  const auto cut_of = [&](const Layout& layout, const Crop* crop) {
    const AxisUse& use = layout.mapping.axes[axis];
    // On meta a collective must cost no more on a larger mesh.
    if (!use.is_sharded() || mesh.is_meta()) return Cut{use.is_sharded() ? use.dim : 0};
    const auto of = member_ranges(layout, crop, axis, mesh.local_positions[group.shards[0]]);
    std::vector<Range>& ranges = cuts.emplace_back();
    for (int64_t i = 0; i < mesh.axis_size(axis); ++i) ranges.push_back(of(i));
    return Cut{use.dim, ranges};
  };
  SmallVector<Exchange, 8> exchanges;
  for (const auto& [from, to, lineage, crop] : values) {
    Exchange& arrays = exchanges.emplace_back(
        Exchange{{}, {}, cut_of(from->layout, crop), cut_of(to->layout, crop)});
    for (const size_t shard : group.shards) {
      arrays.in.push_back(&from->shards[shard]);
      arrays.out.push_back(&to->shards[shard]);
    }
  }
  switch (kind) {
    case Collective::all_gather: return group.communicator->all_gather(exchanges);
    case Collective::reduce_scatter: return group.communicator->reduce_scatter(exchanges);
    case Collective::all_to_all: return group.communicator->all_to_all(exchanges);
    default: return group.communicator->all_reduce(exchanges, combine);
  }
}

// The other parts are -0, the one number whose addition changes nothing.
void keep_one(size_t axis, const Value& from, const Value& to) {
  const Mesh& mesh = from.mesh();
  for (size_t i = 0; i < to.shards.size(); ++i) {
    if (mesh.coordinate(mesh.local_positions[i], axis) == 0) {
      copy(to.shards[i], from.shards[i]);
    } else {
      fill(to.shards[i], -0.0);
    }
  }
}

// Runs the steps of a plan on one value.
class Resharder {
 public:
  Resharder(const Value& source, const Crop* crop) : source_(source), crop_(crop) {}

  ValuePtr run(ValuePtr value, const Mapping& target, Sharing sharing) const {
    const std::shared_ptr<Storage> first = value->storage;
    bool is_compact = false;
    for (const ReshardStep& step : plan_reshard(value->layout, target).steps) {
      is_compact = step.communicates() || step.kind == Kind::keep_one;
      value = is_compact ? copy_step(*value, step) : view_step(*value, step);
    }
    // A slice of a gathered copy would keep all of that copy alive.
    const bool may_share = sharing == Sharing::allowed && value->storage == first;
    if (is_compact || may_share) return value;
    const std::shared_ptr<Value> compact = allocate_as(value->layout);
    for (size_t i = 0; i < value->shards.size(); ++i) copy(compact->shards[i], value->shards[i]);
    return compact;
  }

 private:
  [[nodiscard]] std::shared_ptr<Value> allocate_as(const Layout& layout) const {
    if (crop_ == nullptr) return allocate(layout);
    return allocate(layout, [&](int64_t position) {
      Shape shape = layout.local_shape(position);
      const Span& span = crop_->span;
      shape[span.dim] = length(span.within(uncropped_range(layout, crop_, span.dim, position)));
      return shape;
    });
  }

  // A step whose result needs memory of its own.
  [[nodiscard]] ValuePtr copy_step(const Value& from, const ReshardStep& step) const {
    const std::shared_ptr<Value> to = allocate_as(from.layout.on(step.result));
    if (step.kind == Kind::keep_one) {
      keep_one(step.axis, from, *to);
      return to;
    }
    const Moved moved{&from, to.get(), lineage_of(source_), crop_};
    for (const Started& each : start_collective(step.collective(), step.axis, {&moved, 1})) {
      each->wait();
    }
    return to;
  }

  [[nodiscard]] ValuePtr view_step(const Value& from, const ReshardStep& step) const {
    const Mesh& mesh = from.mesh();
    const std::shared_ptr<Value> to = view_of(from, from.layout.on(step.result));
    to->shards = from.shards;
    for (size_t i = 0; step.kind == Kind::slice && i < to->shards.size(); ++i) {
      const int64_t position = mesh.local_positions[i];
      const auto of = member_ranges(to->layout, crop_, step.axis, position);
      to->shards[i] = to->shards[i].sliced(step.result.axes[step.axis].dim,
                                           of(mesh.coordinate(position, step.axis)));
    }
    return to;
  }

  const Value& source_;
  const Crop* crop_;
};

}  // namespace

void check_known(const Layout& layout) {
  if (layout.mapping.has(Use::unknown)) {
    fail<ShardingError>("{} has no global value; use local_map, local or from_locals",
                        describe(layout));
  }
}

ValuePtr reshard(const ValuePtr& value, const Mapping& target, Sharing sharing) {
  check_known(value->layout);
  check_known(value->layout.on(target));
  if (&value->mesh() == target.mesh) return Resharder(*value, nullptr).run(value, target, sharing);
  const ValuePtr moved = MeshTransfer(value, target.reduced()).wait();
  return target.has(Use::partial) ? reshard(moved, target, sharing) : moved;
}

ValuePtr cropped(const Value& value, const Span& span) {
  const std::shared_ptr<Value> view = view_of(value, value.layout);
  view->layout.shape[span.dim] = span.count;
  for (size_t i = 0; i < value.shards.size(); ++i) {
    const Range held = value.layout.range(span.dim, value.mesh().local_positions[i]);
    view->shards.push_back(part_in_shard(value.shards[i], held, span));
  }
  return view;
}

Strided part_in_shard(const Strided& shard, Range held, const Span& span) {
  const Range part = span.within(held);
  const int64_t start = length(part) == 0 ? 0 : span.start + part.start * span.step - held.start;
  return shard.sliced(span.dim, start, length(part), span.step);
}

ValuePtr reshard_cropped(const ValuePtr& value, const Mapping& target, const Crop& crop) {
  return Resharder(*value, &crop).run(value, target, Sharing::allowed);
}

std::vector<Started> start_collective(Collective kind, size_t axis, std::span<const Moved> values,
                                      Combine combine) {
  const Mesh& mesh = values[0].from->mesh();
  std::vector<Started> in_flight;
  const auto start = [&] {
    for (const DeviceGroup& group : groups_along(mesh, axis)) {
      if (Started each = start_in(group, kind, axis, values, combine))
        in_flight.push_back(std::move(each));
    }
  };
  if (spans_processes(mesh, axis)) {
    Digest digest(combine);
    for (const auto& [from, to, lineage, crop] : values) {
      digest.add(lineage);
      digest.add(std::string_view(describe(to->layout)));
      if (crop != nullptr) digest.add(crop->span);
    }
    const std::string more = values.size() > 1 ? format(" and {} more", values.size() - 1) : "";
    Processes(mesh).collective(format("{} along {} of {}{}", kind, in_quotes(mesh.names[axis]),
                                      describe(values[0].from->layout), more),
                               digest.value(), start);
  } else {
    start();
  }
  int64_t bytes = 0;
  for (const Moved& value : values) bytes += group_bytes(value.from->layout, axis);
  report_collective(kind, mesh.names[axis], bytes);
  return in_flight;
}

AllReduce::AllReduce(std::span<const std::shared_ptr<Value>> values, size_t axis, Combine combine) {
  SmallVector<Moved, 4> moved;
  for (const std::shared_ptr<Value>& value : values) {
    value->layout.mapping.set(axis, Use::replicated);
    moved.push_back({value.get(), value.get(), lineage_of(*value)});
  }
  if (values[0]->mesh().axis_size(axis) == 1) return;
  in_flight_ = start_collective(Collective::all_reduce, axis, moved, combine);
}

void AllReduce::wait() {
  for (const Started& collective : in_flight_) collective->wait();
  in_flight_.clear();
}

}  // namespace shardgrad::detail
