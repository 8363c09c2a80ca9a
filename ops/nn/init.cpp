#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/random.h>
#include <shardgrad/framework/views.h>
#include <shardgrad/ops/elementwise.h>
#include <shardgrad/ops/linalg.h>
#include <shardgrad/ops/nn/init.h>

#include <cmath>
#include <limits>

#include "backends/api/dtypes.h"
#include "framework/primitives/creation.h"

namespace shardgrad::nn::init {
namespace {

using namespace detail;

Tensor drawn_for(const Tensor& tensor, Tensor (*draw)(const Shape&, const TensorOptions&),
                 double scale, double shift) {
  if (!is_floating_point(tensor.dtype())) {
    fail<ValueError>("needs a float tensor, not {}", tensor.spec());
  }
  Tensor values = draw(tensor.shape(), laid_out_as(tensor, compute_type(tensor.dtype())));
  values *= scale;
  values += shift;
  return values;
}

// The dtype's nearest value to the bound among those at or above it, or else among those below it.
double nearest_on_side(DType dtype, double bound, bool above) {
  double step = std::max(std::abs(bound) * 0x1p-54, std::numeric_limits<double>::min());
  double value = rounded_to(dtype, bound).as<double>();
  while ((value >= bound) != above) {
    value = rounded_to(dtype, above ? bound + step : bound - step).as<double>();
    step *= 2;
  }
  return value;
}

// At least 1, so that an empty weight divides nothing by zero.
double fan_of(const Tensor& weight, Fan fan) {
  const Shape shape = weight.shape();
  if (rank(shape) < 2) fail<ValueError>("needs two dimensions or more, not shape {}", shape);
  const int64_t count = shape[fan == Fan::in ? 1 : 0] * numel(sub_shape(shape, 2, rank(shape)));
  return static_cast<double>(std::max<int64_t>(count, 1));
}

double xavier_stddev(const Tensor& weight, double gain) {
  return gain * std::sqrt(2 / (fan_of(weight, Fan::in) + fan_of(weight, Fan::out)));
}

const Tensor& uniform_with_stddev(const Tensor& weight, double stddev) {
  const double bound = std::numbers::sqrt3 * stddev;
  return uniform(weight, -bound, bound);
}

}  // namespace

const Tensor& uniform(const Tensor& tensor, double low, double high) {
  const OpScope scope("uniform");
  if (!std::isfinite(high - low) || low > high) {
    fail<ValueError>("needs finite bounds in order, not {} and {}", low, high);
  }
  const NoGradGuard no_grad;
  // By halves, since the dtype may hold both bounds and not the distance between them.
  const Tensor values = drawn_for(tensor, rand, (high - low) / 2, low / 2);
  values *= 2;
  // Rounding may carry a value out of [low, high), unless the dtype has none inside.
  const double least = nearest_on_side(tensor.dtype(), low, true);
  const double most = nearest_on_side(tensor.dtype(), high, false);
  return tensor.copy_(least <= most ? clamp(values, least, most) : values);
}

const Tensor& normal(const Tensor& tensor, double mean, double stddev) {
  const OpScope scope("normal");
  if (!std::isfinite(mean + stddev) || stddev < 0) {
    fail<ValueError>("cannot have mean {} and standard deviation {}", mean, stddev);
  }
  const NoGradGuard no_grad;
  return tensor.copy_(drawn_for(tensor, randn, stddev, mean));
}

const Tensor& xavier_uniform(const Tensor& weight, double gain) {
  const OpScope scope("xavier_uniform");
  return uniform_with_stddev(weight, xavier_stddev(weight, gain));
}

const Tensor& xavier_normal(const Tensor& weight, double gain) {
  const OpScope scope("xavier_normal");
  return normal(weight, 0, xavier_stddev(weight, gain));
}

const Tensor& kaiming_uniform(const Tensor& weight, double gain, Fan fan) {
  const OpScope scope("kaiming_uniform");
  return uniform_with_stddev(weight, gain / std::sqrt(fan_of(weight, fan)));
}

const Tensor& kaiming_normal(const Tensor& weight, double gain, Fan fan) {
  const OpScope scope("kaiming_normal");
  return normal(weight, 0, gain / std::sqrt(fan_of(weight, fan)));
}

// The signs of r's diagonal make every orthogonal matrix as likely as any other.
const Tensor& orthogonal(const Tensor& weight, double gain) {
  const OpScope scope("orthogonal");
  static_cast<void>(fan_of(weight, Fan::in));
  const NoGradGuard no_grad;
  const Tensor drawn = flatten(drawn_for(weight, randn, 1, 0), 1);
  const auto upright = [&](const Tensor& a) {
    return drawn.size(0) < drawn.size(1) ? transpose(a, 0, 1) : a;
  };
  const auto [q, r] = linalg::qr(upright(drawn));
  return weight.copy_(reshape(upright(where(diagonal(r) < 0, -q, q) * gain), weight.shape()));
}

}  // namespace shardgrad::nn::init
