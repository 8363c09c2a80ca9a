#pragma once

#include "backends/api/backend.h"

namespace shardgrad::detail {

/// A matrix that a few rows are multiplied by at each step of a loop. The CPU's product packs its
/// second factor into narrow panels at every call, which for few rows costs as much as the sums. So
/// this cuts the matrix into such panels once, and multiplies by them as a batch.
class StepWeights {
 public:
  /// `weights` is (..., in, out), and must outlive this.
  StepWeights(const Strided& weights, int64_t steps, int64_t rows)
      : packed_(weights.backend().is_host() && steps > 4 && rows > 3
                    ? weights.shape[-1] / kPanel * kPanel
                    : 0),
        panels_(*weights.device, weights.dtype, in_panels(weights).shape),
        rest_(after_panels(weights)) {
    if (packed_ > 0) copy(*panels_, in_panels(weights));
  }

  /// Adds x, which is (rows, in), times the weights to `out`, which is (..., rows, out).
  void add_product(const Strided& out, const Strided& x) const {
    add(in_panels(out), x, *panels_);
    add(after_panels(out), x, rest_);
  }

 private:
  static constexpr int64_t kPanel = 16;

  static void add(const Strided& out, const Strided& x, const Strided& weights) {
    if (out.numel() == 0) return;
    const Shape shape = concat(sub_shape(out.shape, 0, out.rank() - 2), x.shape);
    out.backend().gemm(out, x.broadcast_to(shape), weights, &out);
  }

  // (..., rows, columns) as (..., panels, rows, kPanel).
  [[nodiscard]] Strided in_panels(const Strided& array) const {
    const int64_t lead = array.rank() - 2;
    return {array.device, array.data, array.dtype,
            concat(sub_shape(array.shape, 0, lead), {packed_ / kPanel, array.shape[-2], kPanel}),
            concat(sub_shape(array.strides, 0, lead),
                   {kPanel * array.strides[-1], array.strides[-2], array.strides[-1]})};
  }
  [[nodiscard]] Strided after_panels(const Strided& array) const {
    return array.sliced(array.rank() - 1, packed_, array.shape[-1] - packed_);
  }

  int64_t packed_;  // Columns.
  Scratch panels_;
  Strided rest_;
};

}  // namespace shardgrad::detail
