#include "framework/communication/mirror.h"

#include <algorithm>

#include "backends/api/backend.h"
#include "framework/communication/lineage.h"
#include "framework/communication/reshard.h"
#include "framework/storage/recipe.h"
#include "framework/storage/saved_value.h"

namespace shardgrad::detail {
namespace {

constexpr uint64_t kStale = UINT64_MAX;  // No base has this version.

void link(const Value& copy, const ValuePtr& base, const std::optional<Span>& span) {
  std::unique_ptr<MirrorLinks>& links = copy.storage->links;
  if (!links) links = std::make_unique<MirrorLinks>();
  links->all.push_back({base, span, copy.layout, copy.shards, base->storage->version});
}

// The base's elements in another mapping, to be read.
ValuePtr read_base(const ValuePtr& base, const Mapping& mapping, const std::optional<Span>& span) {
  if (base->layout.mapping == mapping && !span) return base;
  if (!span) return reshard(base, mapping, Sharing::allowed);
  return reshard_cropped(cropped(*base, *span), mapping, {*span, base->layout.shape[span->dim]});
}

void copy_shards(std::span<const Strided> to, std::span<const Strided> from) {
  for (size_t i = 0; i < to.size(); ++i) copy(to[i], from[i]);
}

// The indices that a view of a row-major array covers along one dimension. Outer dimensions add
// only multiples of `period` to an offset, so the remainder tells the index, unless it wraps round.
Range reach_in(const Strided& array, int64_t dim, const Strided& view) {
  const int64_t stride = array.strides[dim], period = stride * array.shape[dim];
  const int64_t first = (view.data - array.data) / element_size(array.dtype) % period;
  int64_t last = first;
  for (int64_t i = 0; i < view.rank() && last < period; ++i) {
    last += view.strides[i] < 0 ? period : (view.shape[i] - 1) * (view.strides[i] % period);
  }
  return last < period ? Range{first / stride, last / stride + 1} : Range{0, array.shape[dim]};
}

// Which elements of the link's span a write to this view of the mirror may have changed. Processes
// must agree on that, and each sees only its own shards, so those must be alike.
Range written_part(const MirrorLink& link, int64_t dim, const Value& view) {
  const Mesh& mesh = Mesh::of(view.mesh().handle());  // The real one, in a dry run.
  if (numel(view.layout.shape) == 0) return {0, 0};
  const Range all{0, link.layout.shape[dim]};
  const bool are_alike = link.layout.local_shape(0) == link.layout.local_shape(mesh.size() - 1);
  if (!mesh.is_all_local() && !are_alike) return all;
  Range part{all.stop, 0};
  for (size_t i = 0; i < view.shards.size(); ++i) {
    if (view.shards[i].numel() == 0) continue;
    const Range reach = reach_in(link.shards[i], dim, view.shards[i]);
    part = {std::min(part.start, reach.start), std::max(part.stop, reach.stop)};
  }
  return length(part) > 0 ? part : all;  // With no element of the view here, there is no telling.
}

// Only what was written, or filling a mirror row by row would take quadratic time.
void write_span_back(const Value& base, const Span& mirrored, const Value& mirror, Range part) {
  if (length(part) == 0) return;
  const auto [dim, start, count, step] = mirrored;
  const Span span{dim, start + part.start * step, length(part), step};
  const ValuePtr moved = reshard_cropped(cropped(mirror, {dim, part.start, length(part)}),
                                         base.layout.mapping, {span, base.layout.shape[dim]});
  copy_shards(cropped(base, span)->shards, moved->shards);
}

// Exposed memory changes unseen. Across processes that is ignored, since all must decide alike.
bool may_have_changed(const MirrorLink& link) {
  const Storage& base = *link.base->storage;
  return base.version != link.version || (base.exposed && link.base->mesh().is_all_local() &&
                                          link.layout.mapping.mesh->is_all_local());
}

bool is_linked(const Value& value) {
  const auto covers = [&](const MirrorLink& link) {
    return std::ranges::any_of(link.shards, [&](const Strided& linked) {
      return std::ranges::any_of(value.shards,
                                 [&](const Strided& s) { return linked.overlaps(s); });
    });
  };
  return value.storage->links &&
         (!value.mesh().is_all_local() || std::ranges::any_of(value.storage->links->all, covers));
}

// The value that a mirror is a plain copy of, or else the mirror. So repeated moves make no chain.
ValuePtr original_of(const ValuePtr& mirror) {
  const std::vector<MirrorLink>& links = mirror->storage->links->all;
  if (links.size() != 1 || links[0].span || links[0].layout != mirror->layout) return mirror;
  // The link of an earlier home may cover only part of it, and this may be another part.
  for (const std::weak_ptr<Storage>& home : links[0].base->storage->earlier_homes) {
    if (home.lock() == mirror->storage) return mirror;
  }
  const Shape plain = row_major_strides(mirror->layout.shape);
  return mirror->strides == plain && links[0].base->strides == plain ? links[0].base : mirror;
}

// Else each move would add a link to a chain, and keep one more copy alive.
void pass_on_earlier_homes(const ValuePtr& old, const ValuePtr& now) {
  for (const std::weak_ptr<Storage>& weak : old->storage->earlier_homes) {
    const std::shared_ptr<Storage> home = weak.lock();
    if (!home) continue;
    const std::lock_guard lock(home->links->mutex);
    for (MirrorLink& link : home->links->all) {
      if (link.base != old || link.span) continue;
      link.base = now;
      if (old->storage->exposed) link.version = kStale;
      now->storage->earlier_homes.push_back(home);
    }
  }
  now->storage->earlier_homes.push_back(old->storage);
}

}  // namespace

std::shared_ptr<Value> make_mirror(const ValuePtr& base, const Mapping& mapping,
                                   const std::optional<Span>& span) {
  const ValuePtr distinct = without_repeats(base);
  Mapping held = mapping;
  for (size_t axis = 0; axis < kMaxMeshAxes; ++axis) {
    const AxisUse& use = mapping.axes[axis];
    if (use.is_sharded() && distinct->layout.shape[use.dim] != base->layout.shape[use.dim]) {
      held.set(axis, Use::replicated);
    }
  }
  ValuePtr moved = read_base(distinct, held, span);
  if (moved->storage == base->storage) moved = compact_copy(*moved);
  link(*moved, distinct, span);

  const std::shared_ptr<Value> model = view_of(*base, base->layout);
  if (span) model->layout.shape[span->dim] = span->count;
  std::shared_ptr<Value> mirror = view_of(*moved, moved->layout.on(mapping));
  mirror->shards = moved->shards;
  repeat_like(*mirror, *model);
  // Repeats along a split dimension have arrived as copies, and a reshape may need them as one.
  for (Strided& shard : mirror->shards) {
    for (int64_t dim = 0; dim < shard.rank(); ++dim) {
      if (base->repeats(dim)) shard.strides[dim] = 0;
    }
  }
  set_view_lineage(*mirror, lineage_of(*base));
  // The copies of an element that is repeated over several shards would come apart.
  mirror->read_only = base->read_only || distinct->repeats_elements() || held != mapping;
  return mirror;
}

void redirect(const ValuePtr& old, const ValuePtr& now) {
  if (old->storage == now->storage || old->layout.dtype != now->layout.dtype ||
      !old->is_writable() || old->mesh().is_meta() != now->mesh().is_meta()) {
    return;
  }
  // If the old elements already follow some others, the new ones must follow those too.
  if (is_linked(*old)) {
    link(*now, original_of(old), {});
  } else {
    // The new storage becomes the root, so it carries on the old one's record of writes.
    now->storage->version = old->root()->version.load();
    WriteWatch(*old).extend_to(*now->storage);
    link(*old, now, {});
    pass_on_earlier_homes(old, now);
  }
  if (now->recipe) now->recipe->version = now->root()->version;
  // Earlier views find their elements by strides, so they follow only if those mean the same.
  if (old->recipe && old->recipe->is_whole(*old) && old->recipe->is_whole(*now)) {
    now->recipe = old->recipe;
  }
}

bool is_stale(const Value& value) {
  MirrorLinks* links = value.storage->links.get();
  if (links == nullptr) return false;
  const std::lock_guard lock(links->mutex);
  return std::ranges::any_of(links->all, [](const MirrorLink& link) {
    return may_have_changed(link) || is_stale(*link.base);
  });
}

void refresh(const Value& value) {
  Storage& storage = *value.storage;
  if (!storage.links) return;
  const std::lock_guard lock(storage.links->mutex);
  for (MirrorLink& link : storage.links->all) {
    refresh(*link.base);
    if (!may_have_changed(link)) continue;
    const Immediately now;  // It is about to count as done.
    const Storage& base = *link.base->storage;
    const ValuePtr current = read_base(link.base, link.layout.mapping, link.span);
    if (base.exposed) expose(storage);
    copy_shards(link.shards, current->shards);
    if (std::exchange(link.version, base.version) != link.version) {
      mark_written(storage, base.last_writer);
    }
  }
}

void write_back(const Value& value) {
  const Storage& storage = *value.storage;
  if (!storage.links) return;
  const std::lock_guard lock(storage.links->mutex);
  const Immediately now;  // It is about to count as done.
  // If several mirrors of one base were written at once, the later ones lack the others' rows.
  const bool was_current = std::ranges::all_of(storage.links->all, [](const MirrorLink& link) {
    return link.version == link.base->storage->version;
  });
  // If this fails, the mirror goes back to its base's values.
  for (MirrorLink& link : storage.links->all) link.version = kStale;
  for (MirrorLink& link : storage.links->all) {
    const Value& base = *link.base;
    const std::shared_ptr<Value> written = view_of(value, link.layout);
    written->shards = link.shards;
    written->strides = row_major_strides(link.layout.shape);
    if (const std::optional<Span>& span = link.span) {
      write_span_back(base, *span, *written, written_part(link, span->dim, value));
    } else {
      copy_shards(base.shards, read_base(written, base.layout.mapping, {})->shards);
    }
    mark_written(*base.storage, storage.last_writer);
    if (was_current || !link.span) link.version = base.storage->version;
    write_back(base);
  }
}

}  // namespace shardgrad::detail
