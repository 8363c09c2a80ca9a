// Losses that compare a prediction with its target element by element.
#include <shardgrad/ops/activation.h>
#include <shardgrad/ops/loss.h>
#include <shardgrad/ops/reduction.h>

#include <cmath>

#include "ops/fused_sums.h"

namespace shardgrad {

using namespace detail;

namespace {

// The two operands, in the type that the loss is calculated in.
struct Compared {
  Compared(const Tensor& prediction, const Tensor& wanted)
      : result(reduced_type(promote(prediction.dtype(), wanted.dtype()))),
        x(prediction.to(wide_type(result))),
        target(wanted.to(wide_type(result))) {
    require_floats(x);
    if (shape_of(x) != shape_of(target)) {
      fail<ValueError>(
          "the input has shape {}, but the target has {}; give them one shape with reshape or "
          "expand",
          x.shape(), target.shape());
    }
  }

  [[nodiscard]] Tensor reduce(const Tensor& losses, Reduction reduction) const {
    if (reduction == Reduction::none) return losses.to(result);
    return (reduction == Reduction::mean ? mean(losses) : sum(losses)).to(result);
  }

  DType result;
  Tensor x, target;
};

// Inputs: the probabilities and the target.
struct BinaryCrossEntropy {
  static Tensor log_of(const Tensor& x) { return clamp(log(x), -100); }
  static Tensor log_of_rest(const Tensor& x) { return clamp(log1p(-x), -100); }

  // As in PyTorch, a prediction of exactly 0 or 1 still gets a gradient, which is finite.
  static void gradient(Backward& backward) {
    const Tensor x = backward.input(0);
    if (backward.needs(0))
      backward.set(0, backward.grad() * (x - backward.input(1)) / clamp(x * (1 - x), 1e-12));
    if (backward.needs(1)) backward.set(1, backward.grad() * (log_of_rest(x) - log_of(x)));
  }
};

}  // namespace

Tensor mse_loss(const Tensor& x, const Tensor& target, Reduction reduction) {
  const OpScope scope("mse_loss");
  const Compared pair(x, target);
  if (reduction == Reduction::none) return pair.reduce(square(pair.x - pair.target), reduction);
  const double divisor = reduction == Reduction::mean ? static_cast<double>(x.numel()) : 1;
  const DimSet all({}, shape_of(x));
  if (pair.result == DType::float64 && divisor > 1) {
    // Nothing is wider, so the differences are scaled until their squares add up to at most the
    // mean.
    const double scale = std::exp2(-std::ceil(std::log2(divisor) / 2));
    return squared_differences_over((pair.x - pair.target) * scale, 0, divisor * scale * scale, all,
                                    false, pair.result);
  }
  return squared_differences_over(pair.x, pair.target, divisor, all, false, pair.x.dtype())
      .to(pair.result);
}

Tensor l1_loss(const Tensor& x, const Tensor& target, Reduction reduction) {
  const OpScope scope("l1_loss");
  const Compared pair(x, target);
  return pair.reduce(abs(pair.x - pair.target), reduction);
}

Tensor huber_loss(const Tensor& x, const Tensor& target, Reduction reduction, double delta) {
  const OpScope scope("huber_loss");
  if (!(delta > 0)) fail<ValueError>("delta must be positive, not {}", delta);
  const Compared pair(x, target);
  const Tensor gap = pair.x - pair.target;
  const Tensor size = abs(gap);
  const Tensor near = size < delta;
  return pair.reduce(where(near, square(where(near, gap, 0)) / 2, (size - delta / 2) * delta),
                     reduction);
}

Tensor binary_cross_entropy_with_logits(const Tensor& x, const Tensor& target,
                                        Reduction reduction) {
  const OpScope scope("binary_cross_entropy_with_logits");
  const Compared pair(x, target);
  // Neither term is negative, so a confident, right prediction keeps its digits.
  return pair.reduce(weighted(softplus(-pair.x, 1, kInfinity), pair.target) +
                         weighted(softplus(pair.x, 1, kInfinity), 1 - pair.target),
                     reduction);
}

Tensor binary_cross_entropy(const Tensor& x, const Tensor& target, Reduction reduction) {
  const OpScope scope("binary_cross_entropy");
  const Compared pair(x, target);
  const Tensor p = pair.x.detach();
  const Tensor losses = -lerp(BinaryCrossEntropy::log_of_rest(p), BinaryCrossEntropy::log_of(p),
                              pair.target.detach());
  record_as_one(BinaryCrossEntropy{}, {Saves::kAll}, {pair.x, pair.target}, {losses});
  return pair.reduce(losses, reduction);
}

Tensor kl_div(const Tensor& log_probabilities, const Tensor& target, Reduction reduction) {
  const OpScope scope("kl_div");
  const Compared pair(log_probabilities, target);
  const Tensor losses =
      weighted(log(where(eq(pair.target, 0), 1, pair.target)) - pair.x, pair.target);
  if (reduction != Reduction::mean || losses.dim() == 0) return pair.reduce(losses, reduction);
  return pair.reduce(losses / losses.size(0), Reduction::sum);
}

std::string to_string(const Reduction& reduction) {
  return std::array{"none", "mean", "sum"}.at(static_cast<size_t>(reduction));
}

}  // namespace shardgrad
