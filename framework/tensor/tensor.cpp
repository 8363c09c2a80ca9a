// What a Tensor knows of itself: its description, its name, its values and its gradient.
#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/creation.h>

#include <algorithm>

#include "backends/base/on_host.h"
#include "framework/communication/reshard.h"
#include "framework/graph/graph.h"
#include "framework/primitives/basic_ops.h"

namespace shardgrad {
namespace detail {

TensorImpl::TensorImpl(ValuePtr data)
    : value(std::move(data)), made_in_call(current_op.empty() ? 0 : thread_state.call) {}

Tensor TensorImpl::make(ValuePtr data) {
  Tensor tensor;
  tensor.impl_ = make_recycled<TensorImpl>(std::move(data));
  return tensor;
}

void TensorImpl::fail_undefined() { fail<ValueError>("the tensor is undefined"); }

void check_usable(const Value& value) {
  if (value.is_stale()) {
    fail<ShardingError>(
        "the view {} is stale: data had to move to make it, and its base has changed since",
        describe(value.layout));
  }
  if (value.shards.empty() && thread_state.tracer == nullptr) {
    fail<ShardingError>("{} has no values: it was made while plan_sharding ran",
                        describe(value.layout));
  }
}

bool is_split(const Tensor& tensor, DimSet dims) {
  const Value& value = *TensorImpl::of(tensor)->value;
  for (size_t axis = 0; axis < value.mesh().axis_count(); ++axis) {
    const AxisUse& use = value.layout.mapping.axes[axis];
    if ((value.storage->storage_axes >> axis & 1U) != 0) continue;
    if (use.is_sharded() && dims.has(use.dim) && value.mesh().axis_size(axis) > 1) return true;
  }
  return false;
}

void replace_data(const Tensor& leaf, const Tensor& replacement, const Tensor& grad) {
  TensorImpl& impl = *TensorImpl::of(leaf);
  const std::lock_guard lock(impl.mutex);
  const ValuePtr& value = TensorImpl::of(replacement)->value;
  if (impl.value->storage->is_parameter) value->storage->is_parameter = true;
  impl.value = value;
  impl.grad = grad;
  impl.narrow.reset();
  impl.wide_grad.reset();
  if (impl.vertex) impl.vertex->layout = value->layout;
}

void mark_as_parameter(Tensor& tensor) {
  const std::shared_ptr<Vertex>& vertex = vertex_of(tensor);
  if (vertex->producer) {
    fail<AutogradError>("a parameter must be a leaf, but {} is a result of {}; detach() it",
                        describe(vertex->layout), escaped(vertex->producer->name));
  }
  if (is_floating_point(tensor.dtype()) && !vertex->is_frozen) tensor.set_requires_grad();
  vertex->is_parameter = true;
}

}  // namespace detail

using namespace detail;

Tensor::Tensor(const Shape& shape, DType dtype, const DeviceMapping& on)
    : Tensor(zeros(shape, {.dtype = dtype, .on = on})) {}
Tensor::Tensor(const Shape& shape, Device device) : Tensor(shape, DType::float32, device) {}

uint64_t Tensor::id() const { return vertex_of(*this)->id; }
std::optional<std::string> Tensor::name() const {
  const std::shared_ptr<Vertex>& vertex = vertex_of(*this);
  const std::lock_guard lock(impl_->mutex);
  return vertex->name;
}

Tensor& Tensor::set_name(std::string name) {
  const std::shared_ptr<Vertex>& vertex = vertex_of(*this);
  const std::lock_guard lock(impl_->mutex);
  vertex->name = std::move(name);
  return *this;
}

TensorSpec Tensor::spec() const { return {dtype(), shape()}; }
TensorLayout Tensor::layout() const { return Plain::wrap(layout_of(*this)); }
DeviceMapping Tensor::mapping() const { return Plain::wrap(layout_of(*this).mapping); }
DType Tensor::dtype() const { return layout_of(*this).dtype; }
Shape Tensor::shape() const { return shape_of(*this); }
int64_t Tensor::dim() const { return rank(shape_of(*this)); }
int64_t Tensor::numel() const { return detail::numel(shape_of(*this)); }

int64_t Tensor::size(int64_t dim) const {
  const Shape& shape = shape_of(*this);
  if (dim < -rank(shape) || dim >= rank(shape)) {
    const OpScope scope("size");
    fail<IndexError>("dimension {} is out of range for shape {}", dim, shape);
  }
  return shape[dim];
}

Device Tensor::device() const {
  const Layout& layout = layout_of(*this);
  if (layout.mapping.mesh->size() > 1) {
    fail<ShardingError>("{} is not on one device; use local(position) or to(device)",
                        describe(layout));
  }
  return layout.mapping.mesh->devices[0];
}

Shape Tensor::strides() const {
  const OpScope scope("strides");
  static_cast<void>(device());
  return readable(value_of(*this))->shards[0].strides;
}

void Tensor::reserve_on_host(void* vector, void (*reserve)(void*, size_t)) const {
  const OpScope scope("to_vector");
  on_host(numel(), [&] { reserve(vector, numel()); });
}

void Tensor::read(void* values, DType dtype, bool only_one) const {
  const OpScope scope(only_one ? "item" : "to_vector");
  const Shape& shape = shape_of(*this);
  if (only_one && numel() != 1) fail<ValueError>("shape {} does not have one element", shape);
  read_window(host_array(values, dtype, shape), filled(rank(shape), 0), *readable(value_of(*this)));
}

Tensor Tensor::local(int64_t position) const {
  const OpScope scope("local");
  const Value& whole = *value_of(*this);
  const size_t index = whole.mesh().shard_at(position);
  const std::shared_ptr<Value> shard =
      view_of(whole, {dtype(), whole.layout.local_shape(position),
                      Mapping{&Mesh::of(whole.mesh().device_of(index).handle())}});
  if (!whole.shards.empty()) shard->shards.push_back(whole.shards[index]);
  shard->read_only = true;
  Tensor result = TensorImpl::make(shard);
  note_op(Digest(current_op, position), std::array{this}, result);
  return result;
}

bool Tensor::requires_grad() const { return TensorImpl::of(*this)->requires_grad; }

Tensor& Tensor::set_requires_grad(bool required) {
  const OpScope scope("set_requires_grad");
  TensorImpl& impl = *TensorImpl::of(*this);
  if (required == impl.requires_grad) {
    if (!required) vertex_of(*this)->is_frozen = true;
    return *this;
  }
  if (!is_floating_point(dtype())) {
    fail<AutogradError>("only floats have gradients, not {}", describe(layout_of(*this)));
  }
  const std::shared_ptr<Vertex>& vertex = vertex_of(*this);
  if (vertex->producer) {
    fail<AutogradError>("this is a result of {}, not a leaf; use detach()",
                        escaped(vertex->producer->name));
  }
  impl.requires_grad = vertex->requires_grad = required;
  vertex->is_frozen = !required;
  // A shard from local() shares its whole's storage, whose layouts one process must not sway.
  if (required && !impl.value->read_only) impl.value->storage->is_parameter = true;
  return *this;
}

Tensor Tensor::detach() const {
  // A plan has to see that the two are related.
  const ValuePtr& value = TensorImpl::of(*this)->value;
  if (thread_state.tracer == nullptr) return TensorImpl::make(value);
  const NoGradGuard unrecorded;
  return alias(*this);
}

Tensor Tensor::grad() const {
  TensorImpl& impl = *TensorImpl::of(*this);
  const std::lock_guard lock(impl.mutex);
  return impl.grad;
}

void Tensor::set_grad(const Tensor& gradient) const {
  const OpScope scope("set_grad");
  TensorImpl& impl = *TensorImpl::of(*this);
  Tensor placed;
  if (gradient.defined()) {
    if (gradient.spec() != spec()) {
      fail<ValueError>("a tensor of {} cannot have a gradient of {}", spec(), gradient.spec());
    }
    placed = gradient.to(Plain::wrap(layout_of(*this).mapping.reduced()));
    if (placed.impl_ == impl_) placed = detach();  // It would keep itself alive.
  }
  if (thread_state.tracer != nullptr) return;
  const std::lock_guard lock(impl.mutex);
  std::swap(impl.grad, placed);
  impl.wide_grad.reset();
}

}  // namespace shardgrad
