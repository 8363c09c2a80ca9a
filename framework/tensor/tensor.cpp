// What a Tensor knows of itself: its description and its values.
#include "backends/base/on_host.h"
#include "framework/communication/transfer.h"
#include "framework/context/observer.h"
#include "framework/storage/recycled.h"
#include "framework/storage/saved_value.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad {
namespace detail {

TensorImpl::TensorImpl(ValuePtr data)
    : value(std::move(data)), made_in_call(current_op.empty() ? 0 : thread_state.call) {}

Tensor TensorImpl::make(ValuePtr data, ShardingHints hints) {
  Tensor tensor;
  tensor.impl_ = make_recycled<TensorImpl>(std::move(data));
  tensor.impl_->hints = hints;
  return tensor;
}

Tensor TensorImpl::handle(std::shared_ptr<TensorImpl> impl) {
  Tensor tensor;
  tensor.impl_ = std::move(impl);
  return tensor;
}

void TensorImpl::fail_undefined() { fail<ValueError>("the tensor is undefined"); }

bool is_exclusive(const Tensor& tensor) {
  const auto is_only_holder = [](const std::shared_ptr<TensorImpl>& impl) {
    return impl.use_count() == 1 && impl->value.use_count() == 1;
  };
  const std::shared_ptr<TensorImpl>& impl = TensorImpl::of(tensor);
  if (!is_only_holder(impl) || (impl->base && !is_only_holder(impl->base))) return false;
  const Value& value = *impl->value;
  if (value.storage.use_count() > (impl->base ? 2 : 1)) return false;
  // Processes could answer differently, and then record different graphs.
  if (thread_state.modes.grad_enabled && !value.mesh().is_all_local()) return false;
  return !value.storage->owner && !value.storage->links && !value.read_only && is_dense(value) &&
         !WriteWatch::is_on(*value.storage);
}

bool is_split(const Tensor& tensor, DimSet dims) {
  const Mapping& mapping = layout_of(tensor).mapping;
  for (size_t axis = 0; axis < mapping.mesh->axis_count(); ++axis) {
    const AxisUse& use = mapping.axes[axis];
    if (hints_of(tensor).is_fully_sharded(axis)) continue;
    if (use.is_sharded() && dims.has(use.dim) && mapping.mesh->axis_size(axis) > 1) return true;
  }
  return false;
}

}  // namespace detail

using namespace detail;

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
  const Value& value = *impl_->value;
  return value.shards.empty() ? value.strides : value.shards[0].strides;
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
  const Mesh& mesh = whole.mesh();
  mesh.check_position(position);
  const Mesh& device = Mesh::of(LocalDevice::of(mesh.devices[position]).handle());
  const Layout layout{dtype(), whole.layout.local_shape(position),
                      Mapping{mesh.is_dry_run() ? &device.for_dry_run() : &device}};
  std::shared_ptr<Value> shard;
  if (mesh.is_meta() && position != 0) {
    shard = allocate(layout);  // It was not being simulated.
  } else {
    shard = view_of(whole, layout);
    shard->strides = shard->shards.emplace_back(whole.shards[mesh.shard_at(position)]).strides;
  }
  shard->read_only = true;
  Tensor result = TensorImpl::make(shard);
  report_op(Digest(current_op, position), std::array{this}, result);
  return result;
}

}  // namespace shardgrad
