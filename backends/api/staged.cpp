#include "backends/api/staged.h"

#include "backends/api/backend.h"

namespace shardgrad::detail {
namespace {

using Layout = Staged::Layout;

bool lies_as(const Strided& array, Layout layout) {
  switch (layout) {
    case Layout::unit_rows: return array.shape[-1] <= 1 || array.strides[-1] == 1;
    case Layout::row_major: return array.is_contiguous();
    case Layout::channels_last: return array.permuted({0, 2, 3, 1}).is_contiguous();
    default: return true;
  }
}

Shape order_for(const Strided& array, Layout layout) {
  if (layout == Layout::channels_last) return {0, 2, 3, 1};
  return layout == Layout::any ? array.memory_order() : Shape();
}

}  // namespace

Staged::Staged(const Strided& array, DType dtype, Layout layout, bool read) : original_(array) {
  if (array.dtype == dtype && lies_as(array, layout)) return;
  // What is broadcast stays so, if the layout allows it.
  const Strided distinct = layout == Layout::any ? array.without_repeats() : array;
  memory_ = Block(*array.device, checked_mul(distinct.numel(), element_size(dtype)));
  Strided dense{array.device, memory_.data(), dtype, distinct.shape};
  dense.set_dense_strides(order_for(distinct, layout));
  if (read) copy(dense, distinct);
  copy_ = dense.broadcast_to(array.shape);
}

void Staged::write_back() const {
  if (copy_) copy(original_, *copy_);
}

}  // namespace shardgrad::detail
