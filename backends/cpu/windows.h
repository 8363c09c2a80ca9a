// Where a sliding window meets an image, for convolution and pooling.
#pragma once

#include <algorithm>

#include "backends/api/kernel_args.h"

namespace shardgrad::detail {

/// The i in [0, count) for which first + i * step is in [0, size). It may be empty, or reversed.
inline Range steps_inside(int64_t first, int64_t step, int64_t count, int64_t size) {
  const auto steps_to = [&](int64_t limit) {
    return step == 1 ? limit - first : ceil_div(limit - first, step);
  };
  return {first >= 0 ? 0 : steps_to(0), first + (count - 1) * step < size ? count : steps_to(size)};
}

/// Pixels are numbered through the whole batch, as they lie in channels-last arrays.
struct SlidingWindow {
  Window window;
  Pair image, output;  // Their heights and widths.

  /// Adjacent output pixels, and the image pixels that a tap of their windows sees, which are
  /// `window.stride[1]` apart.
  struct Run {
    int64_t tap, output_pixel, image_pixel, length;
    int64_t taps = 1;  // It covers the next taps too, which see the next pixels.
  };

  [[nodiscard]] int64_t taps() const { return window.kernel[0] * window.kernel[1]; }
  [[nodiscard]] int64_t image_pixels() const { return image[0] * image[1]; }
  [[nodiscard]] int64_t output_pixels() const { return output[0] * output[1]; }

  /// Covers every tap of these output pixels: by `inside(run)`, or in the padding by
  /// `outside(run)`, whose image pixel means nothing. If `joined`, which needs a dilation of 1,
  /// runs have a whole row of taps; one that is partly inside goes to `outside`, and then that part
  /// to `inside`.
  template <class Inside, class Outside>
  void for_each_run(Range pixels, bool joined, const Inside& inside, const Outside& outside) const {
    const int64_t taps = joined ? window.kernel[1] : 1;
    for (int64_t pixel = pixels.start; pixel < pixels.stop;) {
      const int64_t column = pixel % output[1];
      const int64_t row = pixel / output[1] % output[0];
      const int64_t first_row = pixel / output_pixels() * image[0];
      const int64_t length = std::min(output[1] - column, pixels.stop - pixel);
      for (int64_t i = 0, tap = 0; i < window.kernel[0]; ++i) {
        const int64_t y = row * window.stride[0] - window.padding[0] + i * window.dilation[0];
        for (int64_t j = 0; j < window.kernel[1]; j += taps, tap += taps) {
          const int64_t x = column * window.stride[1] - window.padding[1] + j * window.dilation[1];
          const Run run{tap, pixel, (first_row + y) * image[1] + x, length, taps};
          y < 0 || y >= image[0] ? outside(run) : cut_at_edges(run, x, inside, outside);
        }
      }
      pixel += length;
    }
  }

  template <class Inside>
  void for_each_run(Range pixels, const Inside& inside) const {
    for_each_run(pixels, false, inside, [](const Run&) {});
  }

  // The run starts in column x of the image.
  template <class Inside, class Outside>
  void cut_at_edges(const Run& run, int64_t x, const Inside& inside, const Outside& outside) const {
    const int64_t step = window.stride[1];
    const auto part = [&](int64_t begin, int64_t end, Range taps) {
      return Run{run.tap + taps.start, run.output_pixel + begin,
                 run.image_pixel + begin * step + taps.start, end - begin, taps.stop - taps.start};
    };
    const auto edge = [&](int64_t begin, int64_t end) {
      if (begin < end) outside(part(begin, end, {0, run.taps}));
      for (int64_t i = begin; i < end && run.taps > 1; ++i) {
        const Range seen = steps_inside(x + i * step, 1, run.taps, image[1]);
        if (seen.start < seen.stop) inside(part(i, i + 1, seen));
      }
    };
    const auto [start, stop] = steps_inside(x, step, run.length, image[1] - run.taps + 1);
    if (start >= stop) return edge(0, run.length);
    edge(0, start);
    inside(part(start, stop, {0, run.taps}));
    edge(stop, run.length);
  }
};

}  // namespace shardgrad::detail
