// gather and scatter_add.
#include <atomic>

#include "backends/api/lane.h"
#include "backends/api/loop.h"
#include "backends/api/staged.h"
#include "backends/base/fail.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {
namespace {

// The places of the arrays in a walk.
constexpr size_t kValues = 0, kTable = 1, kIndex = 2;

// Finds the entries that indices name.
class Lookup {
 public:
  explicit Lookup(const IndexedTable& table)
      : table_(table),
        start_(table.held.start),
        count_(table.held.stop - table.held.start),
        stride_(table.stride),
        skipped_(table.skipped.value_or(table.size)) {}

  [[nodiscard]] bool holds(int64_t index) const {
    if (static_cast<uint64_t>(index) - start_ < count_) [[likely]] {
      return index != skipped_;
    }
    if ((index < 0 || index >= table_.size) && index != table_.skipped) {
      fail<IndexError>("index {} is out of range for a dimension of size {}", int64_t{index},
                       table_.size);
    }
    return false;
  }

  [[nodiscard]] int64_t offset(int64_t index) const {
    return (index - static_cast<int64_t>(start_)) * stride_;
  }

 private:
  const IndexedTable& table_;
  uint64_t start_, count_;
  int64_t stride_, skipped_;
};

template <class Function>
void with_index_type(const Strided& index, const Function& function) {
  return index.dtype == DType::int32 ? function(int32_t{}) : function(int64_t{});
}

// T is any type of the elements' size.
template <class T, class Index>
void gather_as(const Strided& out, const IndexedTable& table, const Strided& index) {
  const Loop loop(out.shape, {&out, &table.first, &index}, kValues);
  const auto gather_row = [&](const Loop::Offsets& offsets, int64_t count) {
    const Loop::Offsets steps = loop.inner().strides;
    const Lookup lookup(table);
    T* to = out.as<T>() + offsets[kValues];
    const T* entries = table.first.as<T>();
    const Index* indices = index.as<Index>() + offsets[kIndex];
    if (steps[kIndex] == 0 && steps[kValues] == 1 && steps[kTable] == 1 && lookup.holds(*indices)) {
      std::copy_n(entries + offsets[kTable] + lookup.offset(*indices), count, to);
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t at = indices[i * steps[kIndex]];
      to[i * steps[kValues]] =
          lookup.holds(at) ? entries[offsets[kTable] + i * steps[kTable] + lookup.offset(at)] : T{};
    }
  };
  parallel_ranges(loop.count(), kTaskElements, [&](int64_t begin, int64_t end) {
    loop.for_each_row(begin, end, end, gather_row);
  });
}

template <class T>
void add_to(T& entry, T value) {
  if constexpr (std::is_same_v<T, std::byte>) {
    entry = static_cast<std::byte>((entry | value) != std::byte{});  // A boolean.
  } else {
    entry = (Lane<T>(entry) + value).value;
  }
}

template <class T, class Index>
void scatter_add_as(const IndexedTable& table, const Strided& first, const Strided& index,
                    const Strided& in) {
  const Loop loop(in.shape, {&in, &first, &index}, kValues);
  const auto add_row = [&](const Loop::Offsets& offsets, int64_t count) {
    const Loop::Offsets steps = loop.inner().strides;
    const Lookup lookup(table);
    const T* values = in.as<T>() + offsets[kValues];
    const Index* indices = index.as<Index>() + offsets[kIndex];
    T* entries = first.as<T>();
    int64_t base = offsets[kTable];
    if (steps[kIndex] == 0 && steps[kValues] == 1 && steps[kTable] == 1) {
      if (!lookup.holds(*indices)) return;
      T* row = entries + base + lookup.offset(*indices);
      for (int64_t i = 0; i < count; ++i) add_to(row[i], values[i]);
      return;
    }
    for (int64_t i = 0; i < count; ++i, base += steps[kTable]) {
      const int64_t at = indices[i * steps[kIndex]];
      if (lookup.holds(at)) add_to(entries[base + lookup.offset(at)], values[i * steps[kValues]]);
    }
  };
  loop.for_each_row(0, loop.count(), loop.count(), add_row);
}

// The arrays have one shape, and `in` has the table's dtype, which is not a 16-bit float.
void scatter_add_part(const IndexedTable& table, const Strided& first, const Strided& index,
                      const Strided& in) {
  with_index_type(index, [&]<class Index>(Index) {
    switch (in.dtype) {
      case DType::boolean: return scatter_add_as<std::byte, Index>(table, first, index, in);
      case DType::uint8: return scatter_add_as<uint8_t, Index>(table, first, index, in);
      case DType::int32: return scatter_add_as<int32_t, Index>(table, first, index, in);
      case DType::int64: return scatter_add_as<int64_t, Index>(table, first, index, in);
      case DType::float32: return scatter_add_as<float, Index>(table, first, index, in);
      default: return scatter_add_as<double, Index>(table, first, index, in);
    }
  });
}

// Threads split a dimension along which the table moves, so no two of them meet in an entry, and
// each entry gets its terms in the same order however many there are.
void scatter_add_in_parts(const IndexedTable& table, const Strided& index, const Strided& in) {
  const Strided& first = table.first;
  const int64_t wanted = std::min(available_threads(), in.numel() / kTaskElements);
  for (int64_t i = 0; wanted > 1 && i < in.rank(); ++i) {
    const int64_t dim = in.memory_order()[i];
    if (first.strides[dim] == 0) continue;
    const int64_t apart = ceil_div(32, std::abs(first.strides[dim]));  // Share few cache lines.
    const int64_t grain = round_up(ceil_div(in.shape[dim], wanted), apart);
    if (grain >= in.shape[dim]) continue;
    return parallel_ranges(in.shape[dim], grain, [&](int64_t begin, int64_t end) {
      const Range part{begin, end};
      scatter_add_part(table, first.data == nullptr ? first : first.sliced(dim, part),
                       index.sliced(dim, part), in.sliced(dim, part));
    });
  }
  scatter_add_part(table, first, index, in);
}

// All the entries that are held, as one array whose last dimension runs over them.
Strided held_entries(const IndexedTable& table) {
  Strided all{table.first.device, table.first.data, table.first.dtype};
  for (int64_t dim = 0; dim < table.first.rank(); ++dim) {
    if (table.first.strides[dim] == 0) continue;
    all.shape.push_back(table.first.shape[dim]);
    all.strides.push_back(table.first.strides[dim]);
  }
  all.shape.push_back(table.held.stop - table.held.start);
  all.strides.push_back(table.stride);
  return all;
}

// Whether adding one of the values could take a float past the largest. Less than half of that
// one's last place is rounded away.
bool may_overflow(const Strided& values) {
  if (values.dtype != DType::float32) return false;
  const Loop loop(values.shape, {&values}, 0);
  const int64_t step = loop.inner().strides[0];
  std::atomic<bool> found = false;
  parallel_ranges(loop.count(), 4 * kTaskElements, [&](int64_t begin, int64_t end) {
    loop.for_each_row(begin, end, end, [&](const Loop::Offsets& offsets, int64_t count) {
      const float* row = values.as<float>() + offsets[0];
      int huge = 0;
      for (int64_t i = 0; i < count; ++i) huge += std::abs(row[i * step]) >= 0x1p103F ? 1 : 0;
      if (huge > 0) found = true;
    });
  });
  return found;
}

}  // namespace

void CpuBackend::gather(const Strided& out, const IndexedTable& table, const Strided& index) {
  const Staged result = Staged::output(out, table.first.dtype, Staged::Layout::any);
  with_index_type(index, [&]<class Index>(Index) {
    switch (element_size(result->dtype)) {
      case 1: return gather_as<std::array<std::byte, 1>, Index>(*result, table, index);
      case 2: return gather_as<std::array<std::byte, 2>, Index>(*result, table, index);
      case 4: return gather_as<std::array<std::byte, 4>, Index>(*result, table, index);
      default: return gather_as<std::array<std::byte, 8>, Index>(*result, table, index);
    }
  });
  result.write_back();
}

void CpuBackend::scatter_add(const IndexedTable& table, const Strided& index, const Strided& in) {
  const Shape shape = broadcast_shapes(table.first.shape, in.shape);
  if (numel(shape) == 0) return;
  IndexedTable target = table;
  target.first = table.first.broadcast_to(shape);
  const DType usual = is_half(table.first.dtype) ? DType::float32 : table.first.dtype;
  const Staged terms = Staged::input(in, usual, Staged::Layout::any);
  const DType dtype = may_overflow(*terms) ? DType::float64 : usual;
  const Staged values = Staged::input(*terms, dtype, Staged::Layout::any);
  if (dtype == table.first.dtype) {
    return scatter_add_in_parts(target, index.broadcast_to(shape), values->broadcast_to(shape));
  }
  // Add to a wider copy. A 16-bit sum would stop growing after a few hundred terms.
  const Strided entries = held_entries(target);
  const Staged wide = Staged::input(entries, dtype, Staged::Layout::any);
  target.first.data = wide->data;
  target.first.dtype = dtype;
  target.stride = wide->strides[-1];
  for (int64_t dim = 0, next = 0; dim < rank(shape); ++dim) {
    if (target.first.strides[dim] != 0) target.first.strides[dim] = wide->strides[next++];
  }
  scatter_add_in_parts(target, index.broadcast_to(shape), values->broadcast_to(shape));
  wide.write_back();
}

}  // namespace shardgrad::detail
