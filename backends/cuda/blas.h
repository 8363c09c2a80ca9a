// cuBLAS, as it is called: matrices are column-major here, and nowhere else.
#pragma once

#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <shardgrad/backends/dtype.h>

#include <cstddef>

#include "backends/cuda/context.h"

namespace shardgrad::detail::cuda {

struct BlasMatrix {
  std::byte* data;
  DType dtype;
  bool transposed;  // Whether what lies in memory is the operand's transpose.
  int64_t leading, batch_stride;
};

/// c (m, n) = a (m, k) x b (k, n), for each of a batch. No size is 0, and c is not transposed.
struct BlasProduct {
  BlasMatrix c, a, b;
  int64_t m, n, k, batch;
};

/// What cuBLASLt does to a product as it stores it.
struct BlasEpilogue {
  cublasLtEpilogue_t kind;
  void* bias = nullptr;     // Contiguous, and of c's dtype: (m) to add, or (n) for b's sums.
  BlasMatrix gelu_input{};  // Like c. It is written, or else read for the gradient.
};

/// One GPU's handles and workspace. That GPU must be current while it is made.
class Blas {
 public:
  explicit Blas(Context& context);

  void multiply(const BlasProduct& product, bool accumulate);
  /// For a batch of 1. False, with nothing done, if cuBLASLt has no kernel for the case.
  [[nodiscard]] bool multiply_with(const BlasProduct& product, const BlasEpilogue& epilogue);
  /// Has the last product that was recorded also write the sums over k of its b, in float32. False
  /// unless it is still held back, and its b is the transpose of `factor`, which is (n, k).
  [[nodiscard]] static bool sum_last_factor(Context& context, std::byte* sums,
                                            const BlasMatrix& factor, int64_t n, int64_t k);

 private:
  class HeldProduct;

  std::optional<Launch> launch_with(const BlasProduct& product, const BlasEpilogue& epilogue,
                                    bool accumulate);

  Context& context_;
  Owned<void*, cudaFree> workspace_;
  cublasLtHandle_t light_handle_ = nullptr;

  // Only launches use these, and the workspace.
  Owned<cublasHandle_t, cublasDestroy> handle_;
  cudaStream_t stream_ = nullptr;
};

}  // namespace shardgrad::detail::cuda
