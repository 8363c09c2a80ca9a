// The ops behind all indexing: picking and adding up, which are each other's gradients, and
// putting.
#pragma once

#include "ops/common.h"

namespace shardgrad::detail {

/// How an index picks from a table. The picked values have the table's shape, with `span`
/// dimensions in place of `dim`. The index lies along some of theirs, from `index_at` on.
struct Lookup {
  int64_t dim, span, index_at;
  std::optional<int64_t> skipped = {};  // An index that picks zeros, and adds nothing.

  [[nodiscard]] auto attributes() const { return std::tie(dim, span, index_at, skipped); }

  /// Each element of the index picks one element, as in `gather`.
  static Lookup elements(int64_t dim, std::optional<int64_t> skipped = {}) {
    return {dim, 1, 0, skipped};
  }
  /// Each element of the index picks a whole slice, as in `embedding`.
  static Lookup slices(int64_t dim, const Tensor& index, std::optional<int64_t> skipped = {}) {
    return {dim, index.dim(), dim, skipped};
  }

  /// A table that is split along `dim` stays put: each device picks what it holds, as a Partial.
  [[nodiscard]] Tensor pick(const Tensor& table, const Tensor& index) const;
  /// A table of `size` entries, each the sum of the values whose index names it. 16-bit floats
  /// come out as float32.
  [[nodiscard]] Tensor add_up(const Tensor& values, const Tensor& index, int64_t size,
                              std::optional<Mapping> preferred = {}) const;
  /// The table plus those sums. They are made first, so that a large entry swallows no small terms.
  [[nodiscard]] Tensor added_to(const Tensor& table, const Tensor& index,
                                const Tensor& values) const;

  /// The same for any way of combining, with no gradient.
  [[nodiscard]] Tensor reduce(const Tensor& values, const Tensor& index, int64_t size,
                              Combine combine) const;

  /// Writes the values to their entries, or adds them. `span` is 1, and the last value for an entry
  /// wins. Autograd does not see it, and a bad index may leave it half done.
  void put(const Tensor& table, const Tensor& index, const Tensor& values,
           bool accumulate = false) const;
  /// The same in a copy of the table, which is differentiable.
  [[nodiscard]] Tensor with_put(const Tensor& table, const Tensor& index, const Tensor& values,
                                bool accumulate = false) const;

  /// For a kernel: its shard of the table, for picking or adding values of this local shape.
  [[nodiscard]] IndexedTable table_for(const KernelCall& call, const Strided& shard,
                                       const Layout& layout, const Shape& values) const;
};

/// ValueError unless it is int32 or int64.
void require_indices(const Tensor& index);

/// A copy of x in which `dim` is two dimensions: the windows, and their taps. Padding is zeros.
Tensor windows_along(const Tensor& x, int64_t dim, int64_t taps, int64_t stride,
                     int64_t padding = 0, int64_t dilation = 1);

}  // namespace shardgrad::detail
