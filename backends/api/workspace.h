// The memory that CPU kernels and MPI's collectives take while they run, which meta takes too.
#pragma once

#include "backends/api/kernel_args.h"

namespace shardgrad::detail {

struct Fused;

/// Each thread of the CPU's attention keeps the scores of so many queries.
inline constexpr int64_t kCpuBlockQueries = 48;

// The CPU back end defines these three functions, by the plans that it runs.

struct GemmNeeds {
  bool transposes;  // So that b, and not a, is the factor that is copied if it has 16 bits.
  int64_t slices;   // Of the inner dimension. Their products are added in order.
  int64_t bytes;    // For those products.
};
GemmNeeds cpu_gemm_needs(const Strided& out, const Strided& a, const Strided& b, bool has_bias);

/// In bytes, of a fused kernel that begins with a product.
int64_t cpu_fused_product_needs(const Fused& kernel, int64_t threads);

struct ConvolutionNeeds {
  int64_t bytes;
  bool by_winograd;  // With 4 multiplications for every 9.
};
/// Of arrays that are not empty.
ConvolutionNeeds cpu_convolution_needs(const Convolution& convolution, int64_t threads);

/// A larger collective between processes takes several rounds. That bounds its buffers, and keeps
/// MPI's counts, which are ints, from overflowing.
inline constexpr int64_t kRoundElements = int64_t{1} << 22;
/// The rounds that may be open when a call returns. A gather or a scatter gets few, since it is
/// there to save memory.
inline constexpr int64_t kFewRounds = 2, kManyRounds = 16;

}  // namespace shardgrad::detail
