#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad {

enum class Reduction { none, mean, sum };
SHARDGRAD_PRINTABLE(Reduction);

struct ClassLossOptions {
  ByName _ = ByName();
  Tensor weight = {};  ///< One for each class.
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;
  double label_smoothing = 0;
};
/// The classes are dimension 1 of the logits, or their only one. The target holds class indices, or
/// probabilities in the logits' shape.
[[nodiscard]] Tensor cross_entropy(const Tensor& logits, const Tensor& target,
                                   const ClassLossOptions& options = {});
[[nodiscard]] Tensor nll_loss(const Tensor& log_probabilities, const Tensor& target,
                              const ClassLossOptions& options = {});

/// In these four, the target must have the shape of x: neither is broadcast.
[[nodiscard]] Tensor mse_loss(const Tensor& x, const Tensor& target,
                              Reduction reduction = Reduction::mean);
[[nodiscard]] Tensor l1_loss(const Tensor& x, const Tensor& target,
                             Reduction reduction = Reduction::mean);
[[nodiscard]] Tensor binary_cross_entropy_with_logits(const Tensor& x, const Tensor& target,
                                                      Reduction reduction = Reduction::mean);
[[nodiscard]] Tensor huber_loss(const Tensor& x, const Tensor& target,
                                Reduction reduction = Reduction::mean, double delta = 1);

/// x holds probabilities, in the target's shape. Their logarithms count as at least -100.
[[nodiscard]] Tensor binary_cross_entropy(const Tensor& x, const Tensor& target,
                                          Reduction reduction = Reduction::mean);
/// The two have one shape. `mean` divides by the batch size, as PyTorch's "batchmean" does.
[[nodiscard]] Tensor kl_div(const Tensor& log_probabilities, const Tensor& target,
                            Reduction reduction = Reduction::mean);

}  // namespace shardgrad
