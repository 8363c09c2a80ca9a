#pragma once

#include "backends/api/backend.h"
#include "backends/api/cpu_settings.h"
#include "backends/api/staged.h"

namespace shardgrad::detail {

/// A matrix that a few rows are multiplied by at each step of a loop. The CPU's product packs its
/// second factor into narrow panels at every call, which for few rows costs as much as the sums. So
/// this cuts the matrix into such panels once, and multiplies by them as a batch.
class StepWeights {
 public:
  /// `weights` is (..., in, out), and must outlive this.
  StepWeights(const Strided& weights, int64_t steps, int64_t rows)
      : packs_(weights.backend().is_host() && steps > 4 &&
               (rows > 3 || panel_columns(weights.dtype) >= kWidePanel)),
        panel_(packs_ ? panel_columns(weights.dtype) : 1),
        packed_(packs_ ? weights.shape[-1] / panel_ * panel_ : 0),
        panels_(*weights.device, weights.dtype, in_panels(weights).shape),
        last_columns_(after_panels(weights)),
        rest_(Staged::input(last_columns_, weights.dtype,
                            packs_ ? Staged::Layout::row_major : Staged::Layout::any)) {
    if (packed_ > 0) copy(*panels_, in_panels(weights));
  }

  /// Adds x, which is (rows, in), times the weights to `out`, which is (..., rows, out).
  void add_product(const Strided& out, const Strided& x) const {
    if (packed_ > 0) add(in_panels(out), x, *panels_);
    if (packed_ < out.shape[-1]) add(after_panels(out), x, *rest_);
  }

 private:
  static constexpr int64_t kWidePanel = 64;  // Even one row of it keeps the multipliers busy.

  static void add(const Strided& out, const Strided& x, const Strided& weights) {
    const Shape shape = concat(sub_shape(out.shape, 0, out.rank() - 2), x.shape);
    out.backend().gemm(out, x.broadcast_to(shape), weights, &out);
  }

  // (..., rows, columns) as (..., panels, rows, columns of one).
  [[nodiscard]] Strided in_panels(const Strided& array) const {
    const int64_t lead = array.rank() - 2;
    return {array.device, array.data, array.dtype,
            concat(sub_shape(array.shape, 0, lead), {packed_ / panel_, array.shape[-2], panel_}),
            concat(sub_shape(array.strides, 0, lead),
                   {panel_ * array.strides[-1], array.strides[-2], array.strides[-1]})};
  }
  [[nodiscard]] Strided after_panels(const Strided& array) const {
    return array.sliced(array.rank() - 1, packed_, array.shape[-1] - packed_);
  }

  bool packs_;
  int64_t panel_, packed_;  // Columns: of one panel, and of all.
  Scratch panels_;
  Strided last_columns_;
  Staged rest_;
};

}  // namespace shardgrad::detail
