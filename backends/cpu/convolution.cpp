// Convolution on channels-last arrays. The patches of a few output pixels are laid out as the rows
// of a matrix that fits in the cache, which turns each of the three results into matrix products.
#include "backends/api/staged.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/overflow.h"
#include "backends/cpu/thread_pool.h"
#include "backends/cpu/windows.h"

namespace shardgrad::detail {
namespace {

using Result = Convolution::Result;
using Run = SlidingWindow::Run;

constexpr int64_t kPatchElements = 32768;
constexpr int64_t kLargestTile = 480;
constexpr int64_t kManyFilters = 64, kManyWeights = 32768, kFewPixels = 1024;
constexpr int64_t kMostPartialSums = 16;
constexpr int64_t kMostPartialElements = int64_t{1} << 22;

// x and y are channels-last. The weight is (taps, channels of a group, filters), so that a group's
// columns are the matrix that multiplies its patches.
template <class T>
class Convolver {
 public:
  Convolver(const Convolution& convolution, T* x, T* y)
      : device_(*convolution.y.device),
        slide_{convolution.window,
               {convolution.x.shape[2], convolution.x.shape[3]},
               {convolution.y.shape[2], convolution.y.shape[3]}},
        x_{x, convolution.x.shape[1]},
        y_{y, convolution.y.shape[1]},
        images_(convolution.x.shape[0]),
        groups_(convolution.groups),
        channels_(x_.stride / groups_),
        filters_(y_.stride / groups_),
        patch_(slide_.taps() * channels_),
        pixels_(images_ * slide_.output_pixels()),
        shares_products_(std::is_same_v<T, float> && filters_ >= kManyFilters &&
                         patch_ * filters_ >= kManyWeights && pixels_ <= kFewPixels),
        tile_(shares_products_
                  ? kLargestTile
                  : std::clamp<int64_t>(kPatchElements / patch_ / 48 * 48, 96, kLargestTile)) {}

  void compute_y(const T* weight, const T* bias) const {
    parallel_ranges(pixels_, grain(tile_, pixels_), [&](int64_t begin, int64_t end) {
      const Block space = patch_space();
      for_each_tile({begin, end}, [&](Range tile) {
        if (is_depthwise()) return depthwise_y(tile, weight, bias);
        for (int64_t group = 0; group < groups_; ++group) {
          multiply<T>({tile.stop - tile.start,
                       filters_,
                       patch_,
                       read_patches(space, tile, group),
                       weights_of(weight, group),
                       outputs_of(tile.start, group),
                       {bias == nullptr ? nullptr : bias + group * filters_, 0}});
        }
      });
    });
  }

  // Windows overlap, so a task has whole images to itself.
  void compute_x(const T* weight) const {
    const int64_t pixels = slide_.output_pixels();
    const int64_t each = grain(ceil_div(tile_, pixels), images_);
    parallel_ranges(images_, each, [&](int64_t begin, int64_t end) {
      std::fill(x_[begin * slide_.image_pixels()], x_[end * slide_.image_pixels()], T{0});
      const Block space = patch_space();
      for_each_tile({begin * pixels, end * pixels}, [&](Range tile) {
        if (is_depthwise()) return depthwise_x(tile, weight);
        const Rows<T> patches{reinterpret_cast<T*>(space.data()), patch_};
        for (int64_t group = 0; group < groups_; ++group) {
          multiply<T>({tile.stop - tile.start, patch_, filters_, as_matrix(tile.start, group),
                       weights_of(weight, group).transposed(), patches});
          add_patches(patches, tile, group);
        }
      });
    });
  }

  // Each task sums over its own pixels, and then their sums are added in order.
  void compute_weight(T* weight) const {
    const int64_t size = patch_ * y_.stride;
    const int64_t most = std::clamp<int64_t>(kMostPartialElements / size, 2, kMostPartialSums);
    const int64_t each = grain(std::max(tile_, ceil_div(pixels_, most)), pixels_);
    const int64_t others = ceil_div(pixels_, each) - 1;
    const Scratch memory(device_, dtype_of<T>(), {others, size});
    const Rows<T> partial{memory->as<T>(), size};
    parallel_ranges(pixels_, each, [&](int64_t begin, int64_t end) {
      T* sum = begin == 0 ? weight : partial[begin / each - 1];
      std::fill_n(sum, size, T{0});
      const Block space = patch_space();
      for_each_tile({begin, end}, [&](Range tile) {
        if (is_depthwise()) return depthwise_weight(tile, sum);
        for (int64_t group = 0; group < groups_; ++group) {
          const Rows<T> columns{sum + group * filters_, y_.stride};
          multiply<T>({patch_, filters_, tile.stop - tile.start,
                       read_patches(space, tile, group).transposed(), as_matrix(tile.start, group),
                       columns, columns});
        }
      });
    });
    parallel_ranges(others > 0 ? size : 0, grain_for(others), [&](int64_t begin, int64_t end) {
      add_rows({weight + begin, 0}, {partial.data + begin, size}, others, end - begin);
    });
  }

 private:
  // Many weights and few pixels make poor tasks. One task then has all, and leaves the threads to
  // its products, which must be far more work than laying out the patches.
  [[nodiscard]] int64_t grain(int64_t usual, int64_t all) const {
    return shares_products_ ? all : usual;
  }

  void add_rows(Rows<T> to, Rows<const T> from, int64_t rows, int64_t width) const {
    kernels_.combine_rows[static_cast<size_t>(Combine::sum)](to, from, rows, width);
  }

  template <class Function>
  void for_each_tile(Range pixels, const Function& function) const {
    const int64_t count = pixels.stop - pixels.start;
    const int64_t size = ceil_div(count, ceil_div(count, tile_));
    for (int64_t begin = pixels.start; begin < pixels.stop; begin += size) {
      function(Range{begin, std::min(pixels.stop, begin + size)});
    }
  }

  [[nodiscard]] Block patch_space() const {
    const int64_t rows = std::min(tile_, pixels_);
    return {device_, is_depthwise() ? 0 : rows * patch_ * element_size(dtype_of<T>())};
  }

  [[nodiscard]] Matrix<T> weights_of(const T* weight, int64_t group) const {
    return {weight + group * filters_, y_.stride, 1};
  }
  [[nodiscard]] Rows<T> outputs_of(int64_t pixel, int64_t group) const {
    return {y_[pixel] + group * filters_, y_.stride};
  }
  [[nodiscard]] Matrix<T> as_matrix(int64_t pixel, int64_t group) const {
    return {outputs_of(pixel, group).data, y_.stride, 1};
  }
  [[nodiscard]] Rows<T> inputs_of(const Run& run, int64_t group) const {
    return {x_[run.image_pixel] + group * channels_, x_.stride * slide_.window.stride[1]};
  }
  [[nodiscard]] Rows<T> part_of(Rows<T> patches, Range pixels, const Run& run) const {
    return {patches[run.output_pixel - pixels.start] + run.tap * channels_, patch_};
  }

  [[nodiscard]] Matrix<T> read_patches(const Block& space, Range pixels, int64_t group) const {
    const Rows<T> patches{reinterpret_cast<T*>(space.data()), patch_};
    // Few channels make short copies, unless those of a row of taps lie together.
    const bool joined = channels_ < 16 && groups_ == 1 && slide_.window.dilation[1] == 1;
    slide_.for_each_run(
        pixels, joined,
        [&](const Run& run) {
          kernels_.copy_rows(part_of(patches, pixels, run), inputs_of(run, group), run.length,
                             run.taps * channels_);
        },
        [&](const Run& run) {
          const Rows<T> padding = part_of(patches, pixels, run);
          const int64_t width = run.taps * channels_;
          kernels_.fill(padding[0], 0, width);
          if (run.length == 1) return;
          kernels_.copy_rows({padding[1], patch_}, {padding[0], 0}, run.length - 1, width);
        });
    return {patches.data, patch_, 1};
  }

  void add_patches(Rows<T> patches, Range pixels, int64_t group) const {
    slide_.for_each_run(pixels, [&](const Run& run) {
      add_rows(inputs_of(run, group), part_of(patches, pixels, run), run.length, channels_);
    });
  }

  // With one channel and one filter to a group, vectors run across the groups instead.
  [[nodiscard]] bool is_depthwise() const { return channels_ == 1 && filters_ == 1 && groups_ > 1; }

  void depthwise_y(Range pixels, const T* weight, const T* bias) const {
    if (bias == nullptr) {
      std::fill(y_[pixels.start], y_[pixels.stop], T{0});
    } else {
      kernels_.copy_rows(outputs_of(pixels.start, 0), {bias, 0}, pixels.stop - pixels.start,
                         groups_);
    }
    slide_.for_each_run(pixels, [&](const Run& run) {
      row_kernels<T>().add_products(outputs_of(run.output_pixel, 0), inputs_of(run, 0),
                                    {weight + run.tap * groups_, 0}, run.length, groups_);
    });
  }

  void depthwise_x(Range pixels, const T* weight) const {
    slide_.for_each_run(pixels, [&](const Run& run) {
      row_kernels<T>().add_products(inputs_of(run, 0), outputs_of(run.output_pixel, 0),
                                    {weight + run.tap * groups_, 0}, run.length, groups_);
    });
  }

  void depthwise_weight(Range pixels, T* weight) const {
    slide_.for_each_run(pixels, [&](const Run& run) {
      row_kernels<T>().add_products({weight + run.tap * groups_, 0}, inputs_of(run, 0),
                                    outputs_of(run.output_pixel, 0), run.length, groups_);
    });
  }

  const FormulaKernels<T>& kernels_ = formula_kernels<T>();
  LocalDevice& device_;
  SlidingWindow slide_;
  Rows<T> x_, y_;  // A row for each pixel.
  int64_t images_, groups_;
  int64_t channels_, filters_;  // Of one group.
  int64_t patch_;               // Elements in a patch.
  int64_t pixels_;              // Of all the outputs.
  bool shares_products_;
  int64_t tile_;  // Pixels at a time.
};

template <class T>
void convolve_as(const Convolution& convolution) {
  const auto stage = [&](const Strided& array, Result role, Staged::Layout layout) {
    return convolution.result == role ? Staged::output(array, dtype_of<T>(), layout)
                                      : Staged::input(array, dtype_of<T>(), layout);
  };
  const Strided filters_last = convolution.weight.permuted({2, 3, 1, 0});
  const Staged weight = stage(filters_last, Result::weight, Staged::Layout::row_major);
  const Staged x = stage(convolution.x, Result::x, Staged::Layout::channels_last);
  const Staged y = stage(convolution.y, Result::y, Staged::Layout::channels_last);
  const Convolver<T> convolver(convolution, x->as<T>(), y->as<T>());
  switch (convolution.result) {
    case Result::x: convolver.compute_x(weight->as<T>()); return x.write_back();
    case Result::weight: convolver.compute_weight(weight->as<T>()); return weight.write_back();
    case Result::y:
      convolver.compute_y(weight->as<T>(), OptionalInput<T>(convolution.bias).data());
      return y.write_back();
  }
}

}  // namespace

void CpuBackend::convolve(const Convolution& convolution) {
  const auto& [result, x, weight, y, bias, window, groups] = convolution;
  const Strided& out = result == Result::x ? x : (result == Result::y ? y : weight);
  if (out.numel() == 0) return;
  if (x.numel() == 0 || weight.numel() == 0 || y.numel() == 0) {
    if (result != Result::y || bias == nullptr) return fill(out, 0);
    return copy(out.permuted({0, 2, 3, 1}), *bias);
  }
  with_wide_enough_type(out.dtype, [&]<class T>(T) { convolve_as<T>(convolution); });
}

}  // namespace shardgrad::detail
