// gather, scatter and resample.
#include "backends/api/staged.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/threads.h"

namespace shardgrad::detail::cuda {
namespace {

// The places of the arrays in a walk.
constexpr size_t kValues = 0, kTable = 1, kIndex = 2, kPosition = 3;

// Finds the entries that indices name.
class Lookup {
 public:
  Lookup(const IndexedTable& table, Context& context)
      : held_(table.held),
        stride_(table.stride),
        size_(table.size),
        skipped_(table.skipped.value_or(0)),
        skips_(table.skipped.has_value()),
        fault_(context.fault()) {}

  [[nodiscard]] __device__ bool skips(int64_t index) const { return skips_ && index == skipped_; }

  [[nodiscard]] __device__ bool holds(int64_t index) const {
    if (skips(index)) return false;
    if (index < 0 || index >= size_) report(fault_, Fault::bad_index, index, size_);
    return index >= held_.start && index < held_.stop;
  }

  [[nodiscard]] __device__ int64_t offset(int64_t index) const {
    return (index - held_.start) * stride_;
  }

 private:
  Range held_;
  int64_t stride_, size_, skipped_;
  bool skips_;
  [[maybe_unused]] Padding<7> padding_{};
  Fault* fault_;
};

// The elements of a pack share their index.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    gather_packs(Array out, Array table, Array indices, Lookup lookup, Walk walk) {
  if (thread_number() >= walk.count()) return;
  const Walk::Place place = walk.place(thread_number());
  const auto index = indices.load<int64_t>(place.offsets[kIndex]);
  Pack<T> values{};
  if (lookup.holds(index)) {
    Run entries = walk.run(place, kTable);
    entries.offset += lookup.offset(index);
    values = table.load<T>(entries);
  } else if (!lookup.skips(index)) {
    for (int i = 0; i < kPackSize<T>; ++i) values[i] = static_cast<T>(-0.0);
  }
  out.store<T>(walk.run(place, kValues), values);
}

// `order` sorts each line of `length` indices, which brings an entry's terms together. The thread
// at the first of them combines them all, in their original order, so no two threads meet in an
// entry.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    combine_sorted(Array table, Array values, const int64_t* indices, const int64_t* order,
                   Lookup lookup, Walk walk, int64_t length, int64_t value_step, Combine combine,
                   bool replaces) {
  if (thread_number() >= walk.count()) return;
  const Loop::Offsets at = walk.offsets(thread_number());
  const int64_t position = at[kPosition];
  const int64_t line = at[kIndex] - position;
  const auto sorted = [&](int64_t i) { return indices[line + order[line + i]]; };
  const int64_t index = sorted(position);
  if ((position > 0 && sorted(position - 1) == index) || !lookup.holds(index)) return;
  const int64_t entry = at[kTable] + lookup.offset(index);
  T total = table.load<T>(entry);
  for (int64_t i = position; i < length && sorted(i) == index; ++i) {
    const T value = values.load<T>(at[kValues] + (order[line + i] - position) * value_step);
    total = replaces ? value : combined(combine, total, value);
  }
  table.store(entry, total);
}

// The walk is over `out`, the start of each line of `in`, and the numbers of the tables' rows.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    blend_taps(Array out, Array in, const int64_t* index, const T* weights, Walk walk, int64_t taps,
               int64_t step) {
  if (thread_number() >= walk.count()) return;
  const Loop::Offsets at = walk.offsets(thread_number());
  T total = 0;
  for (int64_t i = at[2] * taps; i < (at[2] + 1) * taps; ++i) {
    if (index[i] >= 0) total += weights[i] * in.load<T>(at[1] + index[i] * step);
  }
  out.store(at[0], total);
}

}  // namespace

void CudaBackend::gather(const Strided& out, const IndexedTable& table, const Strided& index) {
  if (out.numel() == 0) return;
  const Loop loop(out.shape, {&out, &table.first, &index}, kValues);
  with_compute_type(table.first.dtype, [&]<class T>(T) {
    const Walk walk(loop, loop.inner().strides[kIndex] == 0 ? kPackSize<T> : 1);
    note_operand(out.numel() * element_size(table.first.dtype));  // The entries that are picked.
    run_threads(out, walk.count(), gather_packs<T>, out, table.first, index,
                Lookup(table, Context::of(out)), walk);
  });
}

void CudaBackend::scatter(const IndexedTable& table, const Strided& index, const Strided& in,
                          std::optional<Combine> combine) {
  const Shape shape = broadcast_shapes(table.first.shape, in.shape);
  if (numel(shape) == 0) return;
  // Terms can meet only along the dimensions in which the table stands still. Those become one
  // line, at the back.
  const Strided first = table.first.broadcast_to(shape);
  Shape moving;
  Shape still;
  for (int64_t dim = 0; dim < rank(shape); ++dim) {
    (first.strides[dim] != 0 ? moving : still).push_back(dim);
  }
  const Shape dims = concat(moving, still);
  const int64_t length = numel(permuted(shape, still));
  const Shape lined = concat(permuted(shape, moving), {length});
  const Strided entries{first.device, first.data, first.dtype, lined,
                        concat(permuted(first.strides, moving), {0})};

  const Strided terms = in.broadcast_to(shape).permuted(dims);
  const Staged staged = Staged::input(
      terms, terms.dtype, terms.reshaped(lined) ? Staged::Layout::any : Staged::Layout::row_major);
  const Strided values = staged->viewed(lined);

  // Lines that repeat, as those of an embedding's columns do, are sorted once.
  const Strided distinct = index.broadcast_to(shape).permuted(dims).without_repeats();
  const Shape lines = sub_shape(distinct.shape, 0, rank(moving));
  const Scratch indices(*in.device, DType::int64, concat(lines, {length}));
  const Scratch order(*in.device, DType::int64, indices->shape);
  copy(indices->viewed(concat(lines, permuted(shape, still))), distinct);
  argsort(*order, *indices, false);

  const Strided positions = counter(lined, -1);
  const Walk walk(Loop(lined, {&values, &entries, &*indices, &positions}, kValues));
  with_compute_type(first.dtype, [&]<class T>(T) {
    note_operand(2 * values.numel() * element_size(first.dtype));  // The entries, at most.
    run_threads(in, walk.count(), combine_sorted<T>, entries, values, operand<int64_t>(*indices),
                operand<int64_t>(*order), Lookup(table, Context::of(in)), walk, length,
                values.strides[-1], combine.value_or(Combine::sum), !combine);
  });
}

void CudaBackend::resample(const Strided& out, const Strided& in, const Strided& index,
                           const Strided& weights) {
  if (out.numel() == 0) return;
  const Strided starts = in.sliced(in.rank() - 1, 0, 1);
  const Strided rows = counter(out.shape, -1);
  const Walk walk(Loop(out.shape, {&out, &starts, &rows}, 0));
  with_float_type(weights.dtype, [&]<class T>(T) {
    run_threads(out, walk.count(), blend_taps<T>, out, in, operand<int64_t>(index),
                operand<T>(weights), walk, index.shape[1], in.strides[-1]);
  });
}

}  // namespace shardgrad::detail::cuda
