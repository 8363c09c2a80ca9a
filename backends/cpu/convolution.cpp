// A convolution and each of its gradients, as a Correlation over padded images.
#include <bit>
#include <numeric>

#include "backends/api/staged.h"
#include "backends/cpu/bands.h"
#include "backends/cpu/correlation.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/overflow.h"
#include "backends/cpu/thread_pool.h"
#include "backends/cpu/windows.h"

namespace shardgrad::detail {
namespace {

using Result = Convolution::Result;
constexpr auto kChannelsLast = Staged::Layout::channels_last;

constexpr int64_t kFewChannels = 16, kFewWeights = 1 << 16;
constexpr int64_t kMostParts = 16, kMostPartialElements = 1 << 19;

// Along one side, the pixels `first`, `first` + stride, and so on are all read by the same taps. So
// their gradient is a convolution of y's with those taps, backwards and with a stride of 1.
struct Phase {
  Phase(const Window& window, size_t side, int64_t first, int64_t size) {
    const int64_t stride = window.stride[side];
    const int64_t dilation = window.dilation[side];
    const int64_t common = std::gcd(stride, dilation);
    const auto distance = [&](int64_t tap) {
      return first + window.padding[side] - tap * dilation;
    };
    last_tap = window.kernel[side] - 1;
    while (last_tap >= 0 && distance(last_tap) % stride != 0) --last_tap;
    tap_step = stride / common;
    slide = {distance(last_tap) / stride, ceil_div(size - first, stride), 1,
             last_tap < 0 ? 0 : last_tap / tap_step + 1, dilation / common};
  }

  int64_t last_tap, tap_step;
  Slide slide;
};

template <class T>
class Convolver {
 public:
  explicit Convolver(const Convolution& job)
      : job_(job),
        channels_(job.weight.shape[1]),
        filters_(job.weight.shape[0] / job.groups),
        is_depthwise_(job.groups > 1 && channels_ == 1 && filters_ == 1) {}

  void compute_y() const {
    const Staged weight = Staged::input(job_.weight, kType, Staged::Layout::any);
    const Staged y = Staged::output(job_.y, kType, kChannelsLast);
    const OptionalInput<T> bias(job_.bias);
    const Shape& w = weight->strides;
    slide_over(job_.x, *y, {slide(0), slide(1)},
               {.b = weight->as<T>(),
                .bias = bias.data(),
                .terms = {{{channels_, 0, w[1]}, {taps(0), 0, w[2]}, {taps(1), 0, w[3]}}},
                .columns = filters_,
                .b_column_step = w[0],
                .groups = {job_.groups, 0, filters_ * w[0]}});
    y.write_back();
  }

  void compute_x() const {
    const Staged weight = Staged::input(job_.weight, kType, Staged::Layout::any);
    const Staged x = Staged::output(job_.x, kType, kChannelsLast);
    // A lone window has no stride to keep to, and with a long one each pixel meets just its own
    // tap.
    Window window = job_.window;
    for (int64_t side = 0; side < 2; ++side) {
      if (job_.y.shape[2 + side] == 1)
        window.stride[side] = x->shape[2 + side] + 2 * window.padding[side];
    }
    const auto [down, across] = window.stride;
    const bool has_phases = std::min(down, x->shape[2]) * std::min(across, x->shape[3]) > 1;
    const Staged y = has_phases ? Staged::input(job_.y, kType, kChannelsLast)
                                : Staged(job_.y);  // Once for them all.
    const Shape& w = weight->strides;
    for (int64_t i = 0; i < std::min(down, x->shape[2]); ++i) {
      for (int64_t j = 0; j < std::min(across, x->shape[3]); ++j) {
        const Phase rows(window, 0, i, x->shape[2]);
        const Phase columns(window, 1, j, x->shape[3]);
        const Strided out =
            x->sliced(2, i, rows.slide.windows, down).sliced(3, j, columns.slide.windows, across);
        if (rows.slide.taps == 0 || columns.slide.taps == 0) {
          fill(out, 0);
          continue;
        }
        slide_over(*y, out, {rows.slide, columns.slide},
                   {.b = weight->as<T>() + rows.last_tap * w[2] + columns.last_tap * w[3],
                    .terms = {{{filters_, 0, w[0]},
                               {rows.slide.taps, 0, -rows.tap_step * w[2]},
                               {columns.slide.taps, 0, -columns.tap_step * w[3]}}},
                    .columns = channels_,
                    .b_column_step = w[1],
                    .groups = {job_.groups, 0, filters_ * w[0]}});
      }
    }
    x.write_back();
  }

  // A long sum with few results, so each task sums over bands of its own.
  void compute_weight() const {
    const Strided filters_last = job_.weight.permuted({1, 2, 3, 0});
    const int64_t most = std::min(kMostParts, kMostPartialElements / filters_last.numel());
    const Bands bands = bands_of(job_.y, job_.x, slide(0), most >= Bands::kFewestBands);
    const int64_t parts = std::bit_floor<uint64_t>(std::clamp<int64_t>(most, 1, bands.count()));
    const Scratch sums(*job_.y.device, kType, concat({parts}, filters_last.shape));
    const Shape& w = sums->strides;
    parallel_for(parts, [&](int64_t part) {
      const int64_t first = bands.count() * part / parts;
      for (int64_t band = first; band < bands.count() * (part + 1) / parts; ++band) {
        const Strided given = bands.of(job_.y, band);
        const Staged y = Staged::input(given, kType, Staged::Layout::any);  // Packing turns it.
        const Windows x(bands.images_of(job_.x, band), kType, {bands.of(slide(0), band), slide(1)},
                        is_depthwise_);
        correlate(by_lanes_if_depthwise(
            {.a = elements_of(x),
             .b = y->as<T>(),
             .c = sums->as<T>() + part * w[0],
             .rows = {{{channels_, x.channel_step, w[1]},
                       {taps(0), x.tap_steps[0], w[2]},
                       {taps(1), x.tap_steps[1], w[3]}}},
             .terms = pixels_of(x, *y),
             .columns = filters_,
             .b_column_step = y->strides[1],
             .groups = {job_.groups, channels_ * x.channel_step, filters_ * y->strides[1]},
             .accumulates = band > first}));
      }
    });
    const Strided total = sums->sliced(0, 0, 1);
    for (int64_t part = 1; part < parts; ++part) {
      total.backend().map(total, {Formula::add, kType, {total, sums->sliced(0, part, 1)}});
    }
    copy(filters_last, total.viewed(filters_last.shape));
  }

 private:
  static constexpr DType kType = dtype_of<T>();

  [[nodiscard]] int64_t taps(size_t side) const { return job_.window.kernel[side]; }
  static const T* elements_of(const Windows& windows) {
    return reinterpret_cast<const T*>(windows.data);
  }

  [[nodiscard]] Slide slide(size_t side) const {
    const Window& window = job_.window;
    return {-window.padding[side], job_.y.shape[2 + side], window.stride[side], taps(side),
            window.dilation[side]};
  }

  static Bands bands_of(const Strided& out, const Strided& in, const Slide& down, bool wanted) {
    const int64_t per_pixel = std::max(out.shape[1], in.numel() / (out.numel() / out.shape[1]));
    return {out.shape, per_pixel, (down.taps - 1) * down.dilation / down.stride + 1, wanted};
  }

  static Axes pixels_of(const Windows& in, const Strided& other) {
    return {{{other.shape[0], in.image_step, other.strides[0]},
             {other.shape[2], in.window_steps[0], other.strides[2]},
             {other.shape[3], in.window_steps[1], other.strides[3]}}};
  }

  // Makes `out` from the windows of `in`. `weights` has all that does not depend on those two. With
  // little work for each pixel, the time goes on reading them, so that is done by bands.
  void slide_over(const Strided& in, const Strided& out, const std::array<Slide, 2>& slides,
                  const Correlation<T>& weights) const {
    const bool is_light =
        (std::min(channels_, filters_) < kFewChannels || taps(0) * taps(1) == 1) &&
        job_.weight.numel() <= kFewWeights;
    const Bands bands = bands_of(out, in, slides[0], is_light);
    parallel_for(bands.count(), [&](int64_t band) {
      const Windows windows(bands.images_of(in, band), kType,
                            {bands.of(slides[0], band), slides[1]}, is_depthwise_);
      const Strided part = bands.of(out, band);
      Correlation<T> product = weights;
      product.a = elements_of(windows);
      product.c = part.as<T>();
      product.rows = pixels_of(windows, part);
      product.terms[0].a_step = windows.channel_step;
      product.groups.a_step = product.terms[0].size * windows.channel_step;
      for (size_t side = 0; side < 2; ++side)
        product.terms[1 + side].a_step = windows.tap_steps[side];
      if (suits_pixel_lanes(product)) return correlate_by_pixel_lanes(product);
      if (!correlate_by_winograd(*out.device, product)) correlate(by_lanes_if_depthwise(product));
    });
  }

  // One filter on one channel, as in a blur, would fill one lane. So vectors run along the pixels.
  static constexpr int64_t kPixelLanes = 16;
  static bool suits_pixel_lanes(const Correlation<T>& product) {
    const Axis& along = product.rows[2];
    return product.columns == 1 && product.groups.size == 1 && along.size >= kPixelLanes &&
           along.a_step == 1 && along.other_step == 1;
  }
  static void correlate_by_pixel_lanes(Correlation<T> product) {
    const int64_t runs = product.rows[2].size / kPixelLanes;
    std::array<T, kPixelLanes> bias{};
    if (product.bias != nullptr) bias.fill(*product.bias);
    Correlation<T> whole = product;
    whole.bias = bias.data();
    whole.rows[2] = {runs, kPixelLanes, kPixelLanes};
    whole.columns = kPixelLanes;
    whole.b_column_step = 0;
    whole.by_lanes = true;
    correlate(whole);

    product.rows[2].size -= runs * kPixelLanes;
    if (product.rows[2].size == 0) return;
    product.a += runs * kPixelLanes;
    product.c += runs * kPixelLanes;
    correlate(product);
  }

  // With one channel and one filter to a group, vectors run across the groups instead.
  [[nodiscard]] Correlation<T> by_lanes_if_depthwise(Correlation<T> product) const {
    if (!is_depthwise_) return product;
    product.columns = std::exchange(product.groups.size, 1);
    product.b_column_step = product.groups.other_step;
    product.by_lanes = true;
    return product;
  }

  const Convolution& job_;
  int64_t channels_, filters_;  // Of one group.
  bool is_depthwise_;
};

}  // namespace

void CpuBackend::convolve(const Convolution& convolution) {
  const auto& [result, x, weight, y, bias, window, groups] = convolution;
  const Strided& out = result == Result::x ? x : (result == Result::y ? y : weight);
  if (out.numel() == 0) return;
  if (x.numel() == 0 || weight.numel() == 0 || y.numel() == 0) {
    if (result != Result::y || bias == nullptr) return fill(out, 0);
    return copy(out.permuted({0, 2, 3, 1}), *bias);
  }
  with_wide_enough_type(out.dtype, [&]<class T>(T) {
    const Convolver<T> convolver(convolution);
    switch (convolution.result) {
      case Result::x: return convolver.compute_x();
      case Result::weight: return convolver.compute_weight();
      case Result::y: return convolver.compute_y();
    }
  });
}

}  // namespace shardgrad::detail
