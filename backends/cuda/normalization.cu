// Layer norm and RMS norm of any dtype, width and strides, with a team for each row.
#include "backends/api/row_scale.h"
#include "backends/cuda/common_case.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/threads.h"

namespace shardgrad::detail::cuda {
namespace {

// A matrix, or a row that stands for every row, or nothing.
class Rows {
 public:
  Rows(const Strided* array) {
    if (array == nullptr) return;
    array_ = *array;
    stride_ = array->rank() == 2 ? array->strides[0] : 0;
    step_ = array->strides[-1];
  }

  template <class T>
  [[nodiscard]] __device__ Pack<T> load(int64_t row, int64_t first, int count) const {
    return array_.load<T>(Run{row * stride_ + first * step_, step_, count});
  }
  template <class T>
  [[nodiscard]] __device__ Pack<T> load_or(T absent, int64_t first, int count) const {
    return array_.exists() ? load<T>(0, first, count) : pack_of(absent);
  }
  template <class T>
  __device__ void store(int64_t row, int64_t first, int count, const Pack<T>& pack) const {
    array_.store<T>(Run{row * stride_ + first * step_, step_, count}, pack);
  }

 private:
  Floats array_;
  int64_t stride_ = 0, step_ = 0;
};

template <class T>
struct Norm {
  explicit Norm(const Normalization& norm)
      : x(&norm.x),
        weight(norm.weight),
        means(operand<T>(norm.mean)),
        rstds(operand<T>(norm.rstd)),
        mean_step(norm.mean.strides[0]),
        rstd_step(norm.rstd.strides[0]),
        rows(norm.x.shape[0]),
        width(norm.x.shape[1]),
        team(Team::size_for(ceil_div(width, kPackSize<T>))),
        centered(norm.centered) {}

  Rows x, weight;
  T *means, *rstds;
  int64_t mean_step, rstd_step, rows, width;
  int team;
  bool centered;
  Padding<3> padding{};
};

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    normalize_rows(Rows out, Norm<T> norm, Rows bias, T eps) {
  const Team team(norm.team, norm.rows);
  const int64_t row = team.task;
  const auto input = [&](int64_t first, int count) {
    return norm.x.template load<T>(row, first, count);
  };
  const auto fold = [&](Combine how, const auto& term) {
    return team.fold<T>(how, norm.width, [&](int64_t first, int count) {
      Pack<T> x = input(first, count);
      for_each_lane<T>([&](int i) { x[i] = term(x[i]); });
      return x;
    });
  };
  const RowScale<T> scale(fold(Combine::max, [](T x) { return std::abs(x); }),
                          norm.width > 0 ? input(0, 1)[0] : 0, eps);
  const T factor = scale.factor();
  const auto from_origin = [&](T x) { return x * factor - scale.origin(); };
  const T mean = norm.centered ? scale.origin() + fold(Combine::sum, from_origin) / norm.width : 0;
  const auto squared = [&](T x) { return (x * factor - mean) * (x * factor - mean); };
  const T rstd = scale.rstd(fold(Combine::sum, squared) / norm.width);
  team.for_each_pack<T>(norm.width, [&](int64_t first, int count) {
    Pack<T> x = input(first, count);
    const Pack<T> gains = norm.weight.load_or(T{1}, first, count);
    const Pack<T> shifts = bias.load_or(T{0}, first, count);
    for_each_lane<T>([&](int i) { x[i] = (x[i] * factor - mean) * rstd * gains[i] + shifts[i]; });
    out.store<T>(row, first, count, x);
  });
  if (!team.active || team.member != 0) return;
  norm.means[row * norm.mean_step] = mean / factor;
  norm.rstds[row * norm.rstd_step] = rstd * factor;
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    normalize_rows_backward(Rows x_grad, Norm<T> norm, Rows out_grad) {
  const Team team(norm.team, norm.rows);
  const int64_t row = team.task;
  const T mean = norm.centered ? norm.means[row * norm.mean_step] : 0;
  const T rstd = norm.rstds[row * norm.rstd_step];
  // The gradient of the normalised row, and that row itself.
  const auto load = [&](Pack<T>& grad, Pack<T>& unit, int64_t first, int count) {
    grad = out_grad.load<T>(row, first, count);
    unit = norm.x.template load<T>(row, first, count);
    const Pack<T> gains = norm.weight.load_or(T{1}, first, count);
    for_each_lane<T>([&](int i) {
      grad[i] *= gains[i];
      unit[i] = standardized(unit[i], mean, rstd);
    });
  };
  Pack<T> grad;
  Pack<T> unit;
  T shift = 0;
  T slope = 0;
  team.for_each_pack<T>(norm.width, [&](int64_t first, int count) {
    load(grad, unit, first, count);
    for_each_lane<T>([&](int i) {
      if (i >= count) return;
      shift += grad[i];
      slope += grad[i] * unit[i];
    });
  });
  shift = norm.centered ? team.combine(Combine::sum, shift) / norm.width : 0;
  slope = team.combine(Combine::sum, slope) / norm.width;
  team.for_each_pack<T>(norm.width, [&](int64_t first, int count) {
    load(grad, unit, first, count);
    for_each_lane<T>([&](int i) { grad[i] = (grad[i] - shift - unit[i] * slope) * rstd; });
    x_grad.store<T>(row, first, count, grad);
  });
}

}  // namespace

void CudaBackend::normalize(const Strided& out, const Strided* narrow, const Normalization& norm,
                            const Strided* bias, double eps) {
  if (normalize_aligned(out, narrow, norm, bias, eps)) return;
  with_float_type(norm.rstd.dtype, [&]<class T>(T) {
    const Norm<T> rows(norm);
    run_threads(out, rows.rows * rows.team, normalize_rows<T>, &out, rows, bias, eps);
  });
  if (narrow != nullptr) copy(*narrow, out);
}

void CudaBackend::normalize_backward(const Strided& x_grad, const Strided& weight_grad,
                                     const Strided& bias_grad, const Normalization& norm,
                                     const Strided& out_grad) {
  const Shape& shape = norm.x.shape;
  if (shape[1] == 0) return;
  if (normalize_aligned_backward(x_grad, weight_grad, bias_grad, norm, out_grad)) return;
  with_float_type(norm.rstd.dtype, [&]<class T>(T) {
    const Norm<T> rows(norm);
    run_threads(x_grad, rows.rows * rows.team, normalize_rows_backward<T>, &x_grad, rows,
                &out_grad);
  });
  const Strided mean = norm.mean.viewed({shape[0], 1});
  const Strided rstd = norm.rstd.viewed({shape[0], 1});
  // That formula is (a - c) * b * d, which here is the normalised x times the output's gradient.
  reduce(weight_grad.broadcast_to({1, shape[1]}), Combine::sum,
         {Formula::softmax_backward,
          rstd.dtype,
          {norm.x, rstd, norm.centered ? Term(mean) : Term(Scalar(0)), out_grad}},
         shape);
  reduce(bias_grad.broadcast_to({1, shape[1]}), Combine::sum,
         {Formula::identity, rstd.dtype, {out_grad}}, shape);
}

}  // namespace shardgrad::detail::cuda
