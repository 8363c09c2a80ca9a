#pragma once

#include <algorithm>

#include "backends/cpu/correlation.h"
#include "backends/cpu/windows.h"

namespace shardgrad::detail {

/// Cuts a batch into parts of a few images, or of a few rows of one.
class Bands {
 public:
  static constexpr int64_t kBandElements =
      48 << 10;  // With its padded copy, a band should stay in the cache.
  static constexpr int64_t kFewestBandPixels = 192, kFewestBands = 8;

  /// The images are the result's. Unless `wanted`, or if they are few, one band has them all.
  Bands(const Shape& images, int64_t elements_per_pixel, int64_t reach, bool wanted)
      : shape_(images), images_(images[0]), rows_(images[2]) {
    const int64_t pixels = std::max(kBandElements / elements_per_pixel, kFewestBandPixels);
    if (!wanted) return;
    // The rows that windows reach beyond a band are read twice.
    rows_ = even_size(rows_, std::max({pixels / images[3], 4 * (reach - 1), int64_t{1}}));
    images_ = std::clamp<int64_t>(pixels / (images[2] * images[3]), 1, images_);
    if (count() < kFewestBands) *this = Bands(images, 1, 1, false);
  }

  [[nodiscard]] int64_t count() const { return ceil_div(shape_[0], images_) * per_image(); }
  [[nodiscard]] Strided images_of(const Strided& array, int64_t band) const {
    const int64_t first = band / per_image() * images_;
    return array.sliced(0, {first, std::min(shape_[0], first + images_)});
  }
  [[nodiscard]] Strided of(const Strided& array, int64_t band) const {
    return images_of(array, band).sliced(2, rows_of(band));
  }
  [[nodiscard]] Slide of(Slide down, int64_t band) const {
    const Range rows = rows_of(band);
    down.origin += rows.start * down.stride;
    down.windows = rows.stop - rows.start;
    return down;
  }

 private:
  [[nodiscard]] int64_t per_image() const { return ceil_div(shape_[2], rows_); }
  [[nodiscard]] Range rows_of(int64_t band) const {
    const int64_t first = band % per_image() * rows_;
    return {first, std::min(shape_[2], first + rows_)};
  }

  Shape shape_;
  int64_t images_, rows_;  // In a band.
};

}  // namespace shardgrad::detail
