// Layer norm and RMS norm, a row at a time.
#include "backends/api/row_scale.h"
#include "backends/api/staged.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/group_norm.h"
#include "backends/cpu/overflow.h"
#include "backends/cpu/simd/tables.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {
namespace {

constexpr auto kUnitRows = Staged::Layout::unit_rows;

template <class T>
T* row_of(const Strided& array, int64_t row) {
  return array.as<T>() + row * array.strides[0];
}

// For a row whose statistics, as the vector kernel found them, cannot be trusted.
template <class T>
void normalize_scaled(T* out, NormRow<T>& row, const T* bias, double eps) {
  const std::span<const T> x(row.x, row.width);
  T largest = 0;
  for (const T value : x) largest = std::max(largest, std::abs(value));
  const RowScale<T> scale(largest, x[0], eps);
  const auto average = [&](const auto& term) {
    double sum = 0;
    for (const T value : x) sum += term(value * scale.factor());
    return sum / row.width;
  };
  const T origin = scale.origin();
  const T mean = row.centered ? origin + average([&](T value) { return value - origin; }) : 0;
  const T rstd = scale.rstd(average([&](T value) { return (value - mean) * (value - mean); }));
  for (int64_t i = 0; i < row.width; ++i) {
    out[i] = (x[i] * scale.factor() - mean) * rstd;
    if (row.weight != nullptr) out[i] *= row.weight[i];
    if (bias != nullptr) out[i] += bias[i];
  }
  row.mean = mean / scale.factor();
  row.rstd = rstd * scale.factor();
}

template <class T>
void normalize_as(const Strided& out, const Normalization& norm, const Strided* bias, double eps) {
  const int64_t width = norm.x.shape[1];
  const Staged x = Staged::input(norm.x, dtype_of<T>(), kUnitRows);
  const Staged y = Staged::output(out, dtype_of<T>(), kUnitRows);
  const OptionalInput<T> gains(norm.weight);
  const OptionalInput<T> shifts(bias);
  const auto kernel = row_kernels<T>().normalize;
  parallel_ranges(norm.x.shape[0], grain_for(width), [&](int64_t begin, int64_t end) {
    const Rows<T> in{x->as<T>(), x->strides[0]}, to{y->as<T>(), y->strides[0]};
    const Rows<T> means{norm.mean.as<T>(), norm.mean.strides[0]},
        rstds{norm.rstd.as<T>(), norm.rstd.strides[0]};
    std::array<NormRow<T>, 16> rows;
    const auto most =
        std::clamp<int64_t>(kBlock / (width + 1), 1, rows.size());  // They stay in L1.
    for (; begin < end; begin += most) {
      const int64_t count = std::min(most, end - begin);
      for (int64_t i = 0; i < count; ++i)
        rows[i] = {in[begin + i], gains.data(), width, norm.centered};
      kernel({to[begin], to.stride}, std::span(rows).first(count), shifts.data(), eps);
      for (int64_t i = 0; i < count; ++i) {
        NormRow<T>& row = rows[i];
        const T offset = std::abs(row.mean);
        const bool is_far = offset > kFarFromZero && offset * row.rstd > kFarFromZero;
        if (width > 0 && (is_far || !is_moderate(row.rstd) || !is_moderate(1 + offset))) {
          normalize_scaled(to[begin + i], row, shifts.data(), eps);
        }
        *means[begin + i] = row.mean;
        *rstds[begin + i] = row.rstd;
      }
    }
  });
  y.write_back();
}

template <class T>
void normalize_backward_as(const Strided& x_grad, const Strided& weight_grad,
                           const Strided& bias_grad, const Normalization& norm,
                           const Strided& out_grad) {
  const int64_t rows = norm.x.shape[0];
  const int64_t width = norm.x.shape[1];
  const Staged x = Staged::input(norm.x, dtype_of<T>(), kUnitRows);
  const Staged dy = Staged::input(out_grad, dtype_of<T>(), kUnitRows);
  const Staged dx = Staged::output(x_grad, dtype_of<T>(), kUnitRows);
  const OptionalInput<T> gains(norm.weight);
  const Staged means = Staged::input(norm.mean, dtype_of<T>(), Staged::Layout::any);
  const Staged rstds = Staged::input(norm.rstd, dtype_of<T>(), Staged::Layout::any);
  // Each task sums the parameters' gradients over its own rows.
  const int64_t grain =
      std::clamp<int64_t>(grain_for(width), std::clamp<int64_t>(rows / 4, 1, 32), 256);
  const Shape partial_shape{ceil_div(rows, grain), width};
  const Scratch weight_sums(*x_grad.device, dtype_of<T>(), partial_shape);
  const Scratch bias_sums(*x_grad.device, dtype_of<T>(), partial_shape);
  const auto kernel = row_kernels<T>().normalize_backward;
  parallel_ranges(rows, grain, [&](int64_t begin, int64_t end) {
    T* weight_sum = row_of<T>(*weight_sums, begin / grain);
    T* bias_sum = row_of<T>(*bias_sums, begin / grain);
    std::fill_n(weight_sum, width, T{0});
    std::fill_n(bias_sum, width, T{0});
    for (int64_t i = begin; i < end; ++i) {
      const T mean = norm.centered ? *row_of<T>(*means, i) : 0;
      const T rstd = *row_of<T>(*rstds, i);
      NormRow<T> row{row_of<T>(*x, i), gains.data(), width, norm.centered, mean, rstd};
      T* grad = row_of<T>(*dx, i);
      const bool is_extreme = !is_moderate(rstd);
      if (is_extreme) {  // x - mean may overflow, so the kernel gets the row already normalised.
        for (int64_t j = 0; j < width; ++j) grad[j] = standardized(row.x[j], mean, rstd);
        row = {grad, gains.data(), width, norm.centered, 0, 1};
      }
      kernel(grad, weight_sum, bias_sum, row, row_of<T>(*dy, i));
      if (is_extreme) row_kernels<T>().scale(grad, rstd, width);
    }
  });
  dx.write_back();
  const auto add_up = [&](const Strided& total, const Strided& sums) {
    total.backend().reduce(total.broadcast_to({1, width}), Combine::sum,
                           {Formula::identity, dtype_of<T>(), {sums}}, partial_shape);
  };
  add_up(weight_grad, *weight_sums);
  add_up(bias_grad, *bias_sums);
}

// Such a row's rstd is so large that it would bring back what has underflowed in float.
bool has_tiny_row(const Normalization& norm) {
  for (int64_t i = 0; norm.rstd.dtype == DType::float32 && i < norm.x.shape[0]; ++i) {
    const float rstd = *row_of<float>(norm.rstd, i);
    if (rstd > 1 && !is_moderate(rstd)) return true;
  }
  return false;
}

}  // namespace

void CpuBackend::normalize(const Strided& out, const Strided* narrow, const Normalization& norm,
                           const Strided* bias, double eps) {
  if (norm.x.rank() == 4) return normalize_groups(out, norm, bias, eps);
  with_float_type(norm.rstd.dtype, [&]<class T>(T) { normalize_as<T>(out, norm, bias, eps); });
  if (narrow != nullptr) copy(*narrow, out);
}

void CpuBackend::normalize_backward(const Strided& x_grad, const Strided& weight_grad,
                                    const Strided& bias_grad, const Normalization& norm,
                                    const Strided& out_grad) {
  if (norm.x.rank() == 4)
    return normalize_groups_backward(x_grad, weight_grad, bias_grad, norm, out_grad);
  if (norm.x.shape[1] == 0) return;
  with_wide_enough_type(has_tiny_row(norm) ? DType::float64 : norm.rstd.dtype, [&]<class T>(T) {
    normalize_backward_as<T>(x_grad, weight_grad, bias_grad, norm, out_grad);
  });
}

}  // namespace shardgrad::detail
