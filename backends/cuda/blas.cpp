#include "backends/cuda/blas.h"

#include <shardgrad/backends/gpu.h>

#include "backends/api/dtypes.h"
#include "backends/base/fail.h"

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

std::string key_of_matrix(const BlasMatrix& matrix) {
  return key_of(matrix.data, matrix.dtype, matrix.transposed, matrix.leading, matrix.batch_stride);
}

std::string key_of_product(const BlasProduct& product, bool accumulate,
                           cublasComputeType_t arithmetic) {
  const auto& [c, a, b, m, n, k, batch] = product;
  return key_of_matrix(c) + key_of_matrix(a) + key_of_matrix(b) +
         key_of(m, n, k, batch, accumulate, arithmetic);
}

using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

Layout layout_of(const BlasMatrix& matrix, int64_t rows, int64_t columns) {
  if (matrix.transposed) std::swap(rows, columns);
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublasLtMatrixLayoutCreate(&layout, type_of(matrix.dtype), rows, columns, matrix.leading),
        "cublasLtMatrixLayoutCreate");
  return Layout(layout);
}

// A product in cuBLASLt's terms.
struct Descriptors {
  Descriptors(const BlasProduct& product, const BlasEpilogue& epilogue,
              cublasComputeType_t arithmetic)
      : a(layout_of(product.a, product.m, product.k)),
        b(layout_of(product.b, product.k, product.n)),
        c(layout_of(product.c, product.m, product.n)) {
    cublasLtMatmulDesc_t made = nullptr;
    check(cublasLtMatmulDescCreate(&made, arithmetic,
                                   product.a.dtype == DType::float64 ? CUDA_R_64F : CUDA_R_32F),
          "cublasLtMatmulDescCreate");
    operation.reset(made);
    const auto describe = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
      check(cublasLtMatmulDescSetAttribute(made, attribute, static_cast<const void*>(&value),
                                           sizeof(value)),
            "cublasLtMatmulDescSetAttribute");
    };
    describe(CUBLASLT_MATMUL_DESC_TRANSA, static_cast<int32_t>(operation_of(product.a)));
    describe(CUBLASLT_MATMUL_DESC_TRANSB, static_cast<int32_t>(operation_of(product.b)));
    describe(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{epilogue.kind});
    describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, epilogue.bias);
    if (epilogue.gelu_input.data == nullptr) return;
    describe(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER,
             static_cast<void*>(epilogue.gelu_input.data));
    describe(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, epilogue.gelu_input.leading);
  }

  Layout a, b, c;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
};

}  // namespace

class Blas::HeldProduct final : public Deferred {
 public:
  HeldProduct(Blas& blas, const BlasProduct& product, bool accumulate, Launch launch)
      : blas_(blas), product_(product), accumulate_(accumulate), launch_(std::move(launch)) {}

  Launch to_launch() override { return std::move(launch_); }

  bool add_sums(std::byte* sums, const BlasMatrix& factor, int64_t length, int64_t terms) {
    const auto& [c, a, b, m, n, k, batch] = product_;
    // The sums may have been given the memory of an operand that has been freed since.
    const auto meets = [&](const BlasMatrix& matrix, int64_t columns) {
      return sums < matrix.data + columns * matrix.leading * element_size(matrix.dtype) &&
             matrix.data < sums + length * sizeof(float);
    };
    if (has_sums_ || factor.data != b.data || factor.dtype != b.dtype ||
        factor.leading != b.leading || length != n || terms != k || meets(a, k) || meets(b, k) ||
        meets(c, n)) {
      return false;
    }
    std::optional<Launch> both =
        blas_.launch_with(product_, {CUBLASLT_EPILOGUE_BGRADB, sums}, accumulate_);
    if (!both) return false;
    launch_ = std::move(*both);
    return has_sums_ = true;
  }

 private:
  Blas& blas_;
  BlasProduct product_;
  bool accumulate_, has_sums_ = false;
  Launch launch_;
};

Blas::Blas(Context& context) : context_(context) {
  void* workspace = nullptr;
  cuda::check(cudaMalloc(&workspace, kWorkspaceBytes), "cudaMalloc for cuBLAS");
  workspace_.reset(workspace);
  cublasHandle_t handle = nullptr;
  check(cublasCreate(&handle), "cublasCreate");
  handle_.reset(handle);
  check(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
        "cublasSetMathMode");
  check(cublasLtCreate(&light_handle_), "cublasLtCreate");
}

void Blas::multiply(const BlasProduct& product, bool accumulate) {
  const cublasComputeType_t arithmetic = arithmetic_for(product.a.dtype);
  const auto run = [=, this](Target target) {
    if (stream_ != target.stream) {
      // In this order, since setting the stream resets the workspace.
      stream_ = nullptr;
      check(cublasSetStream(handle_.get(), target.stream), "cublasSetStream");
      check(cublasSetWorkspace(handle_.get(), workspace_.get(), kWorkspaceBytes),
            "cublasSetWorkspace");
      stream_ = target.stream;
    }
    const auto& [c, a, b, m, n, k, batch] = product;
    check(cublasGemmStridedBatchedEx_64(
              handle_.get(), operation_of(a), operation_of(b), m, n, k, factor(a.dtype, true),
              a.data, type_of(a.dtype), a.leading, a.batch_stride, b.data, type_of(b.dtype),
              b.leading, b.batch_stride, factor(a.dtype, accumulate), c.data, type_of(c.dtype),
              c.leading, c.batch_stride, batch, arithmetic, CUBLAS_GEMM_DEFAULT),
          "cublasGemmStridedBatchedEx");
  };
  const auto key = [&] { return "cuBLAS" + key_of_product(product, accumulate, arithmetic); };
  const bool may_be_weight_gradient = product.batch == 1 && product.b.transposed &&
                                      !product.a.transposed && is_half(product.b.dtype) &&
                                      product.c.dtype == DType::float32;
  if (!is_recording() || !may_be_weight_gradient) return context_.submit(key, run);
  context_.defer([](Deferred&) { return false; },
                 [&] {
                   return std::make_unique<HeldProduct>(*this, product, accumulate,
                                                        Launch{key(), {}, run});
                 });
}

bool Blas::sum_last_factor(Context& context, std::byte* sums, const BlasMatrix& factor, int64_t n,
                           int64_t k) {
  return context.join_deferred([&](Deferred& earlier) {
    auto* held = dynamic_cast<HeldProduct*>(&earlier);
    return held != nullptr && held->add_sums(sums, factor, n, k);
  });
}

bool Blas::multiply_with(const BlasProduct& product, const BlasEpilogue& epilogue) {
  std::optional<Launch> launch = launch_with(product, epilogue, false);
  if (!launch) return false;
  context_.submit(std::move(*launch));
  return true;
}

std::optional<Launch> Blas::launch_with(const BlasProduct& product, const BlasEpilogue& epilogue,
                                        bool accumulate) {
  // Some kernels read the bias in vectors, and no preference can rule those out.
  if (reinterpret_cast<uintptr_t>(epilogue.bias) % kRowAlignment != 0) return std::nullopt;
  const OnDevice on(context_.index());
  const auto& [c, a, b, m, n, k, batch] = product;
  const cublasComputeType_t arithmetic = arithmetic_for(a.dtype);
  const auto described = std::make_shared<const Descriptors>(product, epilogue, arithmetic);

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
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      light_handle_, described->operation.get(), described->a.get(), described->b.get(),
      described->c.get(), described->c.get(), preference, 1, &best, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "cublasLtMatmulAlgoGetHeuristic");
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || found == 0) return std::nullopt;
  const auto run = [=, this](Target target) {
    const DType dtype = product.a.dtype;
    check(cublasLtMatmul(light_handle_, described->operation.get(), factor(dtype, true),
                         product.a.data, described->a.get(), product.b.data, described->b.get(),
                         factor(dtype, accumulate), product.c.data, described->c.get(),
                         product.c.data, described->c.get(), &best.algo, workspace_.get(),
                         kWorkspaceBytes, target.stream),
          "cublasLtMatmul");
  };
  return Launch{"cuBLASLt" + key_of_product(product, accumulate, arithmetic) +
                    key_of(epilogue.kind, epilogue.bias) + key_of_matrix(epilogue.gelu_input),
                {},
                run};
}

}  // namespace shardgrad::detail::cuda
