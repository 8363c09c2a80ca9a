// gather and scatter.
#include <atomic>

#include "backends/api/lane.h"
#include "backends/api/loop.h"
#include "backends/api/staged.h"
#include "backends/base/fail.h"
#include "backends/cpu/evaluator.h"
#include "backends/cpu/simd/tables.h"
#include "backends/cpu/thread_pool.h"
#include "backends/cpu/tiling.h"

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

  [[nodiscard]] bool is_within(int64_t index) const {
    return static_cast<uint64_t>(index) - start_ < count_;
  }
  [[nodiscard]] bool holds(int64_t index) const {
    if (is_within(index)) [[likely]] {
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

// Calls `function(T{})` with some type of the elements' size.
template <class Function>
void with_element_bytes(DType dtype, const Function& function) {
  switch (element_size(dtype)) {
    case 1: return function(std::array<std::byte, 1>());
    case 2: return function(std::array<std::byte, 2>());
    case 4: return function(std::array<std::byte, 4>());
    default: return function(std::array<std::byte, 8>());
  }
}

// Calls `use(values, entries, count)` for the values of a tile, in order, as runs that lie side by
// side in both arrays; or `skip(values, count, index)` for those whose entries are not held.
template <class T, class Index, class Use, class Skip>
[[gnu::flatten]] void for_each_pick(const Tile& tile, T* values, T* entries, const Index* indices,
                                    const IndexedTable& table, const Use& use, const Skip& skip) {
  constexpr int64_t kRowsAhead = 16;  // No processor foresees where an index points.
  const Lookup lookup(table);
  const int64_t rows = tile.rows.size, columns = tile.columns.size;
  const Loop::Offsets down = tile.rows.strides, along = tile.columns.strides;
  values += tile.offsets[kValues];
  indices += tile.offsets[kIndex];
  int64_t base = tile.offsets[kTable];
  const bool picks_rows = along[kIndex] == 0 && along[kValues] == 1 && along[kTable] == 1;
  const auto for_each_row = [&](const auto& pick_row) {
    for (int64_t left = rows; left > 0;
         --left, values += down[kValues], indices += down[kIndex], base += down[kTable]) {
      pick_row(left);
    }
  };
  const auto pick = [&](T* run, int64_t index, int64_t start, int64_t count) {
    if (!lookup.holds(index)) [[unlikely]]
      return skip(run, count, index);
    use(run, entries + start + lookup.offset(index), count);
  };
  constexpr int64_t kLine = 64 / sizeof(T);
  if (picks_rows && columns == 3) {  // Points, and colours.
    for_each_row([&](int64_t) { pick(values, *indices, base, 3); });
  } else if (picks_rows) {
    const int64_t fetched = columns <= 4 ? 0 : std::min(columns, 4 * kLine);
    for_each_row([&](int64_t left) {
      const int64_t ahead = left > kRowsAhead ? indices[kRowsAhead * down[kIndex]] : -1;
      // The values too, since a thread that has a share of the entries skips most of them.
      for (int64_t i = 0; lookup.is_within(ahead) && i < fetched; i += kLine) {
        __builtin_prefetch(entries + base + kRowsAhead * down[kTable] + lookup.offset(ahead) + i);
        __builtin_prefetch(values + kRowsAhead * down[kValues] + i);
      }
      pick(values, *indices, base, columns);
    });
  } else if (along[kIndex] == 1 && along[kValues] == 1) {
    // With so many picks, most of the next row will be needed.
    const int64_t held = table.held.stop - table.held.start;
    const bool is_dense =
        along[kTable] == 0 && down[kTable] != 0 && table.stride == 1 && held <= 16 * columns;
    for_each_row([&](int64_t left) {
      for (int64_t i = 0; is_dense && left > 1 && i < held; i += kLine) {
        __builtin_prefetch(entries + base + down[kTable] + i);
      }
      const auto pick_line = [&](int64_t step) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < columns; ++i) pick(values + i, indices[i], base + i * step, 1);
      };
      along[kTable] == 0 ? pick_line(0) : pick_line(along[kTable]);
    });
  } else {
    for_each_row([&](int64_t) {
      for (int64_t i = 0; i < columns; ++i)
        pick(values + i * along[kValues], indices[i * along[kIndex]], base + i * along[kTable], 1);
    });
  }
}

// Short runs are not worth a call.
template <class T>
void copy_run(T* to, const T* from, int64_t count) {
  if (count > 4) return static_cast<void>(std::copy_n(from, count, to));
#pragma GCC unroll 4
  for (int64_t i = 0; i < 4; ++i) {
    if (i < count) to[i] = from[i];
  }
}

// T is any type of the elements' size.
template <class T, class Index>
void gather_as(const Strided& out, const IndexedTable& table, const Strided& index) {
  const Loop loop(out.shape, {&out, &table.first, &index}, kValues);
  constexpr double kMinusZero = -0.0;
  T elsewhere;
  converter(out.dtype, DType::float64)(&elsewhere, 1, &kMinusZero, 1, 1);
  parallel_ranges(loop.count(), 2 * kTaskElements, [&](int64_t begin, int64_t end) {
    for_each_block(loop, begin, end, 2 * kTaskElements, [&](const Tile& tile) {
      for_each_pick(
          tile, out.as<T>(), table.first.as<T>(), index.as<Index>(), table,
          [](T* values, const T* entries, int64_t count) { copy_run(values, entries, count); },
          [&](T* values, int64_t count, int64_t picked) {
            std::fill_n(values, count, picked == table.skipped ? T{} : elsewhere);
          });
    });
  });
}

// The arrays have one shape. `update(entries, values, count)` changes adjacent entries.
template <class T, class Update>
void scatter_as(const IndexedTable& table, const Strided& first, const Strided& index,
                const Strided& in, const Update& update) {
  const Loop loop(in.shape, {&in, &first, &index}, kValues);
  with_index_type(index, [&]<class Index>(Index) {
    for_each_block(loop, 0, loop.count(), 4 * kTaskElements, [&](const Tile& tile) {
      for_each_pick(
          tile, in.as<T>(), first.as<T>(), index.as<Index>(), table,
          [&](const T* values, T* entries, int64_t count) { update(entries, values, count); },
          [](const T*, int64_t, int64_t) {});
    });
  });
}

// `in` has the table's dtype, which is float32, float64 or int64 unless the values only replace.
void scatter_part(const IndexedTable& table, const Strided& first, const Strided& index,
                  const Strided& in, std::optional<Combine> combine) {
  if (!combine) {
    return with_element_bytes(in.dtype, [&]<class T>(T) {
      scatter_as<T>(table, first, index, in, [](T* entries, const T* values, int64_t count) {
        copy_run(entries, values, count);
      });
    });
  }
  with_compute_type(in.dtype, [&]<class T>(T) {
    const auto combine_rows = formula_kernels<T>().combine_rows[static_cast<size_t>(*combine)];
    scatter_as<T>(table, first, index, in,
                  [combine_rows, how = *combine](T* entries, const T* values, int64_t count) {
                    if (count >= 8) return combine_rows({entries, 1}, {values, 0}, 1, count);
                    for (int64_t i = 0; i < count; ++i)
                      entries[i] = combined(how, entries[i], values[i]);
                  });
  });
}

// Threads split a dimension along which the table moves, so no two of them meet in an entry, and
// each entry gets its terms in the same order however many there are.
void scatter_in_parts(const IndexedTable& table, const Strided& index, const Strided& in,
                      std::optional<Combine> combine) {
  const Strided& first = table.first;
  const int64_t wanted = std::min(available_threads(), in.numel() / kTaskElements);
  const bool picks_rows = in.numel() >= 16 * index.without_repeats().numel();
  // Threads should share few cache lines. If entries fill whole ones, even narrow parts share none.
  const int64_t narrowest = !picks_rows && table.stride % 32 == 0 ? 32 : 256;
  for (int64_t i = 0; wanted > 1 && i < in.rank(); ++i) {
    const int64_t dim = in.memory_order()[i];
    if (first.strides[dim] == 0) continue;
    const int64_t apart = ceil_div(narrowest, std::abs(first.strides[dim]));
    const int64_t grain = round_up(ceil_div(in.shape[dim], wanted), apart);
    if (grain >= in.shape[dim]) continue;
    return parallel_ranges(in.shape[dim], grain, [&](int64_t begin, int64_t end) {
      const Range part{begin, end};
      scatter_part(table, first.data == nullptr ? first : first.sliced(dim, part),
                   index.sliced(dim, part), in.sliced(dim, part), combine);
    });
  }
  // Or each takes a share of the entries, and passes over the rows that go to the others.
  const int64_t held = table.held.stop - table.held.start;
  if (wanted <= 1 || held < wanted || !picks_rows)
    return scatter_part(table, first, index, in, combine);
  parallel_ranges(held, ceil_div(held, wanted), [&](int64_t begin, int64_t end) {
    IndexedTable share = table;
    share.held = {table.held.start + begin, table.held.start + end};
    share.first.data = first.at(begin * table.stride);
    scatter_part(share, share.first, index, in, combine);
  });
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
    BlockView<float> view;
    loop.for_each_row(begin, end, kBlock, [&](const Loop::Offsets& offsets, int64_t count) {
      const float* row = view.read(values, offsets[0], step, count);
      const auto fold = [&](Combine how) {
        return formula_kernels<float>().fold[static_cast<size_t>(how)](row, count);
      };
      const bool is_small = fold(Combine::max) < 0x1p103F && fold(Combine::min) > -0x1p103F;
      if (!is_small) found = true;
    });
  });
  return found;
}

}  // namespace

void CpuBackend::gather(const Strided& out, const IndexedTable& table, const Strided& index) {
  const Staged result = Staged::output(out, table.first.dtype, Staged::Layout::any);
  with_index_type(index, [&]<class Index>(Index) {
    with_element_bytes(result->dtype,
                       [&]<class T>(T) { gather_as<T, Index>(*result, table, index); });
  });
  result.write_back();
}

void CpuBackend::scatter(const IndexedTable& table, const Strided& index, const Strided& in,
                         std::optional<Combine> combine) {
  const Shape shape = broadcast_shapes(table.first.shape, in.shape);
  if (numel(shape) == 0) return;
  IndexedTable target = table;
  target.first = table.first.broadcast_to(shape);
  const DType usual = combine ? compute_type(table.first.dtype) : table.first.dtype;
  const Staged terms = Staged::input(in, usual, Staged::Layout::any);
  const DType dtype = combine == Combine::sum && may_overflow(*terms) ? DType::float64 : usual;
  const Staged values = Staged::input(*terms, dtype, Staged::Layout::any);
  if (dtype == table.first.dtype) {
    return scatter_in_parts(target, index.broadcast_to(shape), values->broadcast_to(shape),
                            combine);
  }
  // Work on a wider copy. A 16-bit sum would stop growing after a few hundred terms.
  const Strided entries = held_entries(target);
  const Staged wide = Staged::input(entries, dtype, Staged::Layout::any);
  target.first.data = wide->data;
  target.first.dtype = dtype;
  target.stride = wide->strides[-1];
  for (int64_t dim = 0, next = 0; dim < rank(shape); ++dim) {
    if (target.first.strides[dim] != 0) target.first.strides[dim] = wide->strides[next++];
  }
  scatter_in_parts(target, index.broadcast_to(shape), values->broadcast_to(shape), combine);
  wide.write_back();
}

}  // namespace shardgrad::detail
