// The two ops behind all indexing, which are each other's gradients.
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

  /// For a kernel: its shard of the table, for picking or adding values of this local shape.
  [[nodiscard]] IndexedTable table_for(const KernelCall& call, const Strided& shard,
                                       const Layout& layout, const Shape& values) const;
};

/// ValueError unless it is int32 or int64.
void require_indices(const Tensor& index);

}  // namespace shardgrad::detail
