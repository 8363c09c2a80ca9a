#pragma once

#include "backends/api/kernel_args.h"

namespace shardgrad::detail::cuda::cudnn {

/// Attention's mask as the bfloat16 bias that cuDNN adds to the scores. cuDNN promises nothing for
/// scores of -inf, so the bias is finite, but lower than any score can make up for. The rows that
/// see no key are put right afterwards. A row of huge entries is shifted, and so is the logsumexp
/// that cuDNN finds for it.
class MaskBias {
 public:
  /// `mask` has four dimensions, and is broadcast along any of the first three that has size 1. In
  /// causal attention a float mask needs a row for each query.
  MaskBias(const Attention& attention, const Strided& mask);

  /// It has the mask's shape, and aligned rows.
  const Strided& operator*() const { return bias_; }

  /// Where a query sees no key, writes zeros to `out` and -inf to `log_sum`.
  void clear_blind_rows(const Attention& attention) const;

 private:
  Scratch padded_;
  Scratch first_seen_;  // For each of the mask's rows, the first key that it does not hide.
  Strided bias_;
};

}  // namespace shardgrad::detail::cuda::cudnn
