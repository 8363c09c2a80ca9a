// The float64 product, alone in its file because Eigen's is slow to compile.
#define EIGEN_DONT_PARALLELIZE
#define EIGEN_STACK_ALLOCATION_LIMIT 16384  // The caller's stack may be small.
#include <Eigen/Core>

#include "backends/cpu/gemm.h"

namespace shardgrad::detail {
namespace {

template <int kOrder>
using Dense = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, kOrder>;
template <int kOrder>
using View = Eigen::Map<const Dense<kOrder>, Eigen::Unaligned, Eigen::OuterStride<>>;

// Calls `function` with a row-major or column-major view of the matrix, or else of a copy.
template <class Function>
void with_view(Matrix<double> matrix, int64_t rows, int64_t columns, const Function& function) {
  if (matrix.row_stride == 1 && matrix.column_stride >= rows) {
    return function(View<Eigen::ColMajor>(matrix.data, rows, columns, matrix.column_stride));
  }
  Dense<Eigen::RowMajor> copy;
  if (matrix.column_stride != 1 || matrix.row_stride < columns) {
    copy.resize(rows, columns);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) copy(i, j) = *matrix.from(i, j).data;
    }
    matrix = {copy.data(), columns, 1};
  }
  function(View<Eigen::RowMajor>(matrix.data, rows, columns, matrix.row_stride));
}

}  // namespace

void add_product_by_eigen(const Product<double>& product) {
  Eigen::Map<Dense<Eigen::RowMajor>, Eigen::Unaligned, Eigen::OuterStride<>> c(
      product.c.data, product.m, product.n, product.m == 1 ? product.n : product.c.stride);
  with_view(product.a, product.m, product.k, [&](const auto& a) {
    with_view(product.b, product.k, product.n, [&](const auto& b) { c.noalias() += a * b; });
  });
}

}  // namespace shardgrad::detail
