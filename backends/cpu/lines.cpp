// Kernels along the last dimension: cumsum, argsort and softmax.
#include "backends/api/lane.h"
#include "backends/cpu/evaluator.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {
namespace {

// The lines along the last dimension of an output and an input. A 0-d array is one short line.
class Lines {
 public:
  Lines(const Strided& out, const Strided& in)
      : length(in.rank() == 0 ? 1 : in.shape[-1]),
        out_step(length == 1 ? 1 : out.strides[-1]),
        in_step(length == 1 ? 1 : in.strides[-1]),
        starts_(in.shape, {&out, &in}, 1, last_dim(in)) {}

  // Calls `line(out_offset, in_offset, space)`, with `bytes` of the task's own in `space`.
  void for_each(LocalDevice& device, int64_t bytes,
                FunctionRef<void(int64_t, int64_t, std::byte*)> line) const {
    if (length == 0) return;
    parallel_ranges(starts_.count(), grain_for(2 * length), [&](int64_t begin, int64_t end) {
      const Block space(device, bytes);
      starts_.for_each(begin, end, [&](const Loop::Offsets& offsets) {
        line(offsets[0], offsets[1], space.data());
      });
    });
  }

  const int64_t length, out_step, in_step;

 private:
  static DimSet last_dim(const Strided& array) {
    DimSet dims;
    if (array.rank() > 0) dims.add(array.rank() - 1);
    return dims;
  }

  Loop starts_;
};

template <class T>
void cumsum_as(const Strided& out, const Strided& in) {
  const Lines lines(out, in);
  lines.for_each(*out.device, 0, [&](int64_t to, int64_t from, std::byte*) {
    BlockView<T> input;
    BlockView<T> result;
    Lane<T> total = 0;
    for (int64_t done = 0; done < lines.length; done += kBlock) {
      const int64_t count = std::min(kBlock, lines.length - done);
      const T* values = input.read(in, from + done * lines.in_step, lines.in_step, count);
      T* sums = result.place(out, to + done * lines.out_step, lines.out_step);
      for (int64_t i = 0; i < count; ++i) {
        total = total + values[i];
        sums[i] = total.value;
      }
      result.write(out, to + done * lines.out_step, lines.out_step, count);
    }
  });
}

template <class T>
void argsort_as(const Strided& out, const Strided& in, bool descending) {
  struct Entry {
    Lane<T> key;
    int64_t index;
  };
  const auto less = [](Lane<T> a, Lane<T> b) { return a < b || (b.is_nan() && !a.is_nan()); };
  // Breaking ties by index makes any sort stable.
  const auto precedes = [&](const Entry& a, const Entry& b) {
    if (less(a.key, b.key)) return !descending;
    return less(b.key, a.key) ? descending : a.index < b.index;
  };
  const Lines lines(out, in);
  const int64_t bytes = checked_mul(lines.length, sizeof(Entry));
  lines.for_each(*out.device, bytes, [&](int64_t to, int64_t from, std::byte* space) {
    auto* entries = reinterpret_cast<Entry*>(space);
    converter(dtype_of<T>(), in.dtype)(entries, sizeof(Entry) / sizeof(T), in.at(from),
                                       lines.in_step, lines.length);
    for (int64_t i = 0; i < lines.length; ++i) entries[i].index = i;
    std::sort(entries, entries + lines.length, precedes);
    int64_t* order = out.as<int64_t>() + to;
    for (int64_t i = 0; i < lines.length; ++i) order[i * lines.out_step] = entries[i].index;
  });
}

template <class T>
void softmax_as(const Strided& out, const Strided& in, bool logarithm) {
  constexpr DType kCompute = dtype_of<T>();
  const auto kernel = row_kernels<T>().softmax;
  const Lines lines(out, in);
  if (in.dtype == kCompute && out.dtype == kCompute && lines.in_step == 1 && lines.out_step == 1) {
    return lines.for_each(*out.device, 0, [&](int64_t to, int64_t from, std::byte*) {
      kernel(out.as<T>() + to, in.as<T>() + from, lines.length, logarithm);
    });
  }
  const int64_t bytes = checked_mul(lines.length, sizeof(T));
  lines.for_each(*out.device, bytes, [&](int64_t to, int64_t from, std::byte* space) {
    T* line = reinterpret_cast<T*>(space);
    converter(kCompute, in.dtype)(line, 1, in.at(from), lines.in_step, lines.length);
    kernel(line, line, lines.length, logarithm);
    converter(out.dtype, kCompute)(out.at(to), lines.out_step, line, 1, lines.length);
  });
}

}  // namespace

void CpuBackend::cumsum(const Strided& out, const Strided& in) {
  const bool real = is_floating_point(in.dtype) || is_floating_point(out.dtype);
  return real ? cumsum_as<double>(out, in) : cumsum_as<int64_t>(out, in);
}

void CpuBackend::argsort(const Strided& out, const Strided& in, bool descending) {
  with_compute_type(in.dtype, [&]<class T>(T) { argsort_as<T>(out, in, descending); });
}

void CpuBackend::softmax(const Strided& out, const Strided& in, bool logarithm) {
  with_float_type(promote(in.dtype, out.dtype),
                  [&]<class T>(T) { softmax_as<T>(out, in, logarithm); });
}

}  // namespace shardgrad::detail
