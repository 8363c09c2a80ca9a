// The memory that CPU kernels and MPI's collectives take while they run, which meta takes too.
#pragma once

#include "backends/api/kernel_args.h"

namespace shardgrad::detail {

/// Each thread of the CPU's attention keeps the scores of so many queries.
inline constexpr int64_t kCpuBlockQueries = 48;

/// In bytes, beside any copies of the arrays. The CPU back end defines it.
int64_t cpu_gemm_workspace(const Strided& out, const Strided& a, const Strided& b, bool has_bias);

struct ConvolutionNeeds {
  int64_t bytes;
  bool by_winograd;  // With 4 multiplications for every 9.
};
/// Of arrays that are not empty. The CPU back end defines it, by the plan that it runs.
ConvolutionNeeds cpu_convolution_needs(const Convolution& convolution, int64_t threads);

/// A larger collective between processes takes several rounds. That bounds its buffers, and keeps
/// MPI's counts, which are ints, from overflowing.
inline constexpr int64_t kRoundElements = int64_t{1} << 22;
/// The rounds that may be open when a call returns. A gather or a scatter gets few, since it is
/// there to save memory.
inline constexpr int64_t kFewRounds = 2, kManyRounds = 16;

}  // namespace shardgrad::detail
