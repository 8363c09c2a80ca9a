// The sum of a matrix's aligned rows, which is what a bias's gradient is.
#include "backends/cuda/aligned.h"
#include "backends/cuda/common_case.h"
#include "backends/cuda/threads.h"

namespace shardgrad::detail::cuda {
namespace {

// A block reads a strip of columns that is a whole cache line or two wide, many rows at a time.
constexpr int kPacksAcross = 8, kStrip = kPacksAcross * kPack,
              kRowsAtOnce = kBlockThreads / kPacksAcross;
// Steps for one thread: few enough that a second launch would not pay; enough to be worth a partial
// result; and few enough to keep a sum's digits.
constexpr int64_t kStepsWithoutParts = 32, kFewestSteps = 8, kMostSteps = 512;
constexpr int64_t kEnoughBlocks = 1024;

// A block has one strip, and one of `parts` interleaved shares of the rows.
struct Strips {
  int64_t rows, columns, row_stride, count, parts;
  int64_t out_step, part_stride;
};

template <class Stored>
__global__ void __launch_bounds__(kBlockThreads)
    sum_rows(Floats out, Aligned<Stored> in, Strips strips) {
  __shared__ float of_threads[kRowsAtOnce][kStrip + 1];  // The extra one spreads them over banks.
  int64_t part = blockIdx.x;
  const int64_t strip = take_digit(part, strips.count) * kStrip;
  const int down = threadIdx.x / kPacksAcross;
  const int across = threadIdx.x % kPacksAcross * kPack;
  Pack<float> totals{};
#pragma unroll 4
  for (int64_t row = part * kRowsAtOnce + down; row < strips.rows;
       row += strips.parts * kRowsAtOnce) {
    const Pack<float> values =
        in.template load<float>(pack_at(row * strips.row_stride, strip + across, strips.columns));
    for_each_lane<float>([&](int i) { totals[i] += values[i]; });
  }
  for_each_lane<float>([&](int i) { of_threads[down][across + i] = totals[i]; });
  __syncthreads();
  const int64_t column = strip + threadIdx.x;
  if (threadIdx.x >= kStrip || column >= strips.columns) return;
  float total = 0;
  for (const auto& row : of_threads) total += row[threadIdx.x];
  out.store(part * strips.part_stride + column * strips.out_step, total);
}

// `out` is (parts, columns).
void sum_in_parts(const Strided& out, const Strided& in) {
  const Strips strips{in.shape[0],  in.shape[1],    in.strides[0], ceil_div(in.shape[1], kStrip),
                      out.shape[0], out.strides[1], out.strides[0]};
  with_stored_type(in.dtype, [&]<class Stored>(Stored) {
    run_threads(out, strips.count * strips.parts * kBlockThreads, sum_rows<Stored>, out, in,
                strips);
  });
}

}  // namespace

bool sum_aligned_rows(const Strided& out, const Strided& in) {
  const int64_t rows = in.shape[0];
  const int64_t columns = in.shape[1];
  if (rows < kRowsAtOnce || columns < kStrip / 2 || !is_aligned(in) ||
      !is_floating_point(out.dtype)) {
    return false;
  }
  const int64_t steps = ceil_div(rows, kRowsAtOnce);
  const int64_t parts = std::clamp(kEnoughBlocks / ceil_div(columns, kStrip),
                                   ceil_div(steps, kMostSteps), ceil_div(steps, kFewestSteps));
  const Strided row = out.broadcast_to({1, columns});
  if (steps <= kStepsWithoutParts || parts == 1) {
    sum_in_parts(row, in);
    return true;
  }
  const Scratch memory(*out.device, DType::float32, {parts, round_up(columns, kPack)});
  const Strided partial = memory->sliced(1, 0, columns);
  sum_in_parts(partial, in);
  if (!sum_aligned_rows(out, partial)) sum_in_parts(row, partial);
  return true;
}

}  // namespace shardgrad::detail::cuda
