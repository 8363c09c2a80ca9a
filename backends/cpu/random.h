#pragma once

#include "backends/api/kernel_args.h"

namespace shardgrad::detail {

/// Whether each of the elements first, first + step, ... of a Bernoulli draw is 1, for up to kBlock
/// of them.
void draw_bernoulli(uint8_t* out, const Distribution& distribution, int64_t first, int64_t step,
                    int64_t count);

}  // namespace shardgrad::detail
