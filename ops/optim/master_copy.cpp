#include "ops/optim/master_copy.h"

#include <shardgrad/ops/elementwise.h>

#include "framework/tensor/lineage.h"
#include "framework/tensor/shared_memory.h"

namespace shardgrad::detail {

Tensor MasterCopy::make(const Tensor& parameter) {
  const Value& value = *value_of(parameter);
  const Tensor copy = TensorImpl::make(
      allocate(DType::float32, value.layout.shape, value.layout.mapping, value.memory_order()));
  return copy.copy_(parameter);
}

bool MasterCopy::is_replaced(const Tensor& parameter) const {
  const Value& value = *value_of(parameter);
  // In a flat buffer, a new version may only mean a write to a neighbour.
  return version_ != value.storage->version && storage_.lock() == value.storage &&
         fills_its_storage(parameter);
}

void MasterCopy::refresh(const Tensor& parameter) {
  const std::shared_ptr<Storage>& storage = value_of(parameter)->storage;
  if (agreed_ && version_ == storage->version && !storage->may_borrow() &&
      storage_.lock() == storage) {
    return;
  }
  if (is_replaced(parameter)) {
    tensor.copy_(parameter);
  } else {
    // A move, a load or a raw pointer hides writes. Keep the elements that still round right.
    const Value& value = *value_of(tensor);
    const bool spans_processes = !value.mesh().is_all_local();
    const uint64_t lineage = spans_processes ? lineage_of(value) : 0;
    tensor.copy_(where(eq(tensor.to(parameter.dtype()), parameter), tensor, parameter));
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
}

}  // namespace shardgrad::detail
