#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/random.h>
#include <shardgrad/ops/elementwise.h>
#include <shardgrad/ops/nn/init.h>

#include <cmath>

#include "backends/api/dtypes.h"
#include "framework/tensor/creation.h"

namespace shardgrad::nn::init {
namespace {

using namespace detail;

const Tensor& fill_with(Tensor (*draw)(const Shape&, const TensorOptions&), const Tensor& tensor,
                        double scale, double shift) {
  if (!is_floating_point(tensor.dtype())) {
    fail<ValueError>("needs a float tensor, not {}", tensor.spec());
  }
  const NoGradGuard no_grad;
  const Tensor values = draw(tensor.shape(), laid_out_as(tensor, compute_type(tensor.dtype())));
  values *= scale;
  values += shift;
  return tensor.copy_(values);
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
  return fill_with(rand, tensor, high - low, low);
}

const Tensor& normal(const Tensor& tensor, double mean, double stddev) {
  const OpScope scope("normal");
  if (!std::isfinite(mean + stddev) || stddev < 0) {
    fail<ValueError>("cannot have mean {} and standard deviation {}", mean, stddev);
  }
  return fill_with(randn, tensor, stddev, mean);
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

}  // namespace shardgrad::nn::init
