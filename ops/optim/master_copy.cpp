#include "ops/optim/master_copy.h"

#include <shardgrad/ops/elementwise.h>

#include "backends/api/dtypes.h"
#include "framework/communication/lineage.h"
#include "framework/tensor/aliasing.h"

namespace shardgrad::detail {
namespace {

// The master copy, of any optimizer, that the parameter's values came from. It may be undefined.
Tensor latest_master(const Tensor& parameter) {
  const std::shared_ptr<Trained> shared = Trained::find(parameter);
  const std::shared_ptr<const Storage> storage = shared ? shared->storage.lock() : nullptr;
  if (!storage || storage != value_of(parameter)->storage || shared->version != storage->version) {
    return {};
  }
  const std::shared_ptr<TensorImpl> master = shared->master.lock();
  return master ? TensorImpl::make(master->value) : Tensor();
}

// The master's elements where they round to the parameter's, and elsewhere the parameter's.
Tensor reconciled(const Tensor& master, const Tensor& parameter) {
  return where(eq(master.to(parameter.dtype()), parameter), master, parameter);
}

}  // namespace

Tensor MasterCopy::make(const Tensor& parameter) {
  const Immediately now;  // Later steps need it, even if this compiled call fails.
  const Value& value = *value_of(parameter);
  const Tensor copy = TensorImpl::make(
      allocate(DType::float32, value.layout.shape, value.layout.mapping, value.memory_order()));
  const Tensor other = latest_master(parameter);
  return copy.copy_(other.defined() ? reconciled(other, parameter) : parameter);
}

void MasterCopy::keep_through(const Tensors& loaded, FunctionRef<void()> load) {
  std::vector<std::pair<const Tensor*, std::shared_ptr<Trained>>> kept;
  for (const Tensor& tensor : loaded) {
    if (is_half(tensor.dtype()) && latest_master(tensor).defined()) {
      kept.emplace_back(&tensor, Trained::of(tensor));
    }
  }
  load();
  for (const auto& [tensor, shared] : kept) shared->version = value_of(*tensor)->storage->version;
}

Tensor MasterCopy::latest(const Tensor& parameter) const {
  return tensor.defined() && !is_replaced(parameter) ? tensor : latest_master(parameter);
}

bool MasterCopy::is_replaced(const Tensor& parameter) const {
  const Value& value = *value_of(parameter);
  // In a flat buffer, a new version may only mean a write to a neighbour.
  return version_ != value.storage->version && storage_.lock() == value.storage &&
         fills_its_storage(parameter);
}

void MasterCopy::refresh(const Tensor& parameter) {
  const std::shared_ptr<Storage>& storage = value_of(parameter)->storage;
  if (agreed_ && version_ == storage->version && !storage->is_shared_outside() &&
      storage_.lock() == storage) {
    return;
  }
  const Immediately now;  // It is about to count as done.
  if (const Tensor source = latest(parameter); !source.defined()) {
    tensor.copy_(parameter);
  } else {
    // A move, a load or a raw pointer hides writes. Keep the elements that still round right.
    const Value& value = *value_of(tensor);
    const bool spans_processes = !value.mesh().is_all_local();
    const uint64_t lineage = spans_processes ? lineage_of(value) : 0;
    tensor.copy_(reconciled(source, parameter));
    // One process alone may hold a pointer, and must not seem to have left the others.
    if (spans_processes) set_lineage(value, lineage);
  }
  mark_current(parameter);
}

void MasterCopy::round_into(const Tensor& parameter) {
  parameter.copy_(tensor);
  mark_current(parameter);
}

void MasterCopy::mark_current(const Tensor& parameter) {
  mark_loaded(parameter);
  agreed_ = true;
}

void MasterCopy::mark_loaded(const Tensor& parameter) {
  const std::shared_ptr<Storage>& storage = value_of(parameter)->storage;
  storage_ = storage;
  version_ = storage->version;
  agreed_ = false;
  if (!is_half(parameter.dtype())) return;
  if (!shared_) shared_ = Trained::of(parameter);
  shared_->master = tensor.defined() ? TensorImpl::of(tensor) : nullptr;
  shared_->storage = storage_;
  shared_->version = version_;
}

}  // namespace shardgrad::detail
