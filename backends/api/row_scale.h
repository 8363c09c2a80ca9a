// How layer norm and RMS norm keep the squares of a huge or tiny row in range: they multiply the
// row by a power of two, which is exact.
#pragma once

#include "backends/api/lane.h"

namespace shardgrad::detail {

/// Whether squares of this size, and long sums of them, are far inside T's range.
template <class T>
SHARDGRAD_ANYWHERE bool is_moderate(T size) {
  constexpr auto kLimit = static_cast<T>(sizeof(T) == 4 ? 0x1p44 : 0x1p400);
  return size < kLimit && size > 1 / kLimit;
}

/// Past this the rounding error of a float's mean could pass for a spread.
inline constexpr float kFarFromZero = 1024;

template <class T>
class RowScale {
 public:
  /// `largest` is the row's largest magnitude.
  SHARDGRAD_ANYWHERE RowScale(T largest, T first, T eps) : eps_(eps) {
    constexpr auto kStep = static_cast<T>(sizeof(T) == 4 ? 0x1p78 : 0x1p600);
    const T size = std::fmax(largest, std::sqrt(eps));
    if (!is_moderate(size)) factor_ = size > 1 ? 1 / kStep : kStep;
    if (factor_ != 1 || size > kFarFromZero) origin_ = first * factor_;
  }

  [[nodiscard]] SHARDGRAD_ANYWHERE T factor() const { return factor_; }
  /// What to measure the scaled values from while summing them, so that equal ones have no spread.
  [[nodiscard]] SHARDGRAD_ANYWHERE T origin() const { return origin_; }
  /// The scaled row's rstd, from its variance. Scaled, eps alone might underflow.
  [[nodiscard]] SHARDGRAD_ANYWHERE T rstd(T variance) const {
    return variance == 0 ? 1 / std::sqrt(eps_) / factor_
                         : 1 / std::sqrt(variance + eps_ * factor_ * factor_);
  }

 private:
  T eps_, factor_ = 1, origin_ = 0;
};

/// (x - mean) * rstd, by halves, since the difference alone may overflow.
template <class T>
SHARDGRAD_ANYWHERE T standardized(T x, T mean, T rstd) {
  return (x / 2 - mean / 2) * rstd * 2;
}

}  // namespace shardgrad::detail
