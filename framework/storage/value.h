// A tensor's data, without its identity or history.
#pragma once

#include <atomic>
#include <memory>

#include "backends/api/strided.h"
#include "framework/sharding/mapping.h"

namespace shardgrad::detail {

/// The memory that a tensor and its views share.
struct Storage {
  Storage() {}  // NOLINT(modernize-use-equals-default): allocate_shared would zero it first.

  SmallVector<Block, 2> blocks;
  std::shared_ptr<const void> lender;  // Keeps alive memory that is not in `blocks`.
  std::atomic<uint64_t> version = 0;   // Counts writes.
  /// A raw pointer to it is about, so it may change without a new version.
  std::atomic<bool> exposed = false;
  std::atomic<bool> is_parameter = false;
  /// A bit for each mesh axis that splits it only to save memory, as `fully_shard` asks.
  std::atomic<uint8_t> storage_axes = 0;

  /// If `allocate` padded its rows, their length in the whole tensor. It is so in every process.
  std::optional<int64_t> padded_row;

  /// Whether its memory may be another storage's.
  [[nodiscard]] bool may_borrow() const { return lender || exposed; }
};

struct Value;
using ValuePtr = std::shared_ptr<const Value>;

/// Its description never changes once it is shared, though its elements may.
struct Value {
  Value(DType dtype, const Shape& shape, const Mapping& mapping) : layout{dtype, shape, mapping} {}

  Layout layout;
  /// One for each of the mesh's local positions; none for a value that has only a shape.
  SmallVector<Strided, 2> shards;
  std::shared_ptr<Storage> storage;
  bool read_only = false;
  /// The strides that it would have on one device, if the shards do not show them. They decide
  /// whether a reshape is a view or a copy, so that layout does not.
  std::unique_ptr<const Shape> whole_strides;

  /// Set if this stands for a view of `origin`, but is a copy because data had to move.
  std::shared_ptr<const Storage> origin;
  uint64_t origin_version = 0;

  [[nodiscard]] const Mesh& mesh() const { return *layout.mapping.mesh; }
  [[nodiscard]] int64_t local_bytes() const;
  /// The array that this would be on one device, with no memory behind it.
  [[nodiscard]] Strided as_one_array() const;
  /// The order of that array's dimensions in memory, outermost first; empty if it is row-major.
  [[nodiscard]] Shape memory_order() const;
  /// Row-major, both as shards and as one array.
  [[nodiscard]] bool is_contiguous() const;
  /// Whether its rows are those that `allocate` padded.
  [[nodiscard]] bool has_padded_rows() const;
  /// Whether two of its elements share memory, as an expanded tensor's do.
  [[nodiscard]] bool repeats_elements() const;
  [[nodiscard]] bool is_writable() const { return !read_only && !origin && !repeats_elements(); }
  [[nodiscard]] bool is_stale() const { return origin && origin->version != origin_version; }

  /// A parameter's copy would undo the saving of splitting it, and exposed memory changes unseen.
  [[nodiscard]] bool may_remember() const { return !storage->is_parameter && !storage->exposed; }
  /// The last copy that communication made of this, if it is still true.
  [[nodiscard]] ValuePtr remembered() const;
  void remember(const ValuePtr& copy) const;

 private:
  mutable SpinLock lock_;
  mutable ValuePtr copy_;
  mutable uint64_t copy_version_ = 0;
};

/// Uninitialised. `memory_order` is outermost first, or empty for row-major. With `may_pad`, large
/// 16-bit shards on tensor cores get a gap after each row, so that the next one is aligned.
std::shared_ptr<Value> allocate(DType dtype, const Shape& shape, const Mapping& mapping,
                                const Shape& memory_order, bool may_pad = false);
inline std::shared_ptr<Value> allocate(const Layout& layout) {
  return allocate(layout.dtype, layout.shape, layout.mapping, {});
}

/// A value with no shards, for running ops on shapes alone.
std::shared_ptr<Value> shape_only(const Layout& layout);

/// A value, with no shards yet, that will point into the base's memory and is as writable as it.
std::shared_ptr<Value> view_of(const Value& base, const Layout& layout);

/// A row-major copy in new memory.
std::shared_ptr<Value> compact_copy(const Value& value);

/// Whether nothing else can see these elements, and no two of them share memory.
bool is_exclusive(const ValuePtr& value);

}  // namespace shardgrad::detail
