#include "backends/cuda/tensor_cores.h"

#include "backends/api/backend.h"
#include "backends/api/staged.h"

namespace shardgrad::detail::cuda {
namespace {

constexpr int64_t kVector = kRowAlignment / 2;  // In 16-bit floats.
// A thinner product mostly waits for memory, so a copy of an operand would only slow it down.
constexpr int64_t kThinnestToAlign = 16, kThinnestToExtend = 512;
// A side this long has its last few elements cut off. A shorter one is copied whole.
constexpr int64_t kLongSide = 1024;

// One of m, n and k, as a dimension of each matrix. 0 means that the matrix lacks it.
struct Side {
  int64_t out, a, b;
};
constexpr Side kM{-2, -2, 0}, kN{-1, 0, -1}, kK{0, -1, -2};

// The dimension along which the matrix is contiguous, as far as cuBLAS will be told.
int64_t inner_dim(const Strided& matrix) {
  return matrix.strides[-2] == 1 && matrix.strides[-1] != 1 ? -2 : -1;
}

Strided in_rows(const Strided& matrix) {
  return inner_dim(matrix) == -1 ? matrix : transposed(matrix);
}

int64_t length_of(const Product& product, Side side) {
  return side.a != 0 ? product.a.shape[side.a] : product.b.shape[side.b];
}

double multiplications(const Product& product) {
  return static_cast<double>(product.out.numel()) * static_cast<double>(length_of(product, kK));
}

// A matrix with aligned rows, and with zeros that extend `dim`, unless that is 0, to whole vectors:
// the matrix itself if it is so already, and else a copy.
Staged padded(const Strided& matrix, int64_t dim, bool read) {
  if (dim == 0 && in_rows(matrix).has_aligned_rows()) return Staged(matrix);
  Shape shape = distinct_matrices(matrix);
  if (dim != 0) shape[dim] = round_up(shape[dim], kVector);
  const bool flipped = inner_dim(matrix) == -2;
  Shape stored = shape;
  if (flipped) std::swap(stored[-1], stored[-2]);
  stored[-1] = round_up(stored[-1], kVector);
  Staged::Form form{matrix.dtype, shape, row_major_strides(stored)};
  if (flipped) std::swap(form.strides[-1], form.strides[-2]);
  return read ? Staged::input(matrix, form) : Staged::output(matrix, form);
}

// Has `next` do the product on matrices that are padded along this side, or only aligned.
void multiply_padded(const Product& product, Side side, FunctionRef<void(const Product&)> next) {
  // The bias is too short for a longer n, so it goes first.
  const bool starts_from_bias = product.bias != nullptr && side.out == -1;
  if (starts_from_bias) copy(product.out, *product.bias);
  const bool accumulate = product.accumulate || starts_from_bias;
  const Staged out = padded(product.out, side.out, accumulate);
  next({*out, *padded(product.a, side.a, true), *padded(product.b, side.b, true),
        starts_from_bias ? nullptr : product.bias, accumulate});
  out.write_back();
}

// `bias` is where the part's bias is kept.
Product part_of(Product product, Side side, Range range, Strided& bias) {
  if (side.out != 0) product.out = product.out.sliced(side.out, range);
  if (side.a != 0) product.a = product.a.sliced(side.a, range);
  if (side.b != 0) product.b = product.b.sliced(side.b, range);
  if (side.out == -1 && product.bias != nullptr)
    product.bias = &(bias = product.bias->sliced(-1, range));
  return product;
}

bool is_ragged(const Product& product, Side side) {
  return length_of(product, side) % kVector != 0 &&
         (side.out == inner_dim(product.out) || side.a == inner_dim(product.a) ||
          side.b == inner_dim(product.b));
}

// The rows are aligned already.
void multiply_in_whole_vectors(const Product& product, double least) {
  if (multiplications(product) < least) return multiply(product);
  const auto again = [&](const Product& part) { multiply_in_whole_vectors(part, least); };
  for (const Side side : {kK, kN, kM}) {
    if (!is_ragged(product, side)) continue;
    const int64_t length = length_of(product, side);
    if (length >= kLongSide) {
      const int64_t whole = length - length % kVector;
      Strided bias;
      multiply_padded(part_of(product, side, {whole, length}, bias), side, again);
      Product rest = part_of(product, side, {0, whole}, bias);
      if (side.out == 0) rest = {rest.out, rest.a, rest.b, nullptr, true};
      return again(rest);
    }
    const auto is_thick = [&](Side other) {
      return length_of(product, other) >= kThinnestToExtend;
    };
    if (std::ranges::count_if(std::array{kM, kN, kK}, is_thick) - (is_thick(side) ? 1 : 0) == 2) {
      return multiply_padded(product, side, again);
    }
  }
  multiply(product);
}

}  // namespace

void multiply_on_tensor_cores(const Product& product, Thresholds thresholds) {
  const int64_t thinnest =
      std::min({length_of(product, kM), length_of(product, kN), length_of(product, kK)});
  if (thinnest < kThinnestToAlign || multiplications(product) < thresholds.to_align) {
    return multiply(product);
  }
  multiply_padded(product, {}, [&](const Product& aligned) {
    multiply_in_whole_vectors(aligned, thresholds.to_cut);
  });
}

}  // namespace shardgrad::detail::cuda
