#pragma once

#include "backends/api/dtypes.h"

namespace shardgrad::detail {

/// The same as `converter`, for steps of 1 alone. Between float32 and 16 bits it uses vectors.
Converter row_converter(DType to, DType from);

}  // namespace shardgrad::detail
