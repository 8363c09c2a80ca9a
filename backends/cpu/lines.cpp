// Kernels along the last dimension: scan, argsort, softmax and resample.
#include <algorithm>
#include <bit>

#include "backends/api/lane.h"
#include "backends/api/staged.h"
#include "backends/cpu/evaluator.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {
namespace {

// The lines along the last dimension of an output and an input. A 0-d array is one short line.
class Lines {
 public:
  Lines(const Strided& out, const Strided& in)
      : length(in.rank() == 0 ? 1 : in.shape[-1]),
        out_step(out.rank() == 0 || out.shape[-1] == 1 ? 1 : out.strides[-1]),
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

  // Whether neighbouring lines should go together, since each alone is short or has wide gaps.
  [[nodiscard]] bool go_side_by_side(int64_t shortest) const {
    return starts_.inner().size >= 8 &&
           (length < shortest || std::abs(starts_.inner().strides[1]) < std::abs(in_step));
  }

  // Calls `work(tile, space)` for up to `width` lines at a time, which are the tile's columns.
  void for_each_tile(LocalDevice& device, int64_t width, int64_t bytes,
                     FunctionRef<void(const Tile&, std::byte*)> work) const {
    parallel_ranges(
        starts_.count(), round_up(grain_for(2 * length), width), [&](int64_t begin, int64_t end) {
          const Block space(device, bytes);
          starts_.for_each_row(begin, end, width, [&](const Loop::Offsets& offsets, int64_t count) {
            work({offsets, {length, {out_step, in_step}}, {count, starts_.inner().strides}},
                 space.data());
          });
        });
  }

  [[nodiscard]] const Loop::Dim& starts() const { return starts_.inner(); }

  const int64_t length, out_step, in_step;

 private:
  static DimSet last_dim(const Strided& array) {
    DimSet dims;
    if (array.rank() > 0) dims.add(array.rank() - 1);
    return dims;
  }

  Loop starts_;
};

template <class T, class Step>
void scan_as(const Strided& out, const Strided& in, Wide<T> start, const Step& step) {
  const Staged result = Staged::output(out, dtype_of<T>(), Staged::Layout::any);
  const Staged values = Staged::input(in, dtype_of<T>(), Staged::Layout::any);
  const Lines lines(*result, *values);
  lines.for_each(*out.device, 0, [&](int64_t to, int64_t from, std::byte*) {
    Lane<Wide<T>> total = start;
    T* const totals = result->as<T>() + to;
    const T* const terms = values->as<T>() + from;
    for (int64_t i = 0, length = lines.length, up = lines.in_step, down = lines.out_step;
         i < length; ++i) {
      total = step(total, Lane<Wide<T>>(terms[i * up]));
      totals[i * down] = static_cast<T>(total.value);
    }
  });
  result.write_back();
}

// An integer that ascends as the value does, with the two zeros alike and NaN the largest.
template <class T>
int64_t key_of(T value) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else {
    const auto bits = std::bit_cast<int64_t>(double{value});
    const int64_t sign = bits >> 63;  // A branch on it could not be foreseen.
    return std::isnan(value) ? INT64_MAX : ((bits & INT64_MAX) ^ sign) - sign;
  }
}

// The first few entries in order, of all that are added. With its index, a key makes any sort
// stable.
class Ranking {
 public:
  using Entry = std::pair<int64_t, int64_t>;
  static constexpr int64_t kFew = 16;  // So many are simply kept in order.

  static int64_t room_for(int64_t wanted, int64_t length) {
    return std::min(length, 2 * wanted) + 1;
  }
  Ranking(std::byte* space, int64_t wanted, int64_t length)
      : entries_(reinterpret_cast<Entry*>(space)),
        wanted_(wanted),
        room_(room_for(wanted, length)) {}

  [[nodiscard]] bool refuses(int64_t key) const { return key >= bar_ && count_ >= wanted_; }

  // In order of index.
  void add(int64_t key, int64_t index) {
    if (refuses(key)) return;
    if (wanted_ <= kFew) {
      int64_t at = count_ < wanted_ ? count_++ : count_ - 1;
      for (; at > 0 && entries_[at - 1].first > key; --at) entries_[at] = entries_[at - 1];
      entries_[at] = {key, index};
      bar_ = entries_[count_ - 1].first;
      return;
    }
    entries_[count_++] = {key, index};
    if (count_ == wanted_) bar_ = std::max_element(entries_, entries_ + count_)->first;
    if (count_ < room_) return;
    std::nth_element(entries_, entries_ + wanted_ - 1, entries_ + count_);
    count_ = wanted_;
    bar_ = entries_[wanted_ - 1].first;
  }

  std::span<const Entry> finish() {
    if (wanted_ > kFew) std::sort(entries_, entries_ + count_);
    return {entries_, entries_ + wanted_};
  }

 private:
  Entry* entries_;
  int64_t wanted_, room_, count_ = 0;
  int64_t bar_ = 0;  // Once there are enough entries, `wanted_` of them have no larger key.
};

template <class T>
void argsort_as(const Strided& out, const Strided& in, bool descending) {
  const Staged values = Staged::input(in, dtype_of<T>(), Staged::Layout::any);
  const Lines lines(out, *values);
  const int64_t wanted = out.rank() == 0 ? 1 : out.shape[-1];
  constexpr int64_t kRun = 64;
  const auto best_of =
      formula_kernels<T>().fold[static_cast<size_t>(descending ? Combine::max : Combine::min)];
  const int64_t bytes =
      checked_mul(Ranking::room_for(wanted, lines.length), sizeof(Ranking::Entry));
  lines.for_each(*out.device, bytes, [&](int64_t to, int64_t from, std::byte* space) {
    Ranking ranking(space, wanted, lines.length);
    const T* const line = values->as<T>() + from;
    const int64_t length = lines.length, step = lines.in_step, flip = descending ? -1 : 0;
    for (int64_t first = 0; first < length; first += kRun) {
      const int64_t count = std::min(kRun, length - first);
      // Far along a line, most runs have nothing good enough. A NaN hides the best of the others.
      if (step == 1 && first >= kRun * wanted) {
        const Lane<T> best = best_of(line + first, count);
        if (!best.is_nan() && ranking.refuses(key_of(best.value) ^ flip)) continue;
      }
      for (int64_t i = first; i < first + count; ++i) ranking.add(key_of(line[i * step]) ^ flip, i);
    }
    for (const auto& [key, index] : ranking.finish())
      out.as<int64_t>()[std::exchange(to, to + lines.out_step)] = index;
  });
}

template <class T>
void softmax_side_by_side(const Strided& out, const Strided& in, const Lines& lines,
                          bool logarithm) {
  // A tile that cannot stay in L1 anyway is wider, so that it reads longer runs.
  const int64_t narrowest = lines.length > 256 && lines.length <= 2048 ? 64 : 16;
  const int64_t width = std::clamp<int64_t>(4096 / lines.length / 16 * 16, narrowest, 256);
  const int64_t pitch = width + (width > 16 ? 16 : 0);
  const auto kernel = row_kernels<T>().softmax_columns;
  lines.for_each_tile(*out.device, width, checked_mul(lines.length, pitch * sizeof(T)),
                      [&](const Tile& tile, std::byte* space) {
                        const Plane columns{space, dtype_of<T>(), pitch, 1};
                        if (tile.columns.size % 16 != 0)
                          std::fill_n(reinterpret_cast<T*>(space), lines.length * pitch, T{0});
                        tile.copy(columns, tile.plane(in, 1));
                        kernel({reinterpret_cast<T*>(space), pitch}, lines.length,
                               tile.columns.size, logarithm);
                        tile.copy(tile.plane(out, 0), columns);
                      });
}

template <class T>
void softmax_as(const Strided& out, const Strided& in, bool logarithm) {
  constexpr DType kCompute = dtype_of<T>();
  const auto kernel = row_kernels<T>().softmax;
  const Lines lines(out, in);
  if (lines.go_side_by_side(64)) return softmax_side_by_side<T>(out, in, lines, logarithm);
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

template <class T>
void resample_as(const Strided& out, const Strided& in, const Strided& index,
                 const Strided& weights) {
  const Lines lines(out, in);
  const Blend<T> taps{index.shape[0], index.shape[1], index.as<int64_t>(), weights.as<T>()};
  const auto blend = row_kernels<T>().blend_rows;
  const int64_t longest = std::max(lines.length, taps.rows);
  const bool are_adjacent = lines.starts().strides[0] == 1 && lines.starts().strides[1] == 1;
  if (are_adjacent || lines.starts().size < 8) {
    return lines.for_each_tile(
        *out.device, are_adjacent ? 512 : 1, 0, [&](const Tile& tile, std::byte*) {
          blend({out.as<T>() + tile.offsets[0], lines.out_step},
                {in.as<T>() + tile.offsets[1], lines.in_step}, taps, tile.columns.size);
        });
  }
  // Lines that do not lie side by side are turned so that they do.
  constexpr int64_t kTurnedLines = 16;
  lines.for_each_tile(*out.device, kTurnedLines, checked_mul(2 * longest, kTurnedLines * sizeof(T)),
                      [&](Tile tile, std::byte* space) {
                        const Rows<T> from{reinterpret_cast<T*>(space), kTurnedLines};
                        const Rows<T> to{from[longest], kTurnedLines};
                        tile.copy({space, in.dtype, kTurnedLines, 1}, tile.plane(in, 1));
                        blend(to, from, taps, tile.columns.size);
                        tile.rows.size = taps.rows;
                        tile.copy(tile.plane(out, 0), {reinterpret_cast<std::byte*>(to.data),
                                                       in.dtype, kTurnedLines, 1});
                      });
}

}  // namespace

void CpuBackend::scan(const Strided& out, const Strided& in, Combine combine) {
  with_compute_type(promote(in.dtype, out.dtype), [&]<class T>(T) {
    combine == Combine::sum ? scan_as<T>(out, in, 0, std::plus())
                            : scan_as<T>(out, in, 1, std::multiplies());
  });
}

void CpuBackend::argsort(const Strided& out, const Strided& in, bool descending) {
  if (out.numel() == 0) return;
  with_compute_type(in.dtype, [&]<class T>(T) { argsort_as<T>(out, in, descending); });
}

void CpuBackend::softmax(const Strided& out, const Strided& in, bool logarithm) {
  if (out.numel() == 0) return;
  with_float_type(promote(in.dtype, out.dtype),
                  [&]<class T>(T) { softmax_as<T>(out, in, logarithm); });
}

void CpuBackend::resample(const Strided& out, const Strided& in, const Strided& index,
                          const Strided& weights) {
  if (out.numel() == 0) return;
  if (in.numel() == 0) return fill(out, 0);
  with_float_type(weights.dtype, [&]<class T>(T) {
    const Staged result = Staged::output(out, dtype_of<T>(), Staged::Layout::any);
    resample_as<T>(*result, *Staged::input(in, dtype_of<T>(), Staged::Layout::any), index, weights);
    result.write_back();
  });
}

}  // namespace shardgrad::detail
