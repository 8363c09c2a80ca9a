#pragma once

#include <shardgrad/framework/tensor.h>

#include <functional>

namespace shardgrad::optim {

struct LBFGSOptions {
  ByName _ = ByName();
  int64_t max_iterations = 20;  ///< In one call of minimize().
  int64_t history = 100;        ///< Each step that it remembers takes twice the parameters' memory.
};

/// With a strong Wolfe line search. It remembers its steps from one call to the next.
class LBFGS {
 public:
  explicit LBFGS(Tensors parameters, LBFGSOptions options = {});

  /// Calls `loss` several times, and runs its backward. Gives the loss where it ended. If `loss`
  /// throws, the parameters are left at the best point so far.
  Tensor minimize(const std::function<Tensor()>& loss);

 private:
  /// A step, how it changed the gradient, and their dot product.
  struct Pair {
    Tensors step, change;
    double curvature;
  };

  [[nodiscard]] Tensors direction_from(const Tensors& gradient) const;

  Tensors parameters_;
  LBFGSOptions options_;
  std::vector<Pair> history_;
};

}  // namespace shardgrad::optim
