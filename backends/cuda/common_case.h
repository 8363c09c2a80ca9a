// Kernels that are compiled for their formula and dtypes, and work on aligned rows. Each returns
// false, with nothing done, if the case is not one of its own.
#pragma once

#include "backends/api/kernel_args.h"
#include "backends/api/loop.h"

namespace shardgrad::detail::cuda {

/// `Backend::map`, where `loop` walks the output and the operands.
[[nodiscard]] bool map_aligned(const Strided& out, const Expression& expression, const Loop& loop);

/// out (columns) = the sum of the rows of in (rows, columns).
[[nodiscard]] bool sum_aligned_rows(const Strided& out, const Strided& in);

/// `Backend::normalize` and its gradient, for rows that fit in a block's registers.
[[nodiscard]] bool normalize_aligned(const Strided& out, const Strided* narrow,
                                     const Normalization& norm, const Strided* bias, double eps);
[[nodiscard]] bool normalize_aligned_backward(const Strided& x_grad, const Strided& weight_grad,
                                              const Strided& bias_grad, const Normalization& norm,
                                              const Strided& out_grad);

}  // namespace shardgrad::detail::cuda
