#include <cmath>

#include "tests/backends/arrays.h"

namespace shardgrad::detail::test {
namespace {

constexpr double kEps = 0.01;

struct Answers {
  Values y, x_grad, weight_grad, bias_grad;
};

// The gradient goes through the whole Jacobian of each row.
Answers reference(const Values& x, const Values& weight, const Values& bias, const Values& y_grad,
                  bool centered) {
  const size_t width = weight.size();
  Answers answers{x, Values(x.size()), Values(width), Values(width)};
  for (size_t row = 0; row < x.size(); row += width) {
    double mean = 0, variance = kEps;
    for (size_t i = 0; i < width && centered; ++i) mean += x[row + i] / width;
    for (size_t i = 0; i < width; ++i) variance += std::pow(x[row + i] - mean, 2) / width;
    const auto unit = [&](size_t i) { return (x[row + i] - mean) / std::sqrt(variance); };
    for (size_t i = 0; i < width; ++i) {
      answers.y[row + i] = unit(i) * weight[i] + bias[i];
      answers.weight_grad[i] += y_grad[row + i] * unit(i);
      answers.bias_grad[i] += y_grad[row + i];
      for (size_t j = 0; j < width; ++j) {
        const double slope = (i == j ? 1 : 0) - ((centered ? 1 : 0) + unit(i) * unit(j)) / width;
        answers.x_grad[row + j] += y_grad[row + i] * weight[i] * slope / std::sqrt(variance);
      }
    }
  }
  return answers;
}

void check_norm(const Shape& shape, bool centered, bool affine) {
  const int64_t width = shape[1];
  const Array weight = random_array({width}, DType::float16, Order::scattered, 1);
  const Array bias = random_array({width}, DType::float32, Order::row_major, 2);
  const Values x = values_of(random_array(shape, DType::float32, Order::row_major, 3));
  const Values y_grad = values_of(random_array(shape, DType::float32, Order::row_major, 4));
  const Answers expected = reference(x, affine ? values_of(weight) : Values(width, 1),
                                     affine ? values_of(bias) : Values(width), y_grad, centered);
  for_each_variant([&](DType dtype, Order order) {
    const DType compute = compute_type(dtype);
    const Array in(shape, x, dtype, order), y(shape, dtype, order), x_grad(shape, dtype, order);
    const Array mean({shape[0]}, compute, order), rstd({shape[0]}, compute, order);
    const Array weight_grad({width}, compute, order), bias_grad({width}, compute, order);
    const Normalization norm{in, affine ? &weight : nullptr, mean, rstd, centered};
    backend().normalize(y, nullptr, norm, affine ? &bias : nullptr, kEps);
    backend().normalize_backward(x_grad, weight_grad, bias_grad, norm,
                                 Array(shape, y_grad, dtype, order));
    CHECK_VALUES(y, expected.y);
    CHECK_VALUES(x_grad, expected.x_grad);
    CHECK_VALUES(weight_grad, expected.weight_grad);
    CHECK_VALUES(bias_grad, expected.bias_grad);
  });
}

}  // namespace

TEST_CASE("normalize and its backward match the definition") {
  for (const Shape& shape : {Shape{3, 37}, Shape{260, 3}, Shape{2, 1}, Shape{0, 5}, Shape{2, 0}}) {
    check_norm(shape, true, true);
    check_norm(shape, false, false);
  }
}

TEST_CASE("a large mean does not spoil the variance") {
  for_each_isa([] {
    const Array x({1, 2}, {1e6 - 1, 1e6 + 1}), y({1, 2}), mean({1}), rstd({1});
    backend().normalize(y, nullptr, {x, nullptr, mean, rstd, true}, nullptr, 0);
    CHECK(values_of(y) == Values{-1, 1});
  });
}

}  // namespace shardgrad::detail::test
