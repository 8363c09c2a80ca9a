// A task has some rows and some panels of columns. It packs a few hundred terms of its panels at a
// time, so that they stay in the cache while its rows go by.
#include "backends/cpu/correlation.h"

#include <algorithm>
#include <numeric>

#include "backends/api/backend.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {
namespace {

constexpr int64_t kDepth = 288;  // Terms at a time: 32 channels of 3 x 3.
constexpr int64_t kBlockRows = 108, kTaskRows = 8 * kBlockRows;
constexpr int64_t kPackedBytes = 160 << 10;
constexpr int64_t kTaskMultiplies = int64_t{1} << 17;

template <class T>
class Correlator {
 public:
  explicit Correlator(const Correlation<T>& job)
      : width_(std::min(gemm_kernels<T>().tile_columns,
                        round_up(job.columns, gemm_kernels<T>().lanes))),
        job_(job),
        rows_(count_of(job.rows)),
        terms_(count_of(job.terms)),
        depth_(even_size(terms_, kDepth)),
        group_panels_(ceil_div(job.columns, width_)),
        panels_(group_panels_ * job.groups.size) {}

  void run() const {
    int64_t panels =
        even_size(panels_, std::max<int64_t>(kPackedBytes / (depth_ * width_ * sizeof(T)), 1));
    int64_t rows = even_size(rows_, kTaskRows * ceil_div(kDepth / 4, depth_ * panels));
    const auto tasks = [&] { return ceil_div(rows_, rows) * ceil_div(panels_, panels); };
    // Fewer rows repeat the packing, and fewer panels the reading of a.
    const int64_t threads = available_threads();
    while (threads > 1 && tasks() < 8 * threads &&
           (tasks() < 4 * threads || tasks() % threads != 0) &&
           rows * panels * width_ * terms_ > kTaskMultiplies) {
      if (panels > 1 && (rows <= 2 * kBlockRows || (panels > 4 && !job_.by_lanes))) {
        panels = ceil_div(panels, 2);
      } else if (rows > kBlockRows || (tasks() < threads && rows > kBlockRows / 8)) {
        rows = ceil_div(rows, 2);
      } else {
        break;
      }
    }
    const int64_t across = ceil_div(panels_, panels);
    parallel_for(tasks(), [&](int64_t task) {
      const auto piece = [](int64_t index, int64_t size, int64_t all) {
        return Range{index * size, std::min(all, (index + 1) * size)};
      };
      run_task(piece(task / across, rows, rows_), piece(task % across, panels, panels_));
    });
  }

 private:
  struct Panel {
    int64_t a, b, c;  // Where it starts in each array.
    int64_t columns;  // From there to the end of its group.
  };

  [[nodiscard]] Panel panel_at(int64_t index) const {
    const int64_t group = index / group_panels_;
    const int64_t column = index % group_panels_ * width_;
    return {group * job_.groups.a_step + (job_.by_lanes ? column : 0),
            group * job_.groups.other_step + column * job_.b_column_step,
            group * job_.columns + column, job_.columns - column};
  }

  void run_task(Range rows, Range panels) const {
    const auto multiply = job_.by_lanes ? kernels_.multiply_by_lanes : kernels_.multiply;
    std::array<int64_t, kDepth> a_terms, b_terms;
    std::array<int64_t, kBlockRows> a_rows, c_rows;
    for (int64_t term = 0; term < terms_; term += depth_) {
      const int64_t depth = std::min(depth_, terms_ - term);
      const Rows<T> packed{reinterpret_cast<T*>(packing_space()), depth * width_};
      fill_offsets(job_.terms, {term, term + depth}, a_terms.data(), b_terms.data());
      for (int64_t index = panels.start; index < panels.stop; ++index) {
        const Panel panel = panel_at(index);
        job_.pack({packed[index - panels.start], width_}, job_.b + panel.b, job_.b_column_step,
                  std::min(panel.columns, width_), b_terms.data(), depth);
      }
      for (int64_t row = rows.start; row < rows.stop; row += kBlockRows) {
        const int64_t height = std::min(kBlockRows, rows.stop - row);
        fill_offsets(job_.rows, {row, row + height}, a_rows.data(), c_rows.data());
        // A group at a time.
        for (int64_t index = panels.start; index < panels.stop;
             index = round_up(index + 1, group_panels_)) {
          const Panel panel = panel_at(index);
          multiply({height, std::min(panel.columns, (panels.stop - index) * width_), depth,
                    job_.a + panel.a, a_rows.data(), a_terms.data(), packed[index - panels.start],
                    width_, job_.c + panel.c, c_rows.data(),
                    job_.bias != nullptr ? job_.bias + panel.c : nullptr,
                    term > 0 || job_.accumulates});
        }
      }
    }
  }

  const ConvolutionKernels<T>& kernels_ = convolution_kernels<T>();
  int64_t width_;  // Of a panel.
  const Correlation<T>& job_;
  int64_t rows_, terms_;
  int64_t depth_;  // Terms at a time.
  int64_t group_panels_, panels_;
};

}  // namespace

void fill_offsets(const Axes& axes, Range turns, int64_t* in_a, int64_t* in_other) {
  const auto [outer, middle, inner] = axes;
  int64_t k = turns.start % inner.size;
  int64_t j = turns.start / inner.size % middle.size;
  int64_t i = turns.start / inner.size / middle.size;
  for (int64_t left = turns.stop - turns.start; left > 0; k = 0) {
    int64_t a = i * outer.a_step + j * middle.a_step + k * inner.a_step;
    int64_t other = i * outer.other_step + j * middle.other_step + k * inner.other_step;
    const int64_t count = std::min(inner.size - k, left);
    for (int64_t turn = 0; turn < count; ++turn, a += inner.a_step, other += inner.other_step) {
      *in_a++ = a;
      *in_other++ = other;
    }
    left -= count;
    if (++j < middle.size) continue;
    j = 0;
    ++i;
  }
}

template <class T>
void Correlation<T>::pack(Rows<T> panel, const T* first, int64_t column_step, int64_t width,
                          const int64_t* terms, int64_t count) {
  if (column_step == 1) {
    return convolution_kernels<T>().pack_rows(panel, first, {terms, terms + count}, width);
  }
  const GemmKernels<T>& kernels = gemm_kernels<T>();
  if (width < panel.stride) std::fill_n(panel.data, count * panel.stride, T{0});
  // By runs of terms that are evenly spaced.
  for (int64_t first_term = 0, run = 1; first_term < count; first_term += run) {
    const int64_t* const at = terms + first_term;
    const int64_t step = first_term + 1 < count ? at[1] - at[0] : 0;
    for (run = 1; first_term + run < count && at[run] - at[run - 1] == step;) ++run;
    const Rows<T> rows{panel[first_term], panel.stride};
    if (step == 1 && run >= 4) {
      kernels.transpose(rows, {first + at[0], column_step}, width, run);
    } else if (step == -1 && run >= 4) {
      kernels.transpose({rows[run - 1], -panel.stride}, {first + at[run - 1], column_step}, width,
                        run);
    } else {
      for (int64_t p = 0; p < run; ++p) {
        for (int64_t j = 0; j < width; ++j) rows[p][j] = first[at[p] + j * column_step];
      }
    }
  }
}

template <class T>
void correlate(const Correlation<T>& job) {
  Correlator<T>(job).run();
}

template <class T>
void correlate_by_runs(LocalDevice& device, Correlation<T>& job) {
  const int64_t channels = job.columns;
  const auto [lanes, widest] = std::pair(gemm_kernels<T>().lanes, gemm_kernels<T>().tile_columns);
  Axis& along = job.rows[2];
  const int64_t shortest = lanes / std::gcd(channels, lanes);  // It fills whole vectors.
  if (job.groups.size != 1 || (channels > 1 && !job.by_lanes) || channels >= widest ||
      along.a_step != channels || along.other_step != channels || along.size < shortest) {
    return;
  }
  int64_t run = shortest;
  while (2 * run * channels <= widest && 2 * run <= along.size) run *= 2;
  if (run == 1) return;

  // The weights and the bias, once for each pixel of a run.
  const auto repeated = [&](const T* values, const Shape& shape, const Shape& strides) {
    Scratch copies(device, dtype_of<T>(), concat(shape, {values != nullptr ? run : 0, channels}));
    copy(*copies, {&device, reinterpret_cast<std::byte*>(const_cast<T*>(values)), dtype_of<T>(),
                   copies->shape, strides});
    return copies;
  };
  const auto [outer, middle, inner] = job.terms;
  const Scratch weights =
      repeated(job.b, {outer.size, middle.size, inner.size},
               {outer.other_step, middle.other_step, inner.other_step, 0, job.b_column_step});
  const Scratch bias = repeated(job.bias, {}, {0, 1});

  for (; run >= shortest; run /= 2) {
    Correlation<T> runs = job;
    runs.b = weights->as<T>();
    runs.bias = bias->as<T>();
    for (int64_t i = 0; i < 3; ++i) runs.terms[i].other_step = weights->strides[i];
    runs.columns = run * channels;
    runs.rows[2] = {along.size / run, runs.columns, runs.columns};
    runs.b_column_step = 1;
    runs.by_lanes = true;
    if (runs.rows[2].size > 0) correlate(runs);
    job.a += runs.rows[2].size * runs.columns;
    job.c += runs.rows[2].size * runs.columns;
    along.size %= run;
  }
}

template struct Correlation<float>;
template struct Correlation<double>;
template void correlate(const Correlation<float>&);
template void correlate(const Correlation<double>&);
template void correlate_by_runs(LocalDevice&, Correlation<float>&);
template void correlate_by_runs(LocalDevice&, Correlation<double>&);

}  // namespace shardgrad::detail
