// A tensor's data, without its identity or history.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "backends/api/strided.h"
#include "backends/base/function_ref.h"
#include "backends/base/spin_lock.h"
#include "framework/sharding/mapping.h"

namespace shardgrad::detail {

struct CachedCopy;
struct ParameterOrigin;
struct Recipe;
struct Value;
using ValuePtr = std::shared_ptr<const Value>;

/// Says that some memory is a copy of `base` which must behave as a view of it: see mirror.h.
struct MirrorLink {
  ValuePtr base;
  std::optional<Span> span;        // If it is a copy of just this part.
  Layout layout;                   // Of the copy...
  SmallVector<Strided, 2> shards;  // ...and where it lies.
  uint64_t version;                // Of the base, when the two last agreed.
};

struct MirrorLinks {
  std::mutex mutex;             // Several threads may read a stale mirror at once.
  std::vector<MirrorLink> all;  // One, unless several parameters in one buffer have moved.
};

/// Null until the next write to some memory, and then the name of the op that wrote.
using NextWrite = std::atomic<const char*>;

/// The memory that a tensor and its views share.
struct Storage {
  Storage() {}  // NOLINT(modernize-use-equals-default): allocate_shared would zero it first.
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage() {
    if (lent.load(std::memory_order_relaxed) == Access::none) return;
    for (const Block& block : blocks) block.set_lent(Access::none);
  }

  // What every op looks at comes first, in one cache line.
  std::unique_ptr<MirrorLinks> links;         // Null unless it is a mirror.
  std::atomic<uint64_t> version = 0;          // Counts writes.
  std::atomic<const char*> last_writer = "";  // For messages.
  std::shared_ptr<const void> owner;          // Keeps alive memory that is not in `blocks`.
  SmallVector<Block, 2> blocks;
  std::atomic<Access> lent = Access::none;  // See `lend_blocks`.

  // These five belong to saved_value.h.
  SpinLock next_write_lock;
  std::shared_ptr<NextWrite> next_write;  // Made when it is first asked for.
  /// A raw pointer to it is about, so it may change without a new version.
  std::atomic<bool> exposed = false;
  std::atomic<uint32_t> times_saved = 0;
  std::shared_ptr<const Storage> before_exposure;

  // These two belong to copy_cache.h.
  std::atomic<bool> has_copies = false;
  std::vector<std::shared_ptr<CachedCopy>> copies;

  std::shared_ptr<const ParameterOrigin> origin;      // See sharded_parameters.h.
  std::atomic<uint64_t> lineage = 0;                  // See lineage.h.
  std::vector<std::weak_ptr<Storage>> earlier_homes;  // Mirrors that `redirect` has made of it.
  /// If `allocate` padded its rows, their length in the whole tensor. It is so in every process.
  std::optional<int64_t> padded_row;

  /// Whether its memory may be another storage's.
  [[nodiscard]] bool is_shared_outside() const { return owner || exposed; }
};

/// Its description never changes once it is shared, though its elements may.
struct Value {
  Value(DType dtype, const Shape& shape, const Mapping& mapping) : layout{dtype, shape, mapping} {}
  Value(const Value&) = delete;
  Value& operator=(const Value&) = delete;
  ~Value();

  std::shared_ptr<Storage> storage;
  Layout layout;
  /// The strides that it would have on one device. They alone decide what is a view and what is a
  /// copy, so that layout does not.
  Shape strides;
  /// One for each of the mesh's local positions.
  SmallVector<Strided, 2> shards;
  uint64_t view_lineage = 0;  // See lineage.h.
  bool read_only = false;

  // These two belong to recipe.h.
  mutable std::shared_ptr<Recipe> recipe;  // Null unless it is on meta.
  int64_t offset = 0;                      // Of its first element, on one device.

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
  /// Whether all the elements along a dimension are one, as an expanded tensor's are.
  [[nodiscard]] bool repeats(int64_t dim) const {
    return strides[dim] == 0 && layout.shape[dim] > 1;
  }
  [[nodiscard]] bool repeats_elements() const;
  [[nodiscard]] bool is_writable() const { return !read_only && !repeats_elements(); }

  /// The storage that this would share on one device: its own or, for a mirror, its base's.
  [[nodiscard]] const std::shared_ptr<Storage>& root() const {
    const Value* value = this;
    while (value->storage->links && value->storage->links->all.size() == 1) {
      value = value->storage->links->all[0].base.get();
    }
    return value->storage;
  }
};

/// Uninitialised. `memory_order` is outermost first, or empty for row-major. With `may_pad`, large
/// 16-bit shards on tensor cores get a gap after each row, so that the next one is aligned.
std::shared_ptr<Value> allocate(DType dtype, const Shape& shape, const Mapping& mapping,
                                const Shape& memory_order, bool may_pad = false);
inline std::shared_ptr<Value> allocate(const Layout& layout) {
  return allocate(layout.dtype, layout.shape, layout.mapping, {});
}
/// Row-major, with a shard of the caller's shape at each position.
std::shared_ptr<Value> allocate(const Layout& layout, FunctionRef<Shape(int64_t)> shape_at);

/// A value on one device, in memory that `owner` keeps alive.
std::shared_ptr<Value> value_over(const Strided& array, std::shared_ptr<const void> owner);

/// Uninitialised, in host memory that no device's limit or statistics count.
std::shared_ptr<Value> unpooled_value(DType dtype, const Shape& shape,
                                      const Shape& memory_order = {});

/// A value with the base's strides and no shards yet, which will point into the base's memory.
std::shared_ptr<Value> view_of(const Value& base, const Layout& layout);

/// A view with size 1 in each dimension that repeats one element and is not split.
ValuePtr without_repeats(const ValuePtr& value);
/// Undoes that for `copy`, a new value, and gives it the strides of `model`.
void repeat_like(Value& copy, const Value& model);

/// A row-major copy in new memory.
std::shared_ptr<Value> compact_copy(const Value& value);

/// The program is getting a pointer into the storage, and may use it at any time from now on. So
/// under `compile`, kernels that it could notice will not wait.
void lend_blocks(Storage& storage, Access access);

/// Gives the storage a new version. `writer` is a string literal.
void mark_written(Storage& storage, const char* writer);

/// Whether the elements lie apart from each other, with no gaps but padding.
bool is_dense(const Value& value);

}  // namespace shardgrad::detail
