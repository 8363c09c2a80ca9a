#include <shardgrad/framework/creation.h>
#include <shardgrad/ops/attention.h>

#include "backends/queue/scheduler.h"
#include "ops/common.h"

namespace shardgrad::nn {

using namespace detail;

namespace {

constexpr int64_t kPositions = 2;

bool may_join(const Tensor& x, const Tensor& other) {
  return layout_of(x).mapping.mesh->may_join(*layout_of(other).mapping.mesh);
}

// The rule for an op's operands. `copy_` would cross between meshes in silence, at every step.
void check_same_mesh(const Tensor& a, const Tensor& b) {
  if (thread_state.modes.dry_run || layout_of(a).mapping.mesh == layout_of(b).mapping.mesh ||
      may_join(a, b) || may_join(b, a))
    return;
  fail<ShardingError>("keys or values are on different devices: {} and {}; move one with to()",
                      a.mapping().mesh(), b.mapping().mesh());
}

void check_continues(std::string_view what, const Tensor& stored, const Tensor& added) {
  if (!stored.defined()) return;
  check_same_mesh(stored, added);
  Shape shape = shape_of(stored);
  shape[kPositions] = added.size(kPositions);
  if (added.dtype() != stored.dtype() || shape_of(added) != shape) {
    fail<ValueError>("the {} must be {} {}, as the earlier ones were, but are {}", what,
                     stored.dtype(), shape, added.spec());
  }
}

// With positions split, a view of the first few would have to move at every step.
Tensor room_for(const Tensor& like, int64_t capacity) {
  Shape shape = shape_of(like);
  shape[kPositions] = capacity;
  Mapping mapping = layout_of(like).mapping.reduced();
  for (const size_t axis : mapping.axes_of(kPositions)) mapping.set(axis, Use::replicated);
  return zeros(shape, {.dtype = like.dtype(), .on = Plain::wrap(mapping)});
}

Tensor copied_to(Tensor room, const Tensor& stored, int64_t length) {
  const Scoped keeps_history(thread_state.modes.grad_enabled, true);  // As if it had not moved.
  narrow(room, kPositions, 0, length).copy_(narrow(stored, kPositions, 0, length));
  return room;
}

Tensor copy_of(const Tensor& stored) { return stored.defined() ? stored.clone() : stored; }

}  // namespace

KeyValueCache::KeyValueCache(int64_t capacity) : capacity_(capacity) {
  const OpScope scope("KeyValueCache");
  if (capacity < 0) fail<ValueError>("the capacity must not be negative, but is {}", capacity);
}

KeyValueCache::KeyValueCache(const KeyValueCache& other)
    : keys_(copy_of(other.keys_)),
      values_(copy_of(other.values_)),
      capacity_(other.capacity_),
      length_(other.length_) {
  run_queue();  // It may be about to replace another.
}

KeyValueCache::KeyValueCache(KeyValueCache&& other) noexcept
    : keys_(std::move(other.keys_)),
      values_(std::move(other.values_)),
      capacity_(other.capacity_),
      length_(std::exchange(other.length_, 0)) {}

KeyValueCache& KeyValueCache::operator=(KeyValueCache other) noexcept {
  keys_ = std::move(other.keys_);
  values_ = std::move(other.values_);
  capacity_ = other.capacity_;
  length_ = other.length_;
  return *this;
}

std::pair<Tensor, Tensor> KeyValueCache::append(const Tensor& keys, const Tensor& values) {
  const OpScope scope("KeyValueCache::append");
  if (keys.dim() != 4 || values.dim() != 4 ||
      sub_shape(shape_of(keys), 0, 3) != sub_shape(shape_of(values), 0, 3)) {
    fail<ValueError>(
        "the keys {} and values {} must be (batch, heads, positions, width), and agree in the "
        "first three",
        keys.shape(), values.shape());
  }
  check_same_mesh(keys, values);
  check_continues("keys", keys_, keys);
  check_continues("values", values_, values);

  // No member changes before the last step that can fail.
  const int64_t added = keys.size(kPositions), length = length_ + added;
  const int64_t capacity = length > capacity_ ? std::max(length, 2 * capacity_) : capacity_;
  const auto written = [&](const Tensor& stored, const Tensor& fresh) {
    Tensor room = stored.defined() ? stored : room_for(fresh, capacity);
    if (may_join(room, fresh)) {
      room = copied_to(room_for(fresh, capacity), stored, length_);
    } else if (room.size(kPositions) < capacity) {
      room = copied_to(room_for(stored, capacity), stored, length_);
    }
    narrow(room, kPositions, length_, added).copy_(fresh);
    return room;
  };
  Tensor all_keys = written(keys_, keys);
  Tensor all_values = written(values_, values);
  std::pair views{narrow(all_keys, kPositions, 0, length),
                  narrow(all_values, kPositions, 0, length)};
  run_queue();
  keys_ = std::move(all_keys);
  values_ = std::move(all_values);
  capacity_ = capacity;
  length_ = length;
  return views;
}

}  // namespace shardgrad::nn
