// Matrix products for other kernels.
#pragma once

#include "backends/cpu/simd/tables.h"

namespace shardgrad::detail {

/// T is float, double or int64_t. Any size may be 0. It uses the pool, unless a task of the pool
/// calls it.
template <class T>
void multiply(const Product<T>& product);

}  // namespace shardgrad::detail
