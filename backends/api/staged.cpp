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

// With the gap after the last row, if rows have gaps.
int64_t elements_of(const Staged::Form& form) {
  if (numel(form.shape) == 0) return 0;
  int64_t elements = 1;
  for (int64_t dim = 0; dim < rank(form.shape); ++dim) {
    elements = std::max(elements, checked_mul(form.shape[dim], form.strides[dim]));
  }
  return elements;
}

}  // namespace

Staged::Staged(const Strided& array, DType dtype, Layout layout, bool read) : array_(&array) {
  // A kernel may step along an empty array's other dimensions, and null plus a step is undefined.
  if (array.numel() == 0) {
    changed_ = {array.device, nullptr, dtype, array.shape, filled(array.rank(), 0)};
    return;
  }
  if (array.dtype == dtype && lies_as(array, layout)) return;
  // What is broadcast stays so, if the layout allows it.
  Strided dense = layout == Layout::any ? array.without_repeats() : array;
  dense.set_dense_strides(order_for(dense, layout));
  changed_ = make_copy({dtype, dense.shape, dense.strides}, read).broadcast_to(array.shape);
}

Staged::Staged(const Strided& array, const Form& form, bool read) : array_(&array) {
  changed_ = make_copy(form, read);
}

Strided Staged::make_copy(const Form& form, bool read) {
  const Strided& array = *array_;
  Block memory(*array.device, checked_mul(elements_of(form), element_size(form.dtype)));
  Strided whole{array.device, memory.data(), form.dtype, form.shape, form.strides};
  Copy& common = copy_.emplace(Copy{std::move(memory), array, whole});
  for (int64_t dim = 0; dim < array.rank(); ++dim) {
    const int64_t size = std::min(array.shape[dim], form.shape[dim]);
    common.original.shape[dim] = common.staged.shape[dim] = size;
    if (read && size < form.shape[dim]) fill(whole.sliced(dim, {size, form.shape[dim]}), 0);
  }
  if (read) copy(common.staged, common.original);
  return whole;
}

Staged Staged::reshaped(const Strided& array, const Shape& shape) {
  Staged result(array);
  result.changed_ = array.reshaped(shape);
  if (!result.changed_) {
    result.changed_ = result.make_copy({array.dtype, array.shape}, true).viewed(shape);
  }
  return result;
}

void Staged::write_back() const {
  if (copy_) copy(copy_->original, copy_->staged);
}

}  // namespace shardgrad::detail
