#include <shardgrad/ops/images.h>

#include "ops/lookup.h"

namespace shardgrad {

using namespace detail;

namespace {

// Along one side of the image, the two pixels around each point.
struct Neighbours {
  Neighbours(const Tensor& coordinate, int64_t size, const GridOptions& options) {
    const double middle = static_cast<double>(size - 1) / 2;
    Tensor at = multiply_add(coordinate, options.align_corners ? middle : middle + 0.5, middle);
    // Far outside, a point reads only zeros, and an infinite one would make NaN of them.
    at = options.border ? clamp(at, 0, size - 1) : clamp(at, -2, size + 1);
    const Tensor below = floor(at.detach());
    const Tensor past = at - below;
    weights = {1 - past, past};
    pixels[0] = below.to(DType::int64);
    pixels[1] = pixels[0] + 1;
    for (size_t i = 0; i < 2; ++i) inside[i] = (pixels[i] >= 0) & (pixels[i] < size);
  }

  std::array<Tensor, 2> pixels, inside, weights;
};

}  // namespace

Tensor grid_sample(const Tensor& x, const Tensor& grid, const GridOptions& options) {
  const OpScope scope("grid_sample");
  require_floats(x);
  require_floats(grid);
  if (x.dim() != 4 || grid.dim() != 4 || grid.size(0) != x.size(0) || grid.size(3) != 2 ||
      x.size(2) == 0 || x.size(3) == 0) {
    fail<ValueError>(
        "needs images (batch, channels, height, width) and a grid (batch, height, width, 2), but "
        "got {} and {}",
        x.shape(), grid.shape());
  }
  const Tensor points = widened(uploaded_for(x, grid));
  const Neighbours columns(select(points, 3, 0), x.size(3), options);
  const Neighbours rows(select(points, 3, 1), x.size(2), options);
  // Channels-last, so that an index picks a whole pixel.
  const Tensor table = transpose(flatten(widened(x), 2), 1, 2).contiguous();
  const Lookup lookup{.dim = 1, .span = 2, .index_at = 0, .skipped = -1};
  Tensor total;
  for (size_t i = 0; i < 2; ++i) {
    for (size_t j = 0; j < 2; ++j) {
      const Tensor index = where(rows.inside[i] & columns.inside[j],
                                 multiply_add(rows.pixels[i], x.size(3), columns.pixels[j]), -1);
      const Tensor weight = unsqueeze(rows.weights[i] * columns.weights[j], 3);
      const Tensor pixels = lookup.pick(table, index);
      total = total.defined() ? multiply_add(pixels, weight, total) : pixels * weight;
    }
  }
  return permute(total, {0, 3, 1, 2}).to(reduced_type(x.dtype()));
}

}  // namespace shardgrad
