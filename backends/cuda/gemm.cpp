// Strided products in cuBLAS's terms. A row-major matrix is its own transpose in column-major, so
// out = a x b is asked for as out' = b' x a'.
#include "backends/cuda/gemm.h"

#include "backends/api/loop.h"
#include "backends/api/staged.h"
#include "backends/cuda/blas.h"
#include "backends/cuda/context.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/tensor_cores.h"

namespace shardgrad::detail::cuda {
namespace {

// Whether each row is contiguous, and comes after the one before.
bool lies_in_rows(const Strided& matrix) {
  return (matrix.shape[-1] == 1 || matrix.strides[-1] == 1) &&
         (matrix.shape[-2] == 1 || matrix.strides[-2] >= matrix.shape[-1]);
}

bool suits_blas(const Strided& matrix) {
  return lies_in_rows(matrix) || lies_in_rows(transposed(matrix));
}

BlasMatrix describe(const Strided& matrix) {
  const bool flipped = !lies_in_rows(matrix);
  const Strided& rows = flipped ? transposed(matrix) : matrix;
  // The stride of a single row is arbitrary.
  return {matrix.data, matrix.dtype, flipped,
          rows.shape[-2] == 1 ? rows.shape[-1] : rows.strides[-2], 0};
}

Staged operand(const Strided& matrix) {
  if (suits_blas(matrix)) return Staged(matrix);
  return Staged::input(matrix, {matrix.dtype, distinct_matrices(matrix)});
}

// Has `call` do one strided batch for each index of the batch dimensions that do not fit in it.
void for_each_batch(const Strided& out, const Strided& a, const Strided& b,
                    FunctionRef<void(Blas&, const BlasProduct&)> call) {
  const Loop batches(out.shape, {&out, &a, &b}, 0, DimSet({-2, -1}, out.shape));
  SmallVector<Loop::Dim, 4> dims = batches.dims();
  Loop::Dim whole{1, {}};
  Loop::Dim* longest = &whole;
  for (Loop::Dim& dim : dims) {
    const bool fits = dim.strides[0] > 0 && dim.strides[1] >= 0 && dim.strides[2] >= 0;
    if (fits && dim.size > longest->size) longest = &dim;
  }
  std::swap(whole, *longest);

  BlasProduct product{describe(out), describe(b), describe(a), out.shape[-1],
                      out.shape[-2], a.shape[-1], whole.size};
  product.c.batch_stride = whole.strides[0];
  product.b.batch_stride = whole.strides[1];
  product.a.batch_stride = whole.strides[2];
  for (int64_t number = 0; number < batches.count() / whole.size; ++number) {
    Loop::Offsets offsets{};
    int64_t rest = number;
    for (const Loop::Dim& dim : dims) {
      for (size_t i = 0; i < 3; ++i) offsets[i] += rest % dim.size * dim.strides[i];
      rest /= dim.size;
    }
    product.c.data = out.at(offsets[0]);
    product.b.data = a.at(offsets[1]);
    product.a.data = b.at(offsets[2]);
    call(Context::of(out).blas(), product);
  }
}

void run_product(const Strided& out, const Strided& a, const Strided& b, bool accumulate) {
  if (lies_in_rows(out)) {
    return for_each_batch(
        out, *operand(a), *operand(b),
        [&](Blas& blas, const BlasProduct& product) { blas.multiply(product, accumulate); });
  }
  if (suits_blas(out))
    return run_product(transposed(out), transposed(b), transposed(a), accumulate);
  const Staged::Form dense{out.dtype, out.shape};
  const Staged result = accumulate ? Staged::input(out, dense) : Staged::output(out, dense);
  run_product(*result, a, b, accumulate);
  result.write_back();
}

// False, with nothing done, if the bias cannot be added as the product is stored.
bool run_with_epilogue(const Strided& out, const Strided& a, const Strided& b,
                       const Strided& bias) {
  const int64_t columns = out.shape[-1];
  if (!lies_in_rows(out) || out.numel() != out.shape[-2] * columns) return false;
  if (bias.numel() != columns || bias.rank() == 0 || bias.shape[-1] != columns) return false;
  const Staged row = Staged::input(bias, out.dtype, Staged::Layout::row_major);
  bool done = false;
  for_each_batch(out, *operand(a), *operand(b), [&](Blas& blas, const BlasProduct& product) {
    done = blas.multiply_with(product, {CUBLASLT_EPILOGUE_BIAS, row->data});
  });
  return done;
}

// cuBLAS has no wide integers, so these products are reductions over (batch..., m, n, k).
void multiply_integers(const Strided& out, const Strided& a, const Strided& b,
                       const Strided* bias) {
  if (bias == &out) {
    const Scratch before(*out.device, out.dtype, out.shape);
    copy(*before, out);
    return multiply_integers(out, a, b, &*before);
  }
  const auto with_new_dim = [](Strided array, int64_t dim) {
    const auto inserted = [&](const Shape& sizes, int64_t value) {
      const int64_t at = rank(sizes) + dim + 1;
      return concat(concat(sub_shape(sizes, 0, at), {value}), sub_shape(sizes, at, rank(sizes)));
    };
    array.shape = inserted(array.shape, 1);
    array.strides = inserted(array.strides, 0);
    return array;
  };
  const Strided rows = with_new_dim(a, -2);
  const Strided columns = with_new_dim(transposed(b), -3);
  out.backend().reduce(with_new_dim(out, -1), Combine::sum,
                       {Formula::mul, DType::int64, {rows, columns}},
                       concat(out.shape, {a.shape[-1]}));
  if (bias != nullptr) out.backend().map(out, {Formula::add, DType::int64, {out, *bias}});
}

}  // namespace

void multiply(const Strided& out, const Strided& a, const Strided& b, const Strided* bias) {
  if (out.numel() == 0) return;
  if (bias == nullptr) return a.shape[-1] == 0 ? fill(out, 0) : run_product(out, a, b, false);
  if (a.shape[-1] > 0 && run_with_epilogue(out, a, b, *bias)) return;
  copy(out, *bias);
  add_product(out, a, b);
}

void add_product(const Strided& out, const Strided& a, const Strided& b) {
  if (out.numel() > 0 && a.shape[-1] > 0) run_product(out, a, b, true);
}

void multiply(const Product& product) {
  if (product.accumulate) return add_product(product.out, product.a, product.b);
  multiply(product.out, product.a, product.b, product.bias);
}

bool multiply_with_gelu(const Product& product, const Strided* input, bool backward) {
  const auto is_whole = [](const Strided& matrix) {
    return lies_in_rows(matrix) && matrix.has_aligned_rows() &&
           matrix.shape[-1] * element_size(matrix.dtype) % kRowAlignment == 0;
  };
  const auto is_whole_either_way = [&](const Strided& matrix) {
    return is_whole(lies_in_rows(matrix) ? matrix : transposed(matrix));
  };
  if (product.a.shape[-1] == 0 || !is_whole(product.out) ||
      (input != nullptr && !is_whole(*input)) || !is_whole_either_way(product.a) ||
      !is_whole_either_way(product.b)) {
    return false;
  }
  BlasEpilogue epilogue{
      backward ? CUBLASLT_EPILOGUE_DGELU
               : (input != nullptr ? CUBLASLT_EPILOGUE_GELU_AUX : CUBLASLT_EPILOGUE_GELU)};
  if (input != nullptr) epilogue.gelu_input = describe(*input);
  std::optional<Staged> row;
  if (product.bias != nullptr) {
    epilogue.kind =
        input != nullptr ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_BIAS;
    epilogue.bias =
        row.emplace(Staged::input(*product.bias, product.out.dtype, Staged::Layout::row_major))
            ->data;
  }
  bool done = false;
  for_each_batch(product.out, product.a, product.b, [&](Blas& blas, const BlasProduct& call) {
    done = blas.multiply_with(call, epilogue);
  });
  return done;
}

bool sum_rows_in_last_product(const Strided& out, const Strided& in) {
  if (!is_recording() || !is_half(in.dtype) || out.dtype != DType::float32 ||
      !out.is_contiguous() || !lies_in_rows(in)) {
    return false;
  }
  return Blas::sum_last_factor(Context::of(out), out.data, describe(in), in.shape[1], in.shape[0]);
}

void CudaBackend::gemm(const Strided& out, const Strided& a, const Strided& b,
                       const Strided* addend) {
  if (!is_floating_point(out.dtype)) return multiply_integers(out, a, b, addend);
  const bool accumulate = addend == &out;
  const Strided* bias = accumulate ? nullptr : addend;
  if (is_half(a.dtype) && a.dtype == b.dtype &&
      (out.dtype == a.dtype || out.dtype == DType::float32)) {
    return multiply_on_tensor_cores({out, a, b, bias, accumulate});
  }
  const DType dtype = compute_type(out.dtype);
  constexpr auto kAny = Staged::Layout::any;
  const Staged result =
      accumulate ? Staged::input(out, dtype, kAny) : Staged::output(out, dtype, kAny);
  multiply(
      {*result, *Staged::input(a, dtype, kAny), *Staged::input(b, dtype, kAny), bias, accumulate});
  result.write_back();
}

}  // namespace shardgrad::detail::cuda
