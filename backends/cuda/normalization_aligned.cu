// Layer norm and RMS norm of usual widths. A team holds a row in registers, and so reads it once.
#include "backends/api/backend.h"
#include "backends/api/staged.h"
#include "backends/cuda/aligned.h"
#include "backends/cuda/common_case.h"
#include "backends/cuda/held_rows.h"
#include "backends/cuda/threads.h"

namespace shardgrad::detail::cuda {
namespace {

// The packs that a thread holds. The more, the fewer threads fit on a multiprocessor.
constexpr int kFewPacks = 2, kManyPacks = 4;
constexpr int64_t kWidestRow = int64_t{kBlockThreads} * kManyPacks * kPack;
// Backward has about as many threads as a GPU runs at once, since each team leaves a row of sums.
constexpr int64_t kBackwardThreads = int64_t{1} << 16, kFewestRows = 4;

// A matrix, or a row that stands for every row, or nothing.
template <class Stored>
struct Matrix {
  Matrix(const Strided* array) {
    if (array == nullptr) return;
    elements = *array;
    stride = array->rank() == 2 ? array->strides[0] : 0;
  }

  Aligned<Stored> elements;
  int64_t stride = 0;
};

struct Norm {
  Norm(const Normalization& norm, const Strided* gains)
      : weight(gains),
        means(operand<float>(norm.mean)),
        rstds(operand<float>(norm.rstd)),
        rows(norm.x.shape[0]),
        width(static_cast<int>(norm.x.shape[1])),
        packs(width <= kBlockThreads * kFewPacks * kPack ? kFewPacks : kManyPacks),
        team(static_cast<int>(std::bit_ceil<uint64_t>(ceil_div(width, int64_t{packs} * kPack)))),
        centered(norm.centered) {}

  Matrix<float> weight;
  float *means, *rstds;
  int64_t rows;
  int width, packs, team;
  bool centered;
  Padding<3> padding{};
};

// One thread's share of a row. What lies past the row's end loads as zero.
template <int kPacks>
class Share {
 public:
  using Values = std::array<Pack<float>, kPacks>;

  __device__ Share(const Team& team, int width)
      : first_(team.member * kPack), step_(team.size * kPack), width_(width) {}

  template <class Stored>
  [[nodiscard]] __device__ Pack<float> load(const Matrix<Stored>& from, int64_t row, int p) const {
    return from.elements.template load<float>(
        pack_at(row * from.stride, first_ + p * step_, width_));
  }
  [[nodiscard]] __device__ Pack<float> load_or(float absent, const Matrix<float>& from,
                                               int p) const {
    return from.elements.exists() ? load(from, 0, p) : pack_of(absent);
  }
  template <class Stored>
  __device__ void store(const Matrix<Stored>& to, int64_t row, int p,
                        const Pack<float>& pack) const {
    to.elements.template store<float>(pack_at(row * to.stride, first_ + p * step_, width_), pack);
  }
  [[nodiscard]] __device__ bool holds(int p, int i) const {
    return first_ + p * step_ + i < width_;
  }

  // Calls `use(p)` for each pack, unrolled, so that they stay in registers.
  template <int P = 0, class Use>
  __device__ void for_each(const Use& use) const {
    if constexpr (P < kPacks) {
      use(P);
      for_each<P + 1>(use);
    }
  }

 private:
  int first_, step_, width_;
};

template <class X, class Y, class Half, int kPacks>
__global__ void __launch_bounds__(kBlockThreads)
    normalize_held_rows(Matrix<Y> out, Matrix<Half> narrow, Matrix<X> in, Norm norm,
                        Matrix<float> bias, float eps) {
  const Team team(norm.team, norm.rows);
  const Share<kPacks> share(team, team.active ? norm.width : 0);
  const int64_t row = team.task;
  typename Share<kPacks>::Values x;
  share.for_each([&](int p) { x[p] = share.load(in, row, p); });
  const float first = in.elements.template load<float>(pack_at(row * in.stride, 0, 1))[0];
  const RowStatistics found =
      standardize_row(team, share, x, first, norm.width, eps, norm.centered);
  share.for_each([&](int p) {
    const Pack<float> gains = share.load_or(1, norm.weight, p);
    const Pack<float> shifts = share.load_or(0, bias, p);
    for_each_lane<float>([&](int i) { x[p][i] = x[p][i] * gains[i] + shifts[i]; });
    share.store(out, row, p, x[p]);
    if (narrow.elements.exists()) share.store(narrow, row, p, x[p]);
  });
  if (!team.active || team.member != 0) return;
  norm.means[row] = found.mean;
  norm.rstds[row] = found.rstd;
}

// A team takes every `teams`-th row, and leaves their sums for the weight and the bias.
template <class X, class Y, int kPacks>
__global__ void __launch_bounds__(kBlockThreads)
    normalize_held_rows_backward(Matrix<X> x_grad, Matrix<float> weight_sums,
                                 Matrix<float> bias_sums, Matrix<X> in, Norm norm,
                                 Matrix<Y> out_grad, int64_t teams) {
  const Team team(norm.team, teams);
  typename Share<kPacks>::Values weight_sum{}, bias_sum{};
  for (int64_t first = 0; first < norm.rows; first += teams) {
    const bool has_row = team.active && first + team.task < norm.rows;
    const int64_t row = has_row ? first + team.task : 0;
    const Share<kPacks> share(team, has_row ? norm.width : 0);
    typename Share<kPacks>::Values grad, x;
    share.for_each([&](int p) {
      grad[p] = share.load(out_grad, row, p);
      x[p] = share.load(in, row, p);
    });
    standardize_row_backward(
        team, share, grad, x, [&](int p) { return share.load_or(1, norm.weight, p); },
        {norm.centered ? norm.means[row] : 0, norm.rstds[row]}, norm.width, norm.centered,
        weight_sum, bias_sum);
    share.for_each([&](int p) { share.store(x_grad, row, p, grad[p]); });
  }
  const Share<kPacks> share(team, team.active ? norm.width : 0);
  share.for_each([&](int p) {
    share.store(weight_sums, team.task, p, weight_sum[p]);
    share.store(bias_sums, team.task, p, bias_sum[p]);
  });
}

// A weight or a bias as aligned float32, or none.
std::optional<Staged> aligned_row(const Strided* row) {
  if (row == nullptr) return std::nullopt;
  if (row->dtype == DType::float32 && is_aligned(*row)) return Staged(*row);
  return Staged::input(*row, {DType::float32, row->shape});
}

const Strided* or_null(const std::optional<Staged>& row) { return row ? &**row : nullptr; }

// `y` is the result or its gradient.
bool suits(const Normalization& norm, const Strided& y) {
  return norm.x.numel() > 0 && norm.x.shape[1] <= kWidestRow && is_aligned(norm.x) &&
         is_aligned(y) && (y.dtype == norm.x.dtype || y.dtype == DType::float32) &&
         norm.mean.is_contiguous() && norm.rstd.is_contiguous();
}

// Calls `use(X{}, Y{}, packs)`, where the last is an integral_constant.
template <class Use>
void with_types(const Strided& x, const Strided& y, int packs, const Use& use) {
  const auto with_packs = [&](auto x_type, auto y_type) {
    if (packs == kFewPacks) return use(x_type, y_type, std::integral_constant<int, kFewPacks>());
    use(x_type, y_type, std::integral_constant<int, kManyPacks>());
  };
  with_stored_type(x.dtype, [&]<class X>(X) {
    return y.dtype == x.dtype ? with_packs(X{}, X{}) : with_packs(X{}, float{});
  });
}

}  // namespace

bool normalize_aligned(const Strided& out, const Strided* narrow, const Normalization& norm,
                       const Strided* bias, double eps) {
  if (!suits(norm, out)) return false;
  if (narrow != nullptr &&
      (!is_aligned(*narrow) || (is_half(norm.x.dtype) && narrow->dtype != norm.x.dtype))) {
    return false;
  }
  const auto gains = aligned_row(norm.weight);
  const auto shifts = aligned_row(bias);
  const Norm rows(norm, or_null(gains));
  with_types(norm.x, out, rows.packs, [&]<class X, class Y, class Packs>(X, Y, Packs) {
    const auto run = [&]<class Half>(Half) {
      run_threads(out, rows.rows * rows.team, normalize_held_rows<X, Y, Half, Packs::value>, &out,
                  narrow, &norm.x, rows, or_null(shifts), eps);
    };
    if constexpr (std::is_same_v<X, float>) {
      narrow != nullptr && narrow->dtype == DType::float16 ? run(__half{}) : run(__nv_bfloat16{});
    } else {
      run(X{});
    }
  });
  return true;
}

bool normalize_aligned_backward(const Strided& x_grad, const Strided& weight_grad,
                                const Strided& bias_grad, const Normalization& norm,
                                const Strided& out_grad) {
  if (!suits(norm, out_grad) || !is_aligned(x_grad) || x_grad.dtype != norm.x.dtype) return false;
  const auto gains = aligned_row(norm.weight);
  const Norm rows(norm, or_null(gains));
  const int64_t teams = std::min(ceil_div(rows.rows, kFewestRows), kBackwardThreads / rows.team);
  const Scratch memory(*x_grad.device, DType::float32, {2 * teams, round_up(rows.width, kPack)});
  const Strided weight_sums = memory->box({0, 0}, {teams, rows.width});
  const Strided bias_sums = memory->box({teams, 0}, {teams, rows.width});
  with_types(norm.x, out_grad, rows.packs, [&]<class X, class Y, class Packs>(X, Y, Packs) {
    run_threads(x_grad, teams * rows.team, normalize_held_rows_backward<X, Y, Packs::value>,
                &x_grad, &weight_sums, &bias_sums, &norm.x, rows, &out_grad, teams);
  });
  const auto add_up = [&](const Strided& total, const Strided& sums) {
    total.backend().reduce(total.broadcast_to({1, rows.width}), Combine::sum,
                           {Formula::identity, DType::float32, {sums}}, sums.shape);
  };
  add_up(weight_grad, weight_sums);
  add_up(bias_grad, bias_sums);
  return true;
}

}  // namespace shardgrad::detail::cuda
