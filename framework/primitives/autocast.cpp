#include "framework/primitives/autocast.h"

#include "backends/base/scoped.h"
#include "framework/communication/processes.h"
#include "framework/dispatch/dispatch.h"

namespace shardgrad::detail {
namespace {

struct Narrow {
  static constexpr std::string_view name = "to";
  static constexpr Effect effect = Effect::convert;
  DType dtype;

  [[nodiscard]] auto attributes() const { return std::tie(dtype); }
  void rule(Rule& rule) const {
    rule.element_by_element(dtype).feeds_products = true;
    rule.keeps_layout = true;
  }
  static void kernel(const KernelCall& call) { copy(call.out(), call.in(0)); }
  static void gradient(Backward& backward) { backward.set(0, backward.grad()); }
};

bool is_on_tensor_cores(const Value& value) {
  return !value.shards.empty() && value.shards[0].backend().has_tensor_cores();
}

// Whether the copy is a matter of each shard alone.
bool casts_by_shard(const Tensor& x) {
  return thread_state.tracer == nullptr && layout_of(x).mapping.is_whole_or_split();
}

// Whoever asks for `recompute` would rather have the memory.
bool wants_copies() { return thread_state.record_hook == nullptr; }

// The caller holds the tensor's lock.
NarrowCopy* current_copy(const TensorImpl& impl, DType dtype) {
  NarrowCopy* copy = impl.narrow.get();
  const bool is_current =
      copy != nullptr && copy->dtype == dtype && copy->version == impl.value->storage->version;
  return is_current ? copy : nullptr;
}

// The old copy is freed after the lock is.
void set_copy(TensorImpl& impl, NarrowCopy copy) {
  const std::lock_guard lock(impl.mutex);
  if (!impl.narrow) impl.narrow = std::make_unique<NarrowCopy>();
  std::swap(*impl.narrow, copy);
}

// To `recompute`, a copy must look the same whether it is made or found.
void note_cast(const Tensor& x, const ValuePtr& copy) {
  if (thread_state.record_hook == nullptr) return;
  note_op(digest_of(Narrow{copy->layout.dtype}), std::array{&x}, TensorImpl::make(copy));
}

ValuePtr earlier_copy(TensorImpl& impl, DType dtype) {
  const std::lock_guard lock(impl.mutex);
  NarrowCopy* copy = current_copy(impl, dtype);
  // Memory that others can reach changes without a new version.
  if (copy == nullptr || impl.value->storage->may_borrow()) return nullptr;
  copy->is_wanted = wants_copies();
  return copy->value.lock();
}

ValuePtr copy_of(const Tensor& x, DType dtype) {
  TensorImpl& impl = *TensorImpl::of(x);
  const uint64_t version = value_of(x)->storage->version;
  if (ValuePtr copy = earlier_copy(impl, dtype)) {
    note_cast(x, copy);
    return copy;
  }
  const Scoped unrecorded(thread_state.grad_enabled, false);
  ValuePtr copy = value_of(run(Narrow{dtype}, x));
  set_copy(impl, {.dtype = dtype, .version = version, .value = copy, .is_wanted = wants_copies()});
  return copy;
}

Tensor recorded_copy_of(const Tensor& x, DType dtype) {
  Tensor copy = TensorImpl::make(copy_of(x, dtype));
  record_as_one(Narrow{dtype}, {}, {x}, {copy});
  return copy;
}

}  // namespace

Tensor shared_cast(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype || !casts_by_shard(x)) return x.to(dtype);
  TensorImpl& impl = *TensorImpl::of(x);
  const Value& value = *value_of(x);
  if (value.layout.mapping.is_replicated() || value.storage->is_parameter) {
    return recorded_copy_of(x, dtype);
  }
  std::unique_lock lock(impl.mutex);
  const NarrowCopy* earlier = current_copy(impl, dtype);
  Tensor cast = earlier != nullptr ? earlier->recorded : Tensor();
  lock.unlock();
  if (cast.defined()) {
    if (cast.requires_grad() == (thread_state.grad_enabled && x.requires_grad()) &&
        Processes(value.mesh()).all(value.may_remember())) {
      note_cast(x, value_of(cast));
      return cast;
    }
    set_copy(impl, {});  // In every process, since the copy remembers what was communicated.
  }
  cast = recorded_copy_of(x, dtype);
  lock.lock();
  if (NarrowCopy* copy = current_copy(impl, dtype)) copy->recorded = cast;
  return cast;
}

Tensor cast_in_place_of(const Tensor& x, DType dtype) {
  const Value& value = *value_of(x);
  // Other gradients are reduced as they are scattered, at half the cost in 16 bits.
  const bool stays_put = value.layout.mapping.is_replicated() ||
                         (value.storage->is_parameter && value.storage->storage_axes == 0);
  // Rounding a gradient to float16 can overflow, so that must happen on every layout or on none.
  if (x.dtype() == dtype || !casts_by_shard(x) || !stays_put || dtype == DType::float16) {
    return shared_cast(x, dtype);
  }
  if (!thread_state.grad_enabled) return TensorImpl::make(copy_of(x, dtype));
  return at_vertex(copy_of(x, dtype), vertex_of(x), x.requires_grad());
}

std::optional<DType> autocast_copy_type(const Tensor& x) {
  return thread_state.autocast && is_on_tensor_cores(*value_of(x)) ? thread_state.autocast
                                                                   : std::nullopt;
}

Tensor next_narrow_copy(const Tensor& parameter) {
  TensorImpl& impl = *TensorImpl::of(parameter);
  const Value& value = *impl.value;
  // A copy of a 16-bit parameter is of its rounded value, which the kernel never holds.
  if (!is_on_tensor_cores(value) || value.layout.dtype != DType::float32) return {};
  NarrowCopy last{};
  if (const std::lock_guard lock(impl.mutex); impl.narrow) std::swap(last, *impl.narrow);
  if (!last.is_wanted || value.storage->may_borrow()) return {};
  last.held.reset();  // So that the pool can give its memory to the next.
  try {
    const std::shared_ptr<Value> copy =
        allocate(last.dtype, value.layout.shape, value.layout.mapping, value.memory_order(), true);
    copy->storage->is_parameter = value.storage->is_parameter.load();
    copy->storage->storage_axes = value.storage->storage_axes.load();
    return TensorImpl::make(copy);
  } catch (const OutOfMemory&) {
    return {};  // It would only have saved time.
  }
}

void keep_narrow_copy(const Tensor& x, const Tensor& copy) {
  const ValuePtr& value = value_of(copy);
  set_copy(*TensorImpl::of(x), {.dtype = copy.dtype(),
                                .version = value_of(x)->storage->version,
                                .value = value,
                                .held = value});
}

}  // namespace shardgrad::detail
