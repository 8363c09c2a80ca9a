#include "backends/queue/walk.h"

#include <algorithm>
#include <functional>
#include <ranges>

#include "backends/queue/arguments.h"

namespace shardgrad::detail {
namespace {

// With a stride of 0 wherever it has one element, so that equal arrays compare equal.
Strided tidied(Strided array) {
  for (int64_t dim = 0; dim < array.rank(); ++dim) {
    if (array.shape[dim] == 1) array.strides[dim] = 0;
  }
  return array;
}

Shape with_two_dims(const Shape& shape) {
  return rank(shape) >= 2 ? shape : concat(filled(2 - rank(shape), 1), shape);
}

bool is_absent(const Strided& array) { return array.device == nullptr; }

// In the memory order of the array at `leader`.
std::optional<Walk> elementwise_walk(const Command& command, const Shape& shape, size_t leader) {
  const auto is_too_deep = [&](const Strided& array) { return array.rank() > rank(shape); };
  if (std::ranges::any_of(command.arrays, is_too_deep)) return std::nullopt;
  Walk walk{{}, command.arrays};
  auto present = walk.arrays | std::views::filter(std::not_fn(is_absent));
  const Shape order = command.arrays[leader].broadcast_to(shape).memory_order();
  for (Strided& array : present) array = array.broadcast_to(shape).permuted(order);

  int64_t outer = -1;
  for (int64_t dim = 0; dim < rank(shape); ++dim) {
    const int64_t size = shape[order[dim]];
    if (size == 1) continue;
    const bool continues = outer >= 0 && std::ranges::all_of(present, [&](const Strided& array) {
                             return array.strides[outer] == array.strides[dim] * size;
                           });
    if (!continues) walk.shape.push_back(1);
    walk.shape[-1] *= size;
    outer = dim;
  }
  walk.shape = with_two_dims(walk.shape);
  for (Strided& array : present) array = tidied(array.viewed(walk.shape));
  return walk;
}

std::optional<Walk> reduction_walk(const Command& command) {
  const Shape shape = command.walk();
  // A product of many values may need its exponent kept apart, which takes a second pass.
  if (command.combine() == Combine::prod || command.arrays[kResult].numel() >= numel(shape))
    return {};
  const auto largest = std::ranges::max_element(
      command.arrays.begin() + kFirstTerm, command.arrays.end(), {},
      [](const Strided& array) { return is_absent(array) ? 0 : array.numel(); });
  if (is_absent(*largest)) return std::nullopt;
  return elementwise_walk(command, shape, largest - command.arrays.begin());
}

// An array is a matrix, or a row that is broadcast to one, unless it is one of `columns` or
// `factors`.
std::optional<Walk> matrix_walk(const Command& command, std::initializer_list<size_t> columns,
                                std::initializer_list<size_t> factors = {}) {
  Walk walk{command.arrays[kResult].shape, command.arrays};
  if (rank(walk.shape) != 2 || walk.shape[1] == 1) return std::nullopt;
  for (size_t i = 0; i < walk.arrays.size(); ++i) {
    Strided& array = walk.arrays[i];
    if (is_absent(array) || std::ranges::count(factors, i) > 0) continue;
    if (std::ranges::count(columns, i) > 0) array = array.viewed({walk.shape[0], 1});
    array = tidied(array.broadcast_to(walk.shape));
  }
  return walk;
}

}  // namespace

std::optional<Walk> walk_of(const Command& command) {
  const auto is_unsuitable = [&](const Strided& array) {
    return !is_absent(array) &&
           (array.data == nullptr || array.device != command.arrays[kResult].device);
  };
  if (command.may_fail || std::ranges::any_of(command.arrays, is_unsuitable)) return std::nullopt;
  switch (command.kind) {
    case CallKind::copy:
    case CallKind::map: return elementwise_walk(command, command.arrays[kResult].shape, kResult);
    case CallKind::reduce: return reduction_walk(command);
    case CallKind::gemm: return matrix_walk(command, {}, {ProductArray::left, ProductArray::right});
    case CallKind::normalize: return matrix_walk(command, {NormArray::mean, NormArray::rstd});
    case CallKind::normalize_backward:
      return matrix_walk(command, {NormBackwardArray::mean, NormBackwardArray::rstd});
    default: return std::nullopt;
  }
}

std::optional<Shape> common_shape(const Shape& a, const Shape& b) {
  if (a == b) return a;
  if (numel(a) != numel(b)) return std::nullopt;
  SmallVector<int64_t, 2 * kMaxRank> cuts;  // The elements in a dimension and those outside it.
  for (const Shape* shape : {&a, &b}) {
    int64_t count = 1;
    for (const int64_t size : *shape) cuts.push_back(count *= size);
  }
  std::ranges::sort(cuts);
  Shape common;
  int64_t before = 1;
  for (const int64_t cut : cuts) {
    if (cut % before != 0) return std::nullopt;
    if (cut > before) common.push_back(cut / before);
    before = cut;
  }
  if (rank(common) > kMaxRank) return std::nullopt;
  return with_two_dims(common);
}

Strided refined(const Strided& array, const Shape& shape) {
  return array.shape == shape ? array : tidied(array.viewed(shape));
}

}  // namespace shardgrad::detail
