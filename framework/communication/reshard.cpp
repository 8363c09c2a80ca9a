#include "framework/communication/reshard.h"

#include <algorithm>

#include "backends/api/backend.h"
#include "backends/base/fail.h"
#include "framework/communication/agreement.h"
#include "framework/communication/lineage.h"
#include "framework/communication/processes.h"
#include "framework/sharding/reshard_plan.h"

namespace shardgrad::detail {
namespace {

using Kind = ReshardStep::Kind;

Exchange exchange_of(const Mesh::Group& group, const Value& from, const Value& to) {
  Exchange exchange;
  for (const size_t shard : group.shards) {
    exchange.in.push_back(&from.shards[shard]);
    exchange.out.push_back(&to.shards[shard]);
  }
  return exchange;
}

// How the axis, the innermost of its dimension in this layout, cuts what a group holds.
std::vector<Range> ranges_along(Layout layout, size_t axis, int64_t position) {
  const int64_t dim{layout.mapping.axes[axis].dim};
  const int64_t count = layout.mapping.mesh->axis_size(axis);
  layout.mapping.set(axis, Use::replicated);
  const Range whole{0, length(layout.range(dim, position))};
  std::vector<Range> ranges(count);
  for (int64_t i = 0; i < count; ++i) ranges[i] = cut(whole, count, i);
  return ranges;
}

void exchange_along(const ReshardStep& step, const Value& from, const Value& to) {
  const Mesh& mesh = from.mesh();
  for (const Mesh::Group& group : mesh.groups(step.axis)) {
    const Exchange exchange = exchange_of(group, from, to);
    const auto cut_of = [&](const Layout& layout, std::vector<Range>& ranges) {
      ranges = ranges_along(layout, step.axis, mesh.local_positions[group.shards[0]]);
      return Cut{layout.mapping.axes[step.axis].dim, ranges};
    };
    std::vector<Range> joined;
    std::vector<Range> split;
    Communicator& communicator = *group.communicator;
    if (step.kind == Kind::all_gather) {
      communicator.all_gather(exchange, cut_of(from.layout, joined));
    } else if (step.kind == Kind::reduce_scatter) {
      communicator.reduce_scatter(exchange, cut_of(to.layout, split));
    } else if (step.kind == Kind::all_to_all) {
      communicator.all_to_all(exchange, cut_of(from.layout, joined), cut_of(to.layout, split));
    } else if (const auto in_flight = communicator.all_reduce({&exchange, 1}, Combine::sum)) {
      in_flight->wait();
    }
  }
}

// `source` is the value that the first step began with.
ValuePtr run_collective(const Value& from, const ReshardStep& step, const Value& source) {
  const Mesh& mesh = from.mesh();
  const std::shared_ptr<Value> to = allocate(from.layout.on(step.result));
  if (spans_processes(mesh, step.axis)) {
    const std::string call = format("{} along {} of {}", step.collective(),
                                    in_quotes(mesh.names[step.axis]), describe(from.layout));
    const uint64_t lineage = hash_next(lineage_of(source), hash_of(describe(to->layout)));
    Processes(mesh).collective(call, lineage, [&] { exchange_along(step, from, *to); });
  } else {
    exchange_along(step, from, *to);
  }
  log_collective(step.collective(), mesh.names[step.axis], step.bytes);
  return to;
}

// A step without communication copies nothing: its shards point into the source's.
ValuePtr run_locally(const Value& from, const ReshardStep& step) {
  const Mesh& mesh = from.mesh();
  const std::shared_ptr<Value> to = shape_only(from.layout.on(step.result));
  to->storage->lender = from.storage;
  to->shards = from.shards;
  for (size_t i = 0; i < to->shards.size(); ++i) {
    Strided& shard = to->shards[i];
    const int64_t coordinate = mesh.coordinate(mesh.local_positions[i], step.axis);
    if (step.kind == Kind::slice) {
      const int64_t dim{step.result.axes[step.axis].dim};
      shard = shard.sliced(dim, cut({0, shard.shape[dim]}, mesh.axis_size(step.axis), coordinate));
    } else if (step.kind == Kind::keep_one && coordinate != 0) {
      const Block& block =
          to->storage->blocks.emplace_back(*shard.device, element_size(shard.dtype));
      const Strided zero{shard.device, block.data(), shard.dtype, {}, {}};
      fill(zero, 0);
      shard = zero.broadcast_to(shard.shape);
    }
  }
  return to;
}

// Each device of the new mesh copies just its own shard, from wherever the parts of it are.
ValuePtr transfer(const ValuePtr& value, const Mapping& target) {
  const ValuePtr source = readable(value);
  const bool is_upload = value->mesh().is_all_local();
  const uint64_t lineage = is_upload ? check_same_data(*target.mesh, source) : lineage_of(*value);
  const std::shared_ptr<Value> result = allocate(value->layout.on(target));
  if (!target.mesh->is_all_local()) set_lineage(*result, lineage);
  for (size_t i = 0; i < result->shards.size(); ++i) {
    Shape start;
    for (int64_t dim = 0; dim < rank(result->layout.shape); ++dim) {
      start.push_back(result->layout.range(dim, target.mesh->local_positions[i]).start);
    }
    read_window(result->shards[i], start, *source);
  }
  const Layout& layout = value->layout;
  log_collective(Collective::transfer, "", numel(layout.shape) * element_size(layout.dtype));
  return result;
}

// Whether two positions differ only along axes that split the value.
bool same_replica(const Mapping& mapping, int64_t a, int64_t b) {
  for (size_t axis = 0; axis < mapping.mesh->axis_count(); ++axis) {
    if (!mapping.axes[axis].is_sharded() &&
        mapping.mesh->coordinate(a, axis) != mapping.mesh->coordinate(b, axis)) {
      return false;
    }
  }
  return true;
}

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
  const bool changes_mesh = &value->mesh() != target.mesh;
  ValuePtr result = changes_mesh ? transfer(value, target.reduced()) : value;
  bool is_own = changes_mesh;
  for (const ReshardStep& step : plan_reshard(result->layout, target).steps) {
    result =
        step.communicates() ? run_collective(*result, step, *value) : run_locally(*result, step);
    is_own = step.communicates();
    // A slice of a gathered copy would keep all of that copy alive.
    if (is_own) sharing = Sharing::never;
  }
  return is_own || sharing == Sharing::allowed ? result : compact_copy(*result);
}

AllReduce::AllReduce(std::span<const std::shared_ptr<Value>> values, size_t axis, Combine combine) {
  const Mesh& mesh = values[0]->mesh();
  int64_t bytes = 0;
  for (const std::shared_ptr<Value>& value : values) {
    bytes += group_bytes(value->layout, axis);
    value->layout.mapping.set(axis, Use::replicated);
  }
  if (mesh.axis_size(axis) == 1 || values[0]->shards.empty()) return;
  const auto start = [&] {
    for (const Mesh::Group& group : mesh.groups(axis)) {
      SmallVector<Exchange, 8> exchanges;
      for (const auto& value : values) exchanges.push_back(exchange_of(group, *value, *value));
      if (auto started = group.communicator->all_reduce(exchanges, combine)) {
        in_flight_.push_back(std::move(started));
      }
    }
  };
  if (spans_processes(mesh, axis)) {
    auto lineage = static_cast<uint64_t>(combine);
    for (const auto& value : values) {
      lineage = hash_next(hash_next(lineage, lineage_of(*value)), hash_of(describe(value->layout)));
    }
    const std::string more = values.size() > 1 ? format(" and {} more", values.size() - 1) : "";
    const TensorSpec first{values[0]->layout.dtype, values[0]->layout.shape};
    Processes(mesh).collective(
        format("all_reduce along {} of {}{}", in_quotes(mesh.names[axis]), first, more), lineage,
        start);
  } else {
    start();
  }
  log_collective(Collective::all_reduce, mesh.names[axis], bytes);
}

void AllReduce::wait() {
  for (const std::unique_ptr<InFlight>& collective : in_flight_) collective->wait();
  in_flight_.clear();
}

ValuePtr readable(const ValuePtr& value) {
  check_known(value->layout);
  if (value->shards.empty()) {
    fail<ShardingError>("{} has no values here: plan_sharding works on shapes alone",
                        describe(value->layout));
  }
  const Mapping& mapping = value->layout.mapping;
  const Mapping target = value->mesh().is_all_local() ? mapping.reduced() : Mapping{mapping.mesh};
  if (target == mapping) return value;
  // Remembered copies are left alone, since under MPI they would make the calls differ.
  return reshard(value, target, Sharing::allowed);
}

void read_window(const Strided& out, const Shape& start, const Value& value) try {
  const std::vector<int64_t>& positions = value.mesh().local_positions;
  const Strided* here = std::ranges::find(value.shards, out.device, &Strided::device);
  const int64_t nearest = positions[here == value.shards.end() ? 0 : here - value.shards.begin()];
  for (size_t i = 0; i < positions.size(); ++i) {
    if (same_replica(value.layout.mapping, positions[i], nearest)) {
      read_overlap(out, start, value, i);
    }
  }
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
