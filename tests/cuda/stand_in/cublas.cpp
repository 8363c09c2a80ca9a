// cuBLAS and cuBLASLt: plain loops over column-major matrices.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "tests/cuda/stand_in/machine.h"

struct cublasContext {
  int device;
  cudaStream_t stream = nullptr;
  bool tf32 = false;
};
struct cublasLtContext {};

namespace stand_in {
namespace {

template <class Visitor>
auto with_type(cudaDataType type, Visitor visitor) {
  switch (type) {
    case CUDA_R_16F: return visitor(__half{});
    case CUDA_R_16BF: return visitor(__nv_bfloat16{});
    case CUDA_R_32F: return visitor(float{});
    case CUDA_R_64F: return visitor(double{});
    default: misuse("the stand-in does not know this data type");
  }
}

template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

/// A batch of matrices, with the rows and columns that they have in memory.
struct Matrices {
  cudaDataType type;
  int64_t rows, columns, ld;
  const void* data = nullptr;
  int64_t stride = 0;
  bool transposed = false;

  [[nodiscard]] int64_t height() const { return transposed ? columns : rows; }
  [[nodiscard]] int64_t width() const { return transposed ? rows : columns; }
  [[nodiscard]] int64_t span() const { return (columns - 1) * ld + rows; }

  [[nodiscard]] int64_t element_size() const {
    return with_type(type, [](auto zero) { return int64_t{sizeof zero}; });
  }
  [[nodiscard]] int64_t bytes(int64_t batch) const {
    return (stride == 0 ? 1 : batch) * rows * columns * element_size();
  }
  [[nodiscard]] bool is_ragged() const { return rows * element_size() % 16 != 0; }
  [[nodiscard]] bool is_aligned(int64_t batch) const {
    const auto bytes = [&](int64_t count) {
      return static_cast<uintptr_t>(count * element_size());
    };
    return (reinterpret_cast<uintptr_t>(data) | bytes(ld) | bytes(batch > 1 ? stride : 0)) % 16 ==
           0;
  }

  void check(int device, int64_t batch) const {
    require(rows > 0 && columns > 0 && batch > 0, "a product is empty");
    require(ld >= rows, "a leading dimension is less than the number of rows");
    require(stride >= 0, "a batch stride is negative");
    const int64_t size = element_size();
    require_extent(device, data, ((batch - 1) * stride + span()) * size, size);
  }

  /// Dense, column-major, and after the transposition.
  [[nodiscard]] std::vector<double> read(int64_t index) const {
    std::vector<double> values(rows * columns);
    with_type(type, [&]<class T>(T) {
      const T* from = static_cast<const T*>(data) + index * stride;
      for (int64_t j = 0; j < columns; ++j) {
        for (int64_t i = 0; i < rows; ++i) {
          values[transposed ? i * columns + j : j * rows + i] = Wide<T>(from[j * ld + i]);
        }
      }
    });
    return values;
  }

  void write(int64_t index, const std::vector<double>& values) const {
    with_type(type, [&]<class T>(T) {
      T* to = static_cast<T*>(const_cast<void*>(data)) + index * stride;
      for (int64_t j = 0; j < columns; ++j) {
        for (int64_t i = 0; i < rows; ++i) to[j * ld + i] = T(Wide<T>(values[j * rows + i]));
      }
    });
  }
};

Matrices operand(cudaDataType type, cublasOperation_t op, int64_t height, int64_t width, int64_t ld,
                 const void* data, int64_t stride) {
  if (op == CUBLAS_OP_N) return {type, height, width, ld, data, stride, false};
  return {type, width, height, ld, data, stride, true};
}

double gelu(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

double gelu_slope(double x) {
  const double scale = std::sqrt(2 / M_PI), t = std::tanh(scale * (x + 0.044715 * x * x * x));
  return (1 + t) / 2 + x / 2 * (1 - t * t) * scale * (1 + 3 * 0.044715 * x * x);
}

/// d = alpha a b + beta c + bias, where the bias has one value for each row; then the epilogue.
struct Product {
  Matrices a, b, c, d;
  cublasComputeType_t compute;
  int64_t batch = 1;
  const void* bias = nullptr;
  double alpha = 0, beta = 0;

  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* aux = nullptr;
  int64_t aux_ld = 0;

  [[nodiscard]] bool sums_b() const { return epilogue == CUBLASLT_EPILOGUE_BGRADB; }
  [[nodiscard]] Matrices bias_column() const {
    const int64_t length = sums_b() ? d.columns : d.rows;
    return {d.type, length, 1, length, bias};
  }
  [[nodiscard]] Matrices gelu_input() const { return {d.type, d.rows, d.columns, aux_ld, aux}; }

  void check_shapes_and_types() const {
    require(a.width() == b.height() && a.height() == d.rows && b.width() == d.columns &&
                c.rows == d.rows && c.columns == d.columns,
            "the matrices' sizes do not agree");
    const bool widened = (a.type == CUDA_R_16F || a.type == CUDA_R_16BF) && d.type == CUDA_R_32F;
    require(a.type == b.type && c.type == d.type && (a.type == d.type || widened),
            "the matrices' types do not go together");
    require(a.type == CUDA_R_64F
                ? compute == CUBLAS_COMPUTE_64F
                : compute == CUBLAS_COMPUTE_32F ||
                      (compute == CUBLAS_COMPUTE_32F_FAST_TF32 && a.type == CUDA_R_32F),
            "the compute type does not suit the matrices");
  }

  [[nodiscard]] std::vector<double> read_factor(const Matrices& factor, int64_t index) const {
    std::vector<double> values = factor.read(index);
    if (compute == CUBLAS_COMPUTE_32F_FAST_TF32) {  // Ten bits of mantissa.
      for (double& value : values) {
        value = std::bit_cast<float>(std::bit_cast<uint32_t>(static_cast<float>(value)) & ~0x1FFFU);
      }
    }
    return values;
  }

  [[nodiscard]] Cost cost() const {
    return {.name = "cuBLAS product",
            .bytes = a.bytes(batch) + b.bytes(batch) + (beta == 0 ? 0 : c.bytes(batch)) +
                     d.bytes(batch) + (bias == nullptr ? 0 : bias_column().bytes(1)) +
                     (aux == nullptr ? 0 : gelu_input().bytes(1)),
            .flops = 2 * batch * d.rows * d.columns * a.width(),
            .aligned = a.is_aligned(batch) && b.is_aligned(batch) && d.is_aligned(batch),
            .half = a.element_size() == 2,
            .ragged = a.is_ragged() || b.is_ragged() || d.is_ragged()};
  }

  void run(int64_t index) const {
    const int64_t m = d.rows, n = d.columns, k = a.width();
    const std::vector<double> left = read_factor(a, index), right = read_factor(b, index);
    std::vector<double> out = beta == 0 ? std::vector<double>(m * n) : c.read(index);
    const std::vector<double> addend =
        bias == nullptr || sums_b() ? std::vector<double>(m) : bias_column().read(0);
    for (int64_t j = 0; j < n; ++j) {
      double* column = &out[j * m];
      for (int64_t i = 0; i < m; ++i) column[i] = beta * column[i] + addend[i];
      for (int64_t p = 0; p < k; ++p) {
        const double factor = alpha * right[j * k + p];
        for (int64_t i = 0; i < m; ++i) column[i] += left[p * m + i] * factor;
      }
    }
    if (epilogue == CUBLASLT_EPILOGUE_DGELU) {
      const std::vector<double> input = gelu_input().read(0);
      for (size_t i = 0; i < out.size(); ++i) out[i] *= gelu_slope(input[i]);
    } else if ((epilogue & CUBLASLT_EPILOGUE_GELU) != 0) {
      if (aux != nullptr) gelu_input().write(0, out);
      std::ranges::transform(out, out.begin(), gelu);
    } else if (sums_b()) {
      std::vector<double> sums(n);
      for (int64_t i = 0; i < n * k; ++i) sums[i / k] += right[i];
      bias_column().write(0, sums);
    }
    d.write(index, out);
  }
};

void enqueue_product(Product product, const void* alpha, const void* beta, cudaStream_t stream) {
  const int device = device_of_stream(stream);
  require(device == current_device(), "the stream's device is not current");
  product.check_shapes_and_types();
  for (const Matrices& matrices : {product.a, product.b, product.c, product.d}) {
    matrices.check(device, product.batch);
  }
  if (product.bias != nullptr) product.bias_column().check(device, 1);
  if (product.aux != nullptr) product.gelu_input().check(device, 1);
  const Matrices& d = product.d;
  const bool side_by_side = d.stride >= d.rows && (product.batch - 1) * d.stride + d.rows <= d.ld;
  require(product.batch == 1 || d.stride >= d.span() || side_by_side, "the outputs overlap");
  const auto scalar = [&](const void* value) {
    return product.compute == CUBLAS_COMPUTE_64F ? *static_cast<const double*>(value)
                                                 : *static_cast<const float*>(value);
  };
  product.alpha = scalar(alpha);
  product.beta = scalar(beta);
  count(product.cost());
  enqueue(stream, {only(device), [product] {
                     for (int64_t index = 0; index < product.batch; ++index) product.run(index);
                   }});
}

// What cuBLASLt's opaque descriptors hold.
struct Operation {
  cublasComputeType_t compute;
  int32_t op_a = CUBLAS_OP_N, op_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void *bias = nullptr, *aux = nullptr;
  int64_t aux_ld = 0;
};

/// An algorithm is a copy of the preferences, and needs all that they promised.
struct Preferences {
  uint64_t workspace = 0;
  std::array<uint32_t, 4> alignments{256, 256, 256, 256};
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
};
static_assert(sizeof(Preferences) <= sizeof(cublasLtMatmulAlgo_t));

template <class T, class Opaque>
T& contents(Opaque* descriptor) {
  require(descriptor != nullptr, "a descriptor is null");
  return *reinterpret_cast<T*>(descriptor);
}

template <class T, class Opaque>
cublasStatus_t create(const Call& call, Opaque** descriptor, const T& value) {
  if (call.fails()) return CUBLAS_STATUS_ALLOC_FAILED;
  *descriptor = reinterpret_cast<Opaque*>(new T(value));
  return CUBLAS_STATUS_SUCCESS;
}

template <class T, class Opaque>
cublasStatus_t destroy(const Call& /*call*/, Opaque* descriptor) {
  delete &contents<T>(descriptor);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t set(T& attribute, const void* value, size_t bytes) {
  require(bytes == sizeof(T), "an attribute has the wrong size");
  std::memcpy(static_cast<void*>(&attribute), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

Product product_of(cublasLtMatmulDesc_t descriptor, std::array<cublasLtMatrixLayout_t, 4> layouts) {
  const auto& operation = contents<Operation>(descriptor);
  Product product{contents<Matrices>(layouts[0]), contents<Matrices>(layouts[1]),
                  contents<Matrices>(layouts[2]), contents<Matrices>(layouts[3]),
                  operation.compute};
  product.a.transposed = operation.op_a != CUBLAS_OP_N;
  product.b.transposed = operation.op_b != CUBLAS_OP_N;
  const uint32_t epilogue = product.epilogue = operation.epilogue;
  constexpr uint32_t kAux = CUBLASLT_EPILOGUE_GELU_AUX & ~CUBLASLT_EPILOGUE_GELU;
  require(epilogue == CUBLASLT_EPILOGUE_DEFAULT || epilogue == CUBLASLT_EPILOGUE_BIAS ||
              epilogue == CUBLASLT_EPILOGUE_DGELU || product.sums_b() ||
              (epilogue & ~(kAux | CUBLASLT_EPILOGUE_BIAS)) == CUBLASLT_EPILOGUE_GELU,
          "the stand-in lacks this epilogue");
  if ((epilogue & CUBLASLT_EPILOGUE_BIAS) != 0 || product.sums_b()) {
    require(operation.bias != nullptr, "the bias pointer is not set");
    product.bias = operation.bias;
  }
  if ((epilogue & kAux) != 0) {
    require(operation.aux != nullptr && operation.aux_ld % 8 == 0,
            "the auxiliary matrix is not set, or its leading dimension is no multiple of 8");
    product.aux = operation.aux;
    product.aux_ld = operation.aux_ld;
  }
  return product;
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return create(Call("cublasCreate"), handle, cublasContext{current_device()});
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  return destroy<cublasContext>(Call("cublasDestroy"), handle);
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId) {
  const Call call("cublasSetStream");
  require(device_of_stream(streamId) == handle->device, "the stream is another device's");
  handle->stream = streamId;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace,
                                  size_t workspaceSizeInBytes) {
  const Call call("cublasSetWorkspace");
  require(handle->stream != nullptr, "cublasSetStream, which comes later, resets the workspace");
  require_extent(handle->device, workspace, workspaceSizeInBytes, 256);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  const Call call(__func__);
  handle->tf32 =
      (mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) == CUBLAS_TF32_TENSOR_OP_MATH;
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_SUCCESS ? "success" : "the function failed";
}

cublasStatus_t cublasGemmStridedBatchedEx_64(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int64_t m, int64_t n,
    int64_t k, const void* alpha, const void* A, cudaDataType Atype, int64_t lda, long long strideA,
    const void* B, cudaDataType Btype, int64_t ldb, long long strideB, const void* beta, void* C,
    cudaDataType Ctype, int64_t ldc, long long strideC, int64_t batchCount,
    cublasComputeType_t computeType, cublasGemmAlgo_t /*algo*/) {
  const Call call(__func__);
  if (call.fails()) return CUBLAS_STATUS_EXECUTION_FAILED;
  if (handle->tf32 && Atype == CUDA_R_32F) computeType = CUBLAS_COMPUTE_32F_FAST_TF32;
  const Matrices out{Ctype, m, n, ldc, C, strideC};
  enqueue_product(
      {operand(Atype, transa, m, k, lda, A, strideA), operand(Btype, transb, k, n, ldb, B, strideB),
       out, out, computeType, batchCount},
      alpha, beta, handle->stream);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* lightHandle) {
  return create(Call(__func__), lightHandle, cublasLtContext{});
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmulDesc,
                                        cublasComputeType_t computeType, cudaDataType_t scaleType) {
  const Call call(__func__);
  require(scaleType == (computeType == CUBLAS_COMPUTE_64F ? CUDA_R_64F : CUDA_R_32F),
          "the scale type does not suit the compute type");
  return create(call, matmulDesc, Operation{computeType});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
  return destroy<Operation>(Call(__func__), matmulDesc);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void* buf,
                                              size_t sizeInBytes) {
  const Call call(__func__);
  auto& operation = contents<Operation>(matmulDesc);
  switch (attr) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return set(operation.op_a, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_TRANSB: return set(operation.op_b, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return set(operation.epilogue, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return set(operation.bias, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER: return set(operation.aux, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD: return set(operation.aux_ld, buf, sizeInBytes);
    default: misuse("the stand-in does not know this attribute");
  }
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* matLayout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld) {
  return create(Call(__func__), matLayout,
                Matrices{type, static_cast<int64_t>(rows), static_cast<int64_t>(cols), ld});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
  return destroy<Matrices>(Call(__func__), matLayout);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* pref) {
  return create(Call(__func__), pref, Preferences{});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
  return destroy<Preferences>(Call(__func__), pref);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void* buf, size_t sizeInBytes) {
  const Call call(__func__);
  auto& [workspace, alignments, schemes] = contents<Preferences>(pref);
  switch (attr) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return set(workspace, buf, sizeInBytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return set(schemes, buf, sizeInBytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return set(alignments[0], buf, sizeInBytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return set(alignments[1], buf, sizeInBytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return set(alignments[2], buf, sizeInBytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return set(alignments[3], buf, sizeInBytes);
    default: misuse("the stand-in does not know this attribute");
  }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t /*lightHandle*/, cublasLtMatmulDesc_t operationDesc,
    cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc,
    cublasLtMatrixLayout_t Ddesc, cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int* returnAlgoCount) {
  const Call call(__func__);
  require(requestedAlgoCount > 0, "no algorithm was asked for");
  product_of(operationDesc, {Adesc, Bdesc, Cdesc, Ddesc}).check_shapes_and_types();
  *returnAlgoCount = 0;
  if (call.fails()) return CUBLAS_STATUS_NOT_SUPPORTED;
  const auto& preferences = contents<Preferences>(preference);
  heuristicResultsArray[0] = {.workspaceSize = preferences.workspace};
  std::memcpy(&heuristicResultsArray[0].algo, &preferences, sizeof preferences);
  *returnAlgoCount = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void* alpha, const void* A, cublasLtMatrixLayout_t Adesc,
                              const void* B, cublasLtMatrixLayout_t Bdesc, const void* beta,
                              const void* C, cublasLtMatrixLayout_t Cdesc, void* D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t* algo,
                              void* workspace, size_t workspaceSizeInBytes, cudaStream_t stream) {
  const Call call(__func__);
  if (call.fails()) return CUBLAS_STATUS_EXECUTION_FAILED;
  require(lightHandle != nullptr && algo != nullptr, "the handle or the algorithm is null");
  Preferences promised;
  std::memcpy(static_cast<void*>(&promised), algo, sizeof promised);
  require(workspaceSizeInBytes >= promised.workspace, "the workspace is smaller than was promised");
  if (workspaceSizeInBytes > 0) {
    require_extent(current_device(), workspace, workspaceSizeInBytes, 256);
  }
  const std::array<const void*, 4> pointers{A, B, C, D};
  for (size_t i = 0; i < pointers.size(); ++i) {
    require_extent(current_device(), pointers[i], 1, promised.alignments[i]);
  }
  Product product = product_of(computeDesc, {Adesc, Bdesc, Cdesc, Ddesc});
  product.a.data = A;
  product.b.data = B;
  product.c.data = C;
  product.d.data = D;
  enqueue_product(product, alpha, beta, stream);
  return CUBLAS_STATUS_SUCCESS;
}
