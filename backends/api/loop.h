#pragma once

#include <algorithm>
#include <array>

#include "backends/api/strided.h"

namespace shardgrad::detail {

/// A walk over several arrays of one shape at once, in as few and as long rows as strides allow.
class Loop {
 public:
  static constexpr size_t kMaxArrays = 5;
  /// One number of elements for each array.
  using Offsets = std::array<int64_t, kMaxArrays>;
  /// Null for an array that is absent.
  using Arrays = std::array<const Strided*, kMaxArrays>;

  struct Dim {
    int64_t size;
    Offsets strides;
  };

  /// Over the dimensions of `shape` that are not in `skipped`. The arrays are broadcast to it, and
  /// the one at `leader` is walked in the order in which it lies in memory.
  Loop(const Shape& shape, const Arrays& arrays, size_t leader, DimSet skipped = {});

  [[nodiscard]] int64_t count() const { return count_; }
  /// From the innermost outwards; never empty.
  [[nodiscard]] const SmallVector<Dim, 4>& dims() const { return dims_; }
  [[nodiscard]] const Dim& inner() const { return dims_[0]; }

  /// Calls `row(offsets, length)` for the elements [begin, end) of the walk, at most `longest` at
  /// a time. Within a row, each array advances by its stride in `inner()`.
  template <class Row>
  void for_each_row(int64_t begin, int64_t end, int64_t longest, const Row& row) const {
    if (begin >= end) return;
    std::array<int64_t, kMaxRank> index;
    Offsets offsets{};
    int64_t rest = begin;
    for (size_t d = 0; d < dims_.size(); ++d) {
      index[d] = rest == 0 ? 0 : rest % dims_[d].size;
      rest = rest == 0 ? 0 : rest / dims_[d].size;
      advance(offsets, d, index[d]);
    }
    while (true) {
      const int64_t length = std::min({inner().size - index[0], end - begin, longest});
      row(std::as_const(offsets), length);
      begin += length;
      if (begin == end) return;
      index[0] += length;
      advance(offsets, 0, length);
      for (size_t d = 0; index[d] == dims_[d].size; ++d) {
        advance(offsets, d, -index[d]);
        index[d] = 0;
        advance(offsets, d + 1, 1);
        ++index[d + 1];
      }
    }
  }

  /// Calls `element(offsets)` for each of the elements [begin, end) of the walk.
  template <class Element>
  void for_each(int64_t begin, int64_t end, const Element& element) const {
    for_each_row(begin, end, 1, [&](const Offsets& offsets, int64_t) { element(offsets); });
  }

  void advance(Offsets& offsets, size_t dim, int64_t steps) const {
    for (size_t a = 0; a < kMaxArrays; ++a) offsets[a] += steps * dims_[dim].strides[a];
  }

 private:
  SmallVector<Dim, 4> dims_;
  int64_t count_ = 1;
};

inline Loop::Offsets operator+(Loop::Offsets a, const Loop::Offsets& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] += b[i];
  return a;
}

}  // namespace shardgrad::detail
