// cuBLAS, as it is called: matrices are column-major here, and nowhere else.
#pragma once

#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <shardgrad/backends/dtype.h>

#include <cstddef>
#include <memory>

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

/// One GPU's handles and workspace. That GPU must be current.
class Blas {
 public:
  explicit Blas(cudaStream_t stream);

  void multiply(const BlasProduct& product, bool accumulate);
  /// Adds a contiguous (m) of c's dtype to each column, for a batch of 1. False, with nothing done,
  /// if cuBLASLt has no kernel for the case.
  [[nodiscard]] bool multiply_with_bias(const BlasProduct& product, const void* bias);

 private:
  template <auto kRelease>
  struct Release {
    void operator()(auto* resource) const { kRelease(resource); }
  };
  template <class Handle, auto kRelease>
  using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release<kRelease>>;

  cudaStream_t stream_;
  Owned<void*, cudaFree> workspace_;
  Owned<cublasHandle_t, cublasDestroy> handle_;
  cublasLtHandle_t light_handle_ = nullptr;
};

}  // namespace shardgrad::detail::cuda
