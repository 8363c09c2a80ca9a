// Resizing, one dimension at a time. Along each, an output is a weighted sum of a few inputs.
#include <shardgrad/ops/images.h>
#include <shardgrad/ops/indexing.h>

#include <cmath>
#include <memory>

#include "backends/base/on_host.h"
#include "framework/primitives/creation.h"
#include "ops/common.h"

namespace shardgrad {

using namespace detail;

namespace {

// A sparse matrix, as the tables of `Backend::resample`.
class Taps {
 public:
  struct Entry {
    int64_t output, input;
    double weight;
  };

  Taps(int64_t outputs, int64_t inputs, const std::vector<Entry>& entries)
      : outputs_(outputs), inputs_(inputs) {
    std::vector<int64_t> counts(outputs);
    for (const Entry& entry : entries) width_ = std::max(width_, ++counts[entry.output]);
    index_.resize(checked_mul(outputs, width_), -1);
    weights_.resize(index_.size());
    for (const Entry& entry : entries) {
      const int64_t at = entry.output * width_ + --counts[entry.output];
      index_[at] = entry.input;
      weights_[at] = entry.weight;
    }
  }

  [[nodiscard]] auto attributes() const { return std::tie(inputs_, index_, weights_); }
  [[nodiscard]] int64_t inputs() const { return inputs_; }
  [[nodiscard]] int64_t outputs() const { return outputs_; }
  [[nodiscard]] const std::vector<int64_t>& index() const { return index_; }

  [[nodiscard]] Taps transposed() const {
    std::vector<Entry> entries;
    for (int64_t at = 0; at < std::ssize(index_); ++at) {
      if (index_[at] >= 0) entries.push_back({index_[at], at / width_, weights_[at]});
    }
    return {inputs_, outputs_, entries};
  }

  void apply(const Strided& out, const Strided& in) const {
    const Scratch index(*out.device, DType::int64, {outputs_, width_});
    const Scratch weights(*out.device, compute_type(out.dtype), index->shape);
    copy(*index, host_array(const_cast<int64_t*>(index_.data()), DType::int64, index->shape));
    copy(*weights, host_array(const_cast<double*>(weights_.data()), DType::float64, index->shape));
    out.backend().resample(out, in, *index, *weights);
  }

 private:
  int64_t outputs_, inputs_, width_ = 1;
  std::vector<int64_t> index_;
  std::vector<double> weights_;
};

struct Resample {
  static constexpr std::string_view name = "interpolate";
  int64_t dim;
  std::shared_ptr<const Taps> taps;

  [[nodiscard]] auto attributes() const { return std::tie(dim, *taps); }
  void rule(Rule& rule) const {
    Shape shape = rule.shape(0);
    const Factors dims = factors_except(rule, shape, DimSet(dim, shape));
    shape[dim] = taps->outputs();
    rule.input(0, dims);
    rule.output(rule.dtype(0), dims, shape).laid_like = 0;
  }
  void kernel(const KernelCall& call) const {
    taps->apply(with_dim_last(call.out(), dim), with_dim_last(call.in(0), dim));
  }
  [[nodiscard]] Resample transposed() const {
    return {dim,
            on_host(taps->inputs(), [&] { return std::make_shared<Taps>(taps->transposed()); })};
  }
  void gradient(Backward& backward) const {
    backward.set(0, compute(transposed(), backward.grad()));
  }
};

// The weight of an input at this distance. The cubic is Keys's, with Pillow's constant or OpenCV's.
double filter(double distance, const ResizeOptions& options) {
  const double x = std::abs(distance);
  if (options.mode == Interpolation::linear) return std::max(1 - x, 0.0);
  const double a = options.antialias ? -0.5 : -0.75;
  if (x <= 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

// Past an edge, the edge's pixel repeats; or with `antialias` the other weights grow.
void add_taps(std::vector<Taps::Entry>& entries, int64_t output, int64_t outputs, int64_t inputs,
              const ResizeOptions& options) {
  const auto ratio = [](int64_t a, int64_t b) { return b > 0 ? static_cast<double>(a) / b : 0; };
  if (options.mode == Interpolation::nearest) {
    // PyTorch rounds in float32, which now and then picks the pixel before the exact one.
    const float scale = static_cast<float>(inputs) / static_cast<float>(outputs);
    const int64_t input = outputs % inputs == 0
                              ? output / (outputs / inputs)
                              : static_cast<int64_t>(static_cast<float>(output) * scale);
    return entries.push_back({output, std::min(input, inputs - 1), 1});
  }
  const double center = options.align_corners
                            ? ratio(checked_mul(output, inputs - 1), outputs - 1)
                            : ratio(checked_mul(2 * output + 1, inputs), 2 * outputs) - 0.5;
  const double spread = options.antialias ? std::max(ratio(inputs, outputs), 1.0) : 1;
  const double radius = spread * (options.mode == Interpolation::cubic ? 2 : 1);
  const size_t first = entries.size();
  double total = 0;
  for (auto i = static_cast<int64_t>(std::ceil(center - radius)); i <= center + radius; ++i) {
    const int64_t input = std::clamp<int64_t>(i, 0, inputs - 1);
    const double weight = filter((i - center) / spread, options);
    if (weight == 0 || (options.antialias && input != i)) continue;
    if (entries.size() == first || entries.back().input != input)
      entries.push_back({output, input, 0});
    entries.back().weight += weight;
    total += weight;
  }
  for (size_t i = first; i < entries.size(); ++i) entries[i].weight /= total;
}

std::shared_ptr<const Taps> taps_for(int64_t inputs, int64_t outputs,
                                     const ResizeOptions& options) {
  return on_host(outputs, [&] {
    std::vector<Taps::Entry> entries;
    entries.reserve(outputs);
    for (int64_t i = 0; i < outputs; ++i) add_taps(entries, i, outputs, inputs, options);
    return std::make_shared<Taps>(outputs, inputs, entries);
  });
}

Tensor resize_dim(const Tensor& x, int64_t dim, int64_t size, const ResizeOptions& options) {
  const std::shared_ptr<const Taps> taps = taps_for(x.size(dim), size, options);
  return is_floating_point(x.dtype())
             ? compute(Resample{dim, taps}, x)
             : index_select(x, dim, tensor(taps->index(), {size}, {.on = cpu()}));
}

// Whether each pixel of a channels-last image just becomes a small block of them.
bool repeats_pixels(const Tensor& x, const Shape& size, const ResizeOptions& options) {
  return options.mode == Interpolation::nearest && x.dim() == 4 && x.size(1) >= 8 &&
         value_of(x)->memory_order() == Shape{0, 2, 3, 1} && size[0] % x.size(2) == 0 &&
         size[1] % x.size(3) == 0 && numel(size) / x.size(2) / x.size(3) <= 16;
}

// Writes the result once, where a side at a time would write half of it first.
struct RepeatPixels {
  static constexpr std::string_view name = "interpolate";
  Shape size;

  [[nodiscard]] auto attributes() const { return std::tie(size); }
  void rule(Rule& rule) const {
    const Shape& shape = rule.shape(0);
    const Factors dims = factors_except(rule, shape, DimSet(Dims{2, 3}, shape));
    rule.input(0, dims);
    rule.output(rule.dtype(0), dims, concat(sub_shape(shape, 0, 2), size)).laid_like = 0;
  }
  void kernel(const KernelCall& call) const {
    const Strided& in = call.in(0);
    const int64_t down = size[0] / in.shape[2], across = size[1] / in.shape[3];
    for (int64_t i = 0; i < down * across; ++i) {
      const Strided rows = call.out().sliced(2, i / across, in.shape[2], down);
      copy(rows.sliced(3, i % across, in.shape[3], across), in);
    }
  }
  void gradient(Backward& backward) const {
    Tensor grad = widened(backward.grad());
    for (const int64_t dim : {2, 3}) {
      const auto taps =
          taps_for(backward.layout(0).shape[dim], size[dim - 2], {.mode = Interpolation::nearest});
      grad = compute(Resample{dim, taps}.transposed(), grad);
    }
    backward.set(0, grad);
  }
};

void check_resize(const Tensor& x, const Shape& size, const ResizeOptions& options) {
  if (size.empty() || rank(size) > 3 || x.dim() != rank(size) + 2) {
    fail<ValueError>("cannot resize shape {}, which is (batch, channels, ...), to {}", x.shape(),
                     size);
  }
  if (std::ranges::min(size) < 1 || numel(sub_shape(shape_of(x), 2, x.dim())) == 0) {
    fail<ValueError>("cannot resize shape {} to {}: both need pixels", x.shape(), size);
  }
  check_shape(concat(sub_shape(shape_of(x), 0, 2), size));
  if (options.mode == Interpolation::cubic && rank(size) != 2)
    fail<ValueError>("cubic resizes two dimensions, not {}", rank(size));
  if (options.mode != Interpolation::nearest) require_floats(x);
  if (options.mode == Interpolation::nearest && (options.align_corners || options.antialias)) {
    fail<ValueError>("align_corners and antialias need the linear or the cubic mode");
  }
  if (options.align_corners && options.antialias)
    fail<ValueError>("antialias cannot be used with align_corners");
}

}  // namespace

Tensor interpolate(const Tensor& x, const Shape& size, const ResizeOptions& options) {
  const OpScope scope("interpolate");
  check_resize(x, size, options);
  if (x.numel() == 0) return reshape(x, concat(sub_shape(shape_of(x), 0, 2), size));
  if (repeats_pixels(x, size, options)) return compute(RepeatPixels{size}, x);
  // The innermost dimension is the slowest to resize, so it goes while the tensor is smallest.
  const bool grows = numel(size) > numel(sub_shape(shape_of(x), 2, x.dim()));
  Tensor y = widened(x);
  for (int64_t i = 0; i < rank(size); ++i) {
    const int64_t side = grows ? rank(size) - 1 - i : i;
    if (size[side] != x.size(side + 2)) y = resize_dim(y, side + 2, size[side], options);
  }
  return shape_of(y) == shape_of(x) ? x.clone() : y.to(x.dtype());
}

std::string to_string(const Interpolation& mode) {
  return std::array{"nearest", "linear", "cubic"}.at(static_cast<size_t>(mode));
}

}  // namespace shardgrad
