#include "backends/api/loop.h"

#include <cstdlib>

namespace shardgrad::detail {
namespace {

bool continues(const Loop::Dim& inner, const Loop::Dim& outer) {
  for (size_t a = 0; a < Loop::kMaxArrays; ++a) {
    if (outer.strides[a] != inner.strides[a] * inner.size) return false;
  }
  return true;
}

}  // namespace

Loop::Loop(const Shape& shape, const Arrays& arrays, size_t leader, DimSet skipped) {
  // A repeated element goes outermost, so that rows run along real memory.
  const auto spacing = [&](const Dim& dim) {
    return dim.strides[leader] == 0 ? INT64_MAX : std::abs(dim.strides[leader]);
  };
  for (int64_t back = 1; back <= rank(shape); ++back) {
    const int64_t size = shape[-back];
    if (size == 1 || skipped.has(rank(shape) - back)) continue;
    count_ *= size;
    Dim& dim = dims_.emplace_back(Dim{size, {}});
    for (size_t a = 0; a < kMaxArrays; ++a) {
      const Strided* array = arrays[a];
      if (array != nullptr && back <= array->rank() && array->shape[-back] != 1) {
        dim.strides[a] = array->strides[-back];
      }
    }
    for (size_t d = dims_.size() - 1; d > 0 && spacing(dims_[d]) < spacing(dims_[d - 1]); --d) {
      std::swap(dims_[d], dims_[d - 1]);
    }
  }
  if (dims_.empty()) dims_.push_back({1, {1, 1, 1, 1, 1}});

  size_t last = 0;
  for (size_t d = 1; d < dims_.size(); ++d) {
    if (continues(dims_[last], dims_[d])) {
      dims_[last].size *= dims_[d].size;
    } else {
      dims_[++last] = dims_[d];
    }
  }
  while (dims_.size() > last + 1) dims_.pop_back();
}

}  // namespace shardgrad::detail
