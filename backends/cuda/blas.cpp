#include "backends/cuda/blas.h"

#include <shardgrad/backends/gpu.h>

#include "backends/base/fail.h"
#include "backends/cuda/context.h"

namespace shardgrad::detail::cuda {
namespace {

// What NVIDIA recommends for Hopper.
constexpr uint64_t kWorkspaceBytes = uint64_t{32} << 20;

void check(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  cudaGetLastError();  // Or the next launch could be blamed for it.
  if (status == CUBLAS_STATUS_ALLOC_FAILED) fail<OutOfMemory>("{} found no memory", call);
  fail<DeviceError>("{} failed: {}", call, cublasGetStatusString(status));
}

cudaDataType type_of(DType dtype) {
  switch (dtype) {
    case DType::float16: return CUDA_R_16F;
    case DType::bfloat16: return CUDA_R_16BF;
    case DType::float32: return CUDA_R_32F;
    default: return CUDA_R_64F;
  }
}

cublasComputeType_t arithmetic_for(DType inputs) {
  if (inputs == DType::float64) return CUBLAS_COMPUTE_64F;
  return inputs == DType::float32 && gpu_tf32() ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

// 0 or 1, in the type of the arithmetic.
const void* factor(DType inputs, bool one) {
  static constexpr std::array<float, 2> kFloats{0, 1};
  static constexpr std::array<double, 2> kDoubles{0, 1};
  if (inputs == DType::float64) return &kDoubles[one ? 1 : 0];
  return &kFloats[one ? 1 : 0];
}

cublasOperation_t operation_of(const BlasMatrix& matrix) {
  return matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

// The largest power of two, up to 256, to which every column is aligned.
uint32_t alignment_of(const BlasMatrix& matrix) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(matrix.data) |
                        static_cast<uint64_t>(matrix.leading * element_size(matrix.dtype)) | 256U;
  return bits & -bits;
}

}  // namespace

Blas::Blas(cudaStream_t stream) : stream_(stream) {
  void* workspace = nullptr;
  cuda::check(cudaMalloc(&workspace, kWorkspaceBytes), "cudaMalloc for cuBLAS");
  workspace_.reset(workspace);
  cublasHandle_t handle = nullptr;
  check(cublasCreate(&handle), "cublasCreate");
  handle_.reset(handle);
  // In this order, since setting the stream resets the workspace.
  check(cublasSetStream(handle, stream), "cublasSetStream");
  check(cublasSetWorkspace(handle, workspace, kWorkspaceBytes), "cublasSetWorkspace");
  check(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
        "cublasSetMathMode");
  check(cublasLtCreate(&light_handle_), "cublasLtCreate");
}

void Blas::multiply(const BlasProduct& product, bool accumulate) {
  const auto& [c, a, b, m, n, k, batch] = product;
  check(cublasGemmStridedBatchedEx_64(
            handle_.get(), operation_of(a), operation_of(b), m, n, k, factor(a.dtype, true), a.data,
            type_of(a.dtype), a.leading, a.batch_stride, b.data, type_of(b.dtype), b.leading,
            b.batch_stride, factor(a.dtype, accumulate), c.data, type_of(c.dtype), c.leading,
            c.batch_stride, batch, arithmetic_for(a.dtype), CUBLAS_GEMM_DEFAULT),
        "cublasGemmStridedBatchedEx");
}

bool Blas::multiply_with_bias(const BlasProduct& product, const void* bias) {
  const auto& [c, a, b, m, n, k, batch] = product;
  cublasLtMatmulDesc_t operation = nullptr;
  check(cublasLtMatmulDescCreate(&operation, arithmetic_for(a.dtype),
                                 a.dtype == DType::float64 ? CUDA_R_64F : CUDA_R_32F),
        "cublasLtMatmulDescCreate");
  const Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> owned_operation(operation);
  const auto describe = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    check(cublasLtMatmulDescSetAttribute(operation, attribute, static_cast<const void*>(&value),
                                         sizeof(value)),
          "cublasLtMatmulDescSetAttribute");
  };
  describe(CUBLASLT_MATMUL_DESC_TRANSA, static_cast<int32_t>(operation_of(a)));
  describe(CUBLASLT_MATMUL_DESC_TRANSB, static_cast<int32_t>(operation_of(b)));
  describe(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
  describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);

  const auto layout_of = [](const BlasMatrix& matrix, int64_t rows, int64_t columns) {
    if (matrix.transposed) std::swap(rows, columns);
    cublasLtMatrixLayout_t layout = nullptr;
    check(cublasLtMatrixLayoutCreate(&layout, type_of(matrix.dtype), rows, columns, matrix.leading),
          "cublasLtMatrixLayoutCreate");
    return Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>(layout);
  };
  const auto a_layout = layout_of(a, m, k);
  const auto b_layout = layout_of(b, k, n);
  const auto c_layout = layout_of(c, m, n);

  cublasLtMatmulPreference_t preference = nullptr;
  check(cublasLtMatmulPreferenceCreate(&preference), "cublasLtMatmulPreferenceCreate");
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owned(preference);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(value)),
          "cublasLtMatmulPreferenceSetAttribute");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(a));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(b));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(c));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(c));

  // cuBLASLt keeps its own cache of these answers.
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(light_handle_, operation, a_layout.get(), b_layout.get(),
                                     c_layout.get(), c_layout.get(), preference, 1, &best, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "cublasLtMatmulAlgoGetHeuristic");
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || found == 0) return false;
  check(
      cublasLtMatmul(light_handle_, operation, factor(a.dtype, true), a.data, a_layout.get(),
                     b.data, b_layout.get(), factor(a.dtype, false), c.data, c_layout.get(), c.data,
                     c_layout.get(), &best.algo, workspace_.get(), kWorkspaceBytes, stream_),
      "cublasLtMatmul");
  return true;
}

}  // namespace shardgrad::detail::cuda
