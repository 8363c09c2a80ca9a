// The arithmetic of layer norm and RMS norm, on a row that a team holds in registers. NVRTC
// compiles this too.
//
// `share` is a thread's part of the row: `for_each(use)` calls `use(p)` for each of its packs, and
// `holds(p, i)` says whether a place is within the row. Other places hold zeros.
#pragma once

#include "backends/api/row_scale.h"
#include "backends/cuda/team.h"

namespace shardgrad::detail::cuda {

struct RowStatistics {
  float mean, rstd;
};

/// Replaces x with (x - mean) * rstd. `first` is the row's first element.
template <class Share, class Values>
__device__ RowStatistics standardize_row(const Team& team, const Share& share, Values& x,
                                         float first, int width, float eps, bool centered) {
  float largest = 0;
  share.for_each([&](int p) {
    for_each_lane<float>([&](int i) { largest = std::fmax(largest, std::abs(x[p][i])); });
  });
  const RowScale<float> scale(team.combine(Combine::max, largest), first, eps);
  float sum = 0;
  share.for_each([&](int p) {
    for_each_lane<float>([&](int i) {
      x[p][i] *= scale.factor();
      if (share.holds(p, i)) sum += x[p][i] - scale.origin();
    });
  });
  const float mean = centered ? scale.origin() + team.combine(Combine::sum, sum) / width : 0;
  float squares = 0;
  share.for_each([&](int p) {
    for_each_lane<float>([&](int i) {
      x[p][i] -= mean;
      if (share.holds(p, i)) squares += x[p][i] * x[p][i];
    });
  });
  const float rstd = scale.rstd(team.combine(Combine::sum, squares) / width);
  share.for_each([&](int p) { for_each_lane<float>([&](int i) { x[p][i] *= rstd; }); });
  return {mean / scale.factor(), rstd * scale.factor()};
}

/// Replaces `grad`, the result's gradient, with x's, and adds the row's terms to the two sums.
template <class Share, class Values, class GainsOf>
__device__ void standardize_row_backward(const Team& team, const Share& share, Values& grad,
                                         const Values& x, const GainsOf& gains_of,
                                         RowStatistics row, int width, bool centered,
                                         Values& weight_sum, Values& bias_sum) {
  Values unit;  // The standardised row.
  float shift = 0;
  float slope = 0;
  share.for_each([&](int p) {
    const Pack<float> gains = gains_of(p);
    for_each_lane<float>([&](int i) {
      unit[p][i] = share.holds(p, i) ? standardized(x[p][i], row.mean, row.rstd) : 0;
      weight_sum[p][i] += grad[p][i] * unit[p][i];
      bias_sum[p][i] += grad[p][i];
      grad[p][i] *= gains[i];
      shift += grad[p][i];
      slope += grad[p][i] * unit[p][i];
    });
  });
  shift = centered ? team.combine(Combine::sum, shift) / width : 0;
  slope = team.combine(Combine::sum, slope) / width;
  share.for_each([&](int p) {
    for_each_lane<float>(
        [&](int i) { grad[p][i] = (grad[p][i] - shift - unit[p][i] * slope) * row.rstd; });
  });
}

}  // namespace shardgrad::detail::cuda
