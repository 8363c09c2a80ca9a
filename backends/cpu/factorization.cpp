// Factorisations, by Eigen and in float64 whatever the dtype. Threads share out the batch.

// A program may compile Eigen with other flags, and the linker must not mix its copy with ours.
#define Eigen shardgrad_eigen  // NOLINT(readability-identifier-naming)
#define EIGEN_DONT_PARALLELIZE
#define EIGEN_NO_DEBUG
#define EIGEN_STACK_ALLOCATION_LIMIT 16384  // The caller's stack may be small.
#include <Eigen/Cholesky>
#include <Eigen/Eigenvalues>
#include <Eigen/LU>
#include <Eigen/QR>
#include <Eigen/SVD>
#include <cmath>

#include "backends/base/fail.h"
#include "backends/base/on_host.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {
namespace {

using Dense = Eigen::MatrixXd;

// One matrix of the batch, and where its results go.
class Problem {
 public:
  Problem(std::span<const Strided> outputs, std::span<const Strided> inputs, int64_t index)
      : outputs_(outputs), inputs_(inputs), index_(index) {}

  [[nodiscard]] Dense input(size_t i) const {
    const Strided& array = inputs_[i];
    Dense matrix(array.shape[1], array.shape[2]);
    for (int64_t j = 0; j < matrix.cols() && matrix.size() > 0; ++j) {
      converter(DType::float64, array.dtype)(&matrix(0, j), 1, column_of(array, j),
                                             array.strides[1], matrix.rows());
    }
    return matrix;
  }

  void set(size_t i, const Dense& matrix) const {
    const Strided& array = outputs_[i];
    for (int64_t j = 0; j < matrix.cols() && matrix.size() > 0; ++j) {
      converter(array.dtype, DType::float64)(column_of(array, j), array.strides[1], &matrix(0, j),
                                             1, matrix.rows());
    }
  }

  void set_all_to_nan() const {
    for (const Strided& array : outputs_) fill(array.sliced(0, index_, 1), NAN);
  }

 private:
  [[nodiscard]] std::byte* column_of(const Strided& array, int64_t column) const {
    return array.at(index_ * array.strides[0] + column * array.strides[2]);
  }

  std::span<const Strided> outputs_, inputs_;
  int64_t index_;
};

void check_pivots(const Dense& triangle) {
  if ((triangle.diagonal().array() == 0).any()) fail<ValueError>("a matrix is singular");
}

void solve(const Problem& problem) {
  const Eigen::PartialPivLU<Dense> lu(problem.input(0));
  check_pivots(lu.matrixLU());
  // Eigen reads the first element of a right side, even if it has none.
  if (const Dense b = problem.input(1); b.size() > 0) problem.set(0, lu.solve(b));
}

template <Eigen::UpLoType kPart>
void solve_triangle(const Problem& problem) {
  const Dense a = problem.input(0);
  check_pivots(a);
  if (const Dense b = problem.input(1); b.size() > 0)
    problem.set(0, a.triangularView<kPart>().solve(b));
}

void find_cholesky(const Problem& problem) {
  const Eigen::LLT<Dense> llt(problem.input(0));
  if (llt.info() != Eigen::Success || llt.matrixLLT().diagonal().hasNaN()) {
    fail<ValueError>("a matrix is not positive definite");
  }
  problem.set(0, llt.matrixL());
}

void find_determinant(const Problem& problem) {
  const Eigen::PartialPivLU<Dense> lu(problem.input(0));
  // With the exponent kept apart, since the pivots may overflow where their product does not.
  auto fraction = static_cast<double>(lu.permutationP().determinant());
  int64_t exponent = 0;
  for (const double pivot : lu.matrixLU().diagonal()) {
    int power = 0;
    fraction = std::frexp(fraction * pivot, &power);
    if (std::isfinite(fraction)) exponent += power;
  }
  const double sign =
      fraction == 0 || std::isnan(fraction) ? std::abs(fraction) : std::copysign(1, fraction);
  problem.set(0, Dense::Constant(1, 1, std::scalbln(fraction, exponent)));
  problem.set(1, Dense::Constant(1, 1, sign));
  problem.set(2, Dense::Constant(1, 1, lu.matrixLU().diagonal().array().abs().log().sum()));
}

void find_eigh(const Problem& problem) {
  const Dense a = problem.input(0).triangularView<Eigen::Lower>();
  if (!a.allFinite()) return problem.set_all_to_nan();
  const Eigen::SelfAdjointEigenSolver<Dense> solver(a);
  if (solver.info() != Eigen::Success) fail<ValueError>("the eigenvalues did not converge");
  problem.set(0, solver.eigenvalues().transpose());
  problem.set(1, solver.eigenvectors());
}

void find_svd(const Problem& problem) {
  const Dense a = problem.input(0);
  if (!a.allFinite()) return problem.set_all_to_nan();
  constexpr unsigned kThin = Eigen::ComputeThinU | Eigen::ComputeThinV;
  const auto deliver = [&](const auto& svd) {
    problem.set(0, svd.matrixU());
    problem.set(1, svd.singularValues().transpose());
    problem.set(2, svd.matrixV().transpose());
  };
  // Eigen 3.4.0's divide and conquer can go wrong where values repeat, so its answer is checked.
  const Eigen::BDCSVD<Dense> fast(a, kThin);
  const Dense scaled = fast.matrixU() * fast.singularValues().asDiagonal();
  const Dense error = a - scaled * Dense(fast.matrixV().transpose());
  if (error.allFinite() && error.cwiseAbs().maxCoeff() <= 1e-12 * fast.singularValues()[0])
    return deliver(fast);
  deliver(Eigen::JacobiSVD<Dense>(a, kThin));
}

void find_qr(const Problem& problem) {
  // Eigen squares the entries, so each column is first brought near 1 by a power of two.
  const Dense a = problem.input(0);
  const Eigen::VectorXd units = a.cwiseAbs().colwise().maxCoeff().unaryExpr(
      [](double largest) { return std::isnormal(largest) ? std::exp2(std::logb(largest)) : 1.0; });
  const Eigen::HouseholderQR<Dense> qr(Dense(a * units.cwiseInverse().asDiagonal()));
  const int64_t size = std::min(qr.rows(), qr.cols());
  Dense q = Dense::Identity(qr.rows(), size);
  q.applyOnTheLeft(qr.householderQ());
  problem.set(0, q);
  const Dense r = qr.matrixQR().topRows(size).triangularView<Eigen::Upper>();
  problem.set(1, r * units.asDiagonal());
}

// By Factorization.
constexpr std::array kMethods{solve,
                              solve_triangle<Eigen::Lower>,
                              solve_triangle<Eigen::Upper>,
                              find_cholesky,
                              find_determinant,
                              find_eigh,
                              find_svd,
                              find_qr};

}  // namespace

void CpuBackend::factorize(Factorization kind, std::span<const Strided> outputs,
                           std::span<const Strided> inputs) {
  const int64_t size = inputs[0].shape[1] * inputs[0].shape[2];
  if (size == 0) {
    for (size_t i = 0; i < outputs.size(); ++i)
      fill(outputs[i], i < 2 ? 1 : 0);  // Only a determinant has elements.
    return;
  }
  parallel_ranges(inputs[0].shape[0], grain_for(16 * size), [&](int64_t begin, int64_t end) {
    on_host(size, [&] {
      for (int64_t i = begin; i < end; ++i)
        kMethods[static_cast<size_t>(kind)]({outputs, inputs, i});
    });
  });
}

}  // namespace shardgrad::detail
