#pragma once

#include <algorithm>
#include <vector>

#include "backends/cpu/correlation.h"
#include "backends/cpu/windows.h"

namespace shardgrad::detail {

/// Some pixels of a result's images, and their windows: down, and across.
struct Region {
  Strided out;
  std::array<Slide, 2> slides;

  [[nodiscard]] Region part(int64_t side, Range range) const {
    Region part{out.sliced(2 + side, range), slides};
    part.slides[side].origin += range.start * slides[side].stride;
    part.slides[side].windows = range.stop - range.start;
    return part;
  }
  /// The windows that read no padding of the images `in`. It may be empty, or reversed.
  [[nodiscard]] Range inside(const Strided& in, int64_t side) const {
    const Slide& slide = slides[side];
    const int64_t starts = in.shape[2 + side] - (slide.taps - 1) * slide.dilation;
    return steps_inside(slide.origin, slide.stride, slide.windows, starts);
  }
  [[nodiscard]] bool is_mostly_inside(const Strided& in) const {
    return std::ranges::all_of(Pair{0, 1}, [&](int64_t side) {
      const auto [start, stop] = inside(in, side);
      return stop - start > slides[side].windows - slides[side].windows / 8;
    });
  }
  /// These two cover it, if it is mostly inside.
  [[nodiscard]] Region middle(const Strided& in) const {
    return part(0, inside(in, 0)).part(1, inside(in, 1));
  }
  [[nodiscard]] std::vector<Region> borders(const Strided& in) const {
    const Range rows = inside(in, 0), columns = inside(in, 1);
    const Region belt = part(0, rows);
    return {part(0, {0, rows.start}), belt.part(1, {0, columns.start}),
            belt.part(1, {columns.stop, slides[1].windows}),
            part(0, {rows.stop, slides[0].windows})};
  }
};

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
