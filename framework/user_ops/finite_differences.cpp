#include "framework/user_ops/finite_differences.h"

#include <shardgrad/framework/creation.h>

#include <algorithm>
#include <cmath>

#include "backends/api/dtypes.h"
#include "backends/base/hash.h"

namespace shardgrad::detail {
namespace {

using Numbers = std::vector<double>;

constexpr size_t kMostElements = 256;

// Of those that are finite.
double mean_magnitude(const Numbers& values) {
  double sum = 0;
  for (const double value : values) sum += std::isfinite(value) ? std::abs(value) : 0;
  return sum / static_cast<double>(std::max<size_t>(values.size(), 1));
}

// Unlike the mean, it lets no one steep element excuse the errors of the rest.
double median_magnitude(Numbers values) {
  for (double& value : values) value = std::isfinite(value) ? std::abs(value) : 0;
  if (values.empty()) return 0;
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

// What one step to each side of an element shows.
struct Slopes {
  double left = 0, right = 0, central = 0;
  double rounding = 0;  // A bound on that of the weighted results which changed.
};

class SlopeCheck {
 public:
  SlopeCheck(FunctionRef<Numbers(const Tensor&)> function, const Tensor& x, const Numbers& weights,
             const Numbers& gradient, double epsilon)
      : function_(function),
        x_(x),
        values_(x.to_vector<double>()),
        results_(function(x)),
        weights_(weights),
        gradient_(gradient),
        epsilon_(epsilon),
        typical_value_(mean_magnitude(values_) > 0 ? mean_magnitude(values_) : 1),
        typical_result_(mean_magnitude(results_)),
        typical_slope_(median_magnitude(gradient)) {}

  std::optional<WrongSlope> check(size_t element) {
    const double claimed = gradient_[element];
    const double scale = std::max(std::abs(values_[element]), typical_value_);
    const double step = std::cbrt(epsilon_) * scale;
    const Slopes first = measure(element, step);
    if (!std::isfinite(first.central)) return std::nullopt;  // At the edge of the domain.
    const WrongSlope wrong{static_cast<int64_t>(element), claimed, first.central};
    if (!std::isfinite(claimed)) return wrong;
    const double tolerance =
        std::max(std::cbrt(epsilon_), 1e-4) * (std::abs(claimed) + typical_slope_ / 10) +
        2 * epsilon_ * typical_result_ / scale;

    // The derivative lies between the two slopes, even at a kink.
    const double rounding = first.rounding + 4 * epsilon_ * std::abs(first.central) * scale;
    const double margin = tolerance + rounding / step;
    if (claimed >= std::min(first.left, first.right) - margin &&
        claimed <= std::max(first.left, first.right) + margin) {
      return std::nullopt;
    }
    // Unless the function bends within the step. Shorter ones count until rounding spoils them.
    for (int halvings = 2; halvings <= 24; halvings += 2) {
      const double shorter = std::ldexp(step, -halvings);
      const Slopes next = measure(element, shorter);
      if (first.rounding / shorter > 8 * tolerance) break;
      if (std::abs(next.central - claimed) <= 2 * tolerance) return std::nullopt;
    }
    return wrong;
  }

 private:
  Slopes measure(size_t element, double step) {
    const double middle = values_[element];
    const double low = rounded_to(x_.dtype(), middle - step).as<double>();
    const double high = rounded_to(x_.dtype(), middle + step).as<double>();
    const Numbers below = results_with(element, low);
    const Numbers above = results_with(element, high);
    double fall = 0;
    double rise = 0;
    double rounding = 0;
    for (size_t i = 0; i < results_.size(); ++i) {
      const double result = results_[i];
      if (!std::isfinite(result) || (below[i] == result && above[i] == result)) continue;
      fall += weights_[i] * (result - below[i]);
      rise += weights_[i] * (above[i] - result);
      rounding = std::hypot(rounding, weights_[i] * std::max(std::abs(result), typical_result_));
    }
    return {fall / (middle - low), rise / (high - middle), (fall + rise) / (high - low),
            4 * epsilon_ * rounding};
  }

  Numbers results_with(size_t element, double value) {
    const double own = std::exchange(values_[element], value);
    const Tensor moved = tensor(values_, x_.shape(), {.dtype = x_.dtype(), .on = x_.mapping()});
    values_[element] = own;
    return function_(moved);
  }

  FunctionRef<Numbers(const Tensor&)> function_;
  const Tensor& x_;
  Numbers values_, results_;
  const Numbers &weights_, &gradient_;
  double epsilon_, typical_value_, typical_result_, typical_slope_;
};

}  // namespace

double epsilon_of(DType dtype) {
  switch (dtype) {
    case DType::float64: return 0x1p-52;
    case DType::float32: return 0x1p-23;
    case DType::float16: return 0x1p-10;
    case DType::bfloat16: return 0x1p-7;
    default: return 0;
  }
}

std::optional<WrongSlope> find_wrong_slope(FunctionRef<Numbers(const Tensor&)> function,
                                           const Tensor& x, const Numbers& weights,
                                           const Numbers& gradient, double epsilon) {
  SlopeCheck slopes(function, x, weights, gradient, epsilon);
  const size_t count = gradient.size();
  for (size_t i = 0; i < std::min(count, kMostElements); ++i) {
    // Of many elements, the first, the last, and some that follow no pattern.
    const size_t sampled = i < 2 ? i * (count - 1) : hash_next(count, i) % count;
    if (const auto wrong = slopes.check(count <= kMostElements ? i : sampled)) return wrong;
  }
  return std::nullopt;
}

}  // namespace shardgrad::detail
