// `normalize` and its backward for groups of channels, in either memory order.
#pragma once

#include "backends/api/kernel_args.h"

namespace shardgrad::detail {

void normalize_groups(const Strided& out, const Normalization& norm, const Strided* bias,
                      double eps);
void normalize_groups_backward(const Strided& x_grad, const Strided& weight_grad,
                               const Strided& bias_grad, const Normalization& norm,
                               const Strided& out_grad);

}  // namespace shardgrad::detail
