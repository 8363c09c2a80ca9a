#include "backends/api/strided.h"

#include <cstdlib>

#include "backends/base/fail.h"

namespace shardgrad::detail {
namespace {

// The first byte that the array touches, and the one after the last.
std::pair<uintptr_t, uintptr_t> footprint(const Strided& array, bool is_real) {
  int64_t low = 0;
  int64_t high = 1;
  for (int64_t dim = 0; dim < array.rank(); ++dim) {
    const int64_t reach = (array.shape[dim] - 1) * array.strides[dim];
    (reach < 0 ? low : high) += reach;
  }
  const auto first = reinterpret_cast<uintptr_t>(is_real ? real_address(array.data) : array.data);
  return {first + low * element_size(array.dtype), first + high * element_size(array.dtype)};
}

}  // namespace

bool Strided::has_aligned_rows() const {
  if (rank() > 0 && shape[-1] > 1 && strides[-1] != 1) return false;
  for (int64_t dim = 0; dim + 1 < rank(); ++dim) {
    if (shape[dim] > 1 && strides[dim] * element_size(dtype) % kRowAlignment != 0) return false;
  }
  return reinterpret_cast<uintptr_t>(data) % kRowAlignment == 0;
}

Shape Strided::memory_order() const {
  // An insertion sort that leaves alone the dimensions whose strides say nothing.
  const auto is_free = [&](int64_t dim) { return shape[dim] <= 1 || strides[dim] == 0; };
  Shape order = identity_order(rank());
  for (int64_t i = 1; i < rank(); ++i) {
    if (is_free(order[i])) continue;
    for (int64_t at = i, before = i - 1; before >= 0; --before) {
      if (is_free(order[before])) continue;
      if (std::abs(strides[order[before]]) >= std::abs(strides[order[at]])) break;
      std::swap(order[before], order[at]);
      at = before;
    }
  }
  return order;
}

bool Strided::overlaps(const Strided& other) const {
  if (device != other.device || numel() == 0 || other.numel() == 0) return false;
  // A pointer to a placeholder's memory may have come back through `from_blob`.
  const bool is_real = is_placeholder(data) != is_placeholder(other.data);
  const auto [start, stop] = footprint(*this, is_real);
  const auto [other_start, other_stop] = footprint(other, is_real);
  return start < other_stop && other_start < stop;
}

Strided Strided::permuted(const Shape& order) const {
  return {device, data, dtype, detail::permuted(shape, order), detail::permuted(strides, order)};
}

Strided Strided::sliced(int64_t dim, int64_t start, int64_t count, int64_t step) const {
  Strided result = *this;
  result.shape[dim] = count;
  if (result.numel() > 0) result.data = at(start * strides[dim]);
  if (count > 1) result.strides[dim] *= step;
  return result;
}

Strided Strided::box(const Shape& start, const Shape& size) const {
  Strided result = *this;
  for (int64_t dim = 0; dim < rank(); ++dim) result = result.sliced(dim, start[dim], size[dim]);
  return result;
}

Strided Strided::broadcast_to(const Shape& target) const {
  Strided result{device, data, dtype, target, filled(detail::rank(target), 0)};
  for (int64_t dim = -rank(); dim < 0; ++dim) {
    if (shape[dim] == target[dim]) result.strides[dim] = strides[dim];
  }
  return result;
}

Strided Strided::without_repeats() const {
  Strided result = *this;
  for (int64_t dim = 0; dim < rank(); ++dim) {
    if (strides[dim] == 0 && shape[dim] > 1) result.shape[dim] = 1;
  }
  return result;
}

std::optional<Strided> Strided::reshaped(const Shape& target) const {
  Strided result{device, data, dtype, target, row_major_strides(target)};
  if (is_contiguous()) return result;
  // From the inside out, hand the elements of each evenly spaced run to the new dimensions.
  int64_t source = rank();
  int64_t left = 1;
  int64_t stride = 1;
  for (int64_t dim = result.rank() - 1; dim >= 0; --dim) {
    while (left % target[dim] != 0) {
      if (shape[--source] == 1) continue;
      if (left == 1) stride = strides[source];
      if (strides[source] != stride * left) return std::nullopt;
      left *= shape[source];
    }
    result.strides[dim] = stride;
    stride *= target[dim];
    left /= target[dim];
  }
  return result;
}

Strided Strided::viewed(const Shape& target) const {
  std::optional<Strided> result = reshaped(target);
  if (!result) fail<Error>("strides {} of shape {} cannot be viewed as {}", strides, shape, target);
  return *std::move(result);
}

}  // namespace shardgrad::detail
