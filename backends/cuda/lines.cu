// Kernels along the last dimension: scan, argsort, softmax and its statistics.
#include "backends/api/reduction.h"
#include "backends/api/staged.h"
#include "backends/cuda/aligned.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/softmax.h"

namespace shardgrad::detail::cuda {
namespace {

// The lines along the last dimension of an output and an input. A 0-d array is one short line.
struct Lines {
  Lines(const Strided& out, const Strided& in)
      : starts(Loop(in.shape, {&out, &in}, 1, last_dim(in.shape))),
        length(in.rank() == 0 ? 1 : in.shape[-1]),
        out_step(length == 1 ? 1 : out.strides[-1]),
        in_step(length == 1 ? 1 : in.strides[-1]) {}

  Walk starts;
  int64_t length, out_step, in_step;
};

// Each member combines its own stretch of the line, and goes over it again once it knows what
// precedes.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    scan_lines(Array out, Array in, Lines lines, int team_size, Combine combine) {
  __shared__ T of_members[kBlockThreads];
  const Team team(team_size, lines.starts.count());
  const Loop::Offsets start = lines.starts.offsets(team.task);
  const int64_t stretch = ceil_div(lines.length, team.size);
  const int64_t begin = team.member * stretch;
  const int64_t end = team.active ? std::min(begin + stretch, lines.length) : 0;
  T total = identity_of<T>(combine);
  for (int64_t i = begin; i < end; ++i) {
    total = combined(combine, total, in.load<T>(start[1] + i * lines.in_step));
  }
  of_members[threadIdx.x] = total;
  __syncthreads();
  total = identity_of<T>(combine);
  for (int back = team.member; back > 0; --back) {
    total = combined(combine, total, of_members[threadIdx.x - back]);
  }
  for (int64_t i = begin; i < end; ++i) {
    total = combined(combine, total, in.load<T>(start[1] + i * lines.in_step));
    out.store(start[0] + i * lines.out_step, total);
  }
}

// One pass of a merge sort. `from` orders each run of `width` elements (null, at first), and each
// thread finds its element's place in the run twice as long by a search in the other half.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    merge_runs(int64_t* to, const int64_t* from, Array keys, Lines lines, int64_t width,
               bool descending) {
  int64_t line = thread_number();
  const int64_t position = take_digit(line, lines.length);
  if (line >= lines.starts.count()) return;
  const Loop::Offsets start = lines.starts.offsets(line);
  const auto index_at = [&](int64_t i) { return from == nullptr ? i : from[start[0] + i]; };
  const auto key_of = [&](int64_t index) { return keys.load<T>(start[1] + index * lines.in_step); };
  const auto less = [](Lane<T> a, Lane<T> b) { return a < b || (b.is_nan() && !a.is_nan()); };
  const int64_t index = index_at(position);
  const T key = key_of(index);
  const int64_t own = position & -width;
  const int64_t other = own ^ width;
  int64_t low = other;
  for (int64_t high = std::min(other + width, lines.length); low < high;) {
    const int64_t middle = low + (high - low) / 2;
    const T rival = key_of(index_at(middle));
    // A tie goes to the earlier run, which makes the sort stable.
    const bool precedes =
        less(rival, key) ? !descending : (less(key, rival) ? descending : other < own);
    if (precedes) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  to[start[0] + std::min(own, other) + (position - own) + (low - other)] = index;
}

template <class T, class Elements>
__global__ void __launch_bounds__(kBlockThreads)
    softmax_lines(Elements out, Elements in, Lines lines, int team_size, bool logarithm) {
  const Team team(team_size, lines.starts.count());
  const Loop::Offsets start = lines.starts.offsets(team.task);
  const auto input = [&](int64_t first, int count) {
    return in.template load<T>(Run{start[1] + first * lines.in_step, lines.in_step, count});
  };
  const SoftmaxRow<T> row(team, lines.length, input);
  const T log_sum = std::log(row.sum);
  team.for_each_pack<T>(lines.length, [&](int64_t first, int count) {
    Pack<T> pack = input(first, count);
    for_each_lane<T>([&](int i) {
      pack[i] = logarithm ? pack[i] - row.largest - log_sum : row.probability(pack[i]);
    });
    out.template store<T>(Run{start[0] + first * lines.out_step, lines.out_step, count}, pack);
  });
}

// One pass: each thread rescales its sum whenever it meets a larger value.
template <class Elements>
__global__ void __launch_bounds__(kBlockThreads)
    summarize_lines(float* peaks, float* sums, Elements in, Lines lines, int team_size) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  const Team team(team_size, lines.starts.count());
  const Loop::Offsets start = lines.starts.offsets(team.task);
  float peak = identity_of<float>(Combine::max);
  float shift = kLowest;  // The peak, but finite, so that masked values give 0 and not NaN.
  float sum = 0;
  team.for_each_pack<float>(lines.length, [&](int64_t first, int count) {
    const Pack<float> pack =
        in.template load<float>(Run{start[1] + first * lines.in_step, lines.in_step, count});
    for_each_lane<float>([&](int i) {
      if (i < count) peak = combined(Combine::max, peak, pack[i]);
    });
    if (peak > shift) {
      sum *= std::exp(shift - peak);
      shift = peak;
    }
    float part = 0;
    for_each_lane<float>([&](int i) {
      if (i < count) part += std::exp(pack[i] - shift);
    });
    sum += part;
  });
  peak = team.combine(Combine::max, peak);
  sum = team.combine(Combine::sum, sum * std::exp(shift - peak));
  if (!team.active || team.member != 0) return;
  peaks[start[0]] = peak;
  sums[start[0]] = sum;
}

}  // namespace

void CudaBackend::scan(const Strided& out, const Strided& in, Combine combine) {
  if (in.numel() == 0) return;
  const Lines lines(out, in);
  const int team = Team::size_for(lines.length / 4);
  const bool real = is_floating_point(in.dtype) || is_floating_point(out.dtype);
  run_threads(out, lines.starts.count() * team, real ? scan_lines<double> : scan_lines<int64_t>,
              out, in, lines, team, combine);
}

void CudaBackend::argsort(const Strided& out, const Strided& in, bool descending) {
  if (out.numel() == 0) return;
  if (in.rank() == 0 || in.shape[-1] == 1) return fill(out, 0);
  if (out.shape[-1] < in.shape[-1]) {
    const Scratch whole(*out.device, DType::int64, in.shape);
    argsort(*whole, in, descending);
    return copy(out, whole->sliced(in.rank() - 1, 0, out.shape[-1]));
  }
  const Staged order = Staged::output(out, DType::int64, Staged::Layout::row_major);
  const Scratch spare(*out.device, DType::int64, out.shape);
  const Lines lines(*spare, in);
  const int64_t* from = nullptr;
  int64_t width = 1;
  // The passes take turns with the two arrays, so that the last one writes the result.
  for (int left = std::bit_width(static_cast<uint64_t>(lines.length - 1)); left > 0; --left) {
    auto* to = operand<int64_t>(left % 2 == 1 ? *order : *spare);
    if (from != nullptr) note_operand(spare->bytes());
    with_compute_type(in.dtype, [&]<class T>(T) {
      run_threads(out, in.numel(), merge_runs<T>, to, from, in, lines, width, descending);
    });
    from = to;
    width *= 2;
  }
  order.write_back();
}

void CudaBackend::softmax(const Strided& out, const Strided& in, bool logarithm) {
  if (in.numel() == 0) return;
  const Staged real =
      Staged::input(in, is_floating_point(in.dtype) ? in.dtype : out.dtype, Staged::Layout::any);
  const Lines lines(out, *real);
  const auto run = [&]<class T, class Elements>(T, Elements) {
    const int team = Team::size_for(ceil_div(lines.length, kPackSize<T>));
    run_threads(out, lines.starts.count() * team, softmax_lines<T, Elements>, out, *real, lines,
                team, logarithm);
  };
  if (out.dtype == in.dtype && is_aligned(out) && is_aligned(in)) {
    return with_stored_type(in.dtype,
                            [&]<class Stored>(Stored) { run(float{}, Aligned<Stored>()); });
  }
  with_float_type(promote(in.dtype, out.dtype), [&]<class T>(T) { run(T{}, Floats()); });
}

void CudaBackend::softmax_statistics(const Strided& peak, const Strided& sum, const Strided& in) {
  // A team would read a strided line one element to a cache line.
  if (in.numel() == 0 || in.strides[-1] != 1 || peak.dtype != DType::float32 ||
      peak.strides != sum.strides) {
    return softmax_statistics_by_reductions(peak, sum, in);
  }
  const Lines lines(peak, in);
  const int team = Team::size_for(ceil_div(lines.length, kPack));
  const auto run = [&]<class Elements>(Elements) {
    run_threads(in, lines.starts.count() * team, summarize_lines<Elements>, operand<float>(peak),
                operand<float>(sum), in, lines, team);
  };
  if (!is_aligned(in)) return run(Floats());
  with_stored_type(in.dtype, [&]<class Stored>(Stored) { run(Aligned<Stored>()); });
}

}  // namespace shardgrad::detail::cuda
