#include <shardgrad/framework/interop/eigen.h>

#include "tests/support/tensors.h"

using namespace testing;
using Eigen::MatrixXf;
using Eigen::VectorXf;

namespace {

template <class M = MatrixXf>
M one_to_six() {
  return M{{1, 2, 3}, {4, 5, 6}};
}

template <class M>
concept Shareable = requires(M&& matrix) { from_eigen(std::forward<M>(matrix)); };
static_assert(Shareable<MatrixXf&> && Shareable<Eigen::Ref<const VectorXf>>);
static_assert(!Shareable<decltype(MatrixXf() * MatrixXf())> && !Shareable<Eigen::MatrixXcf&>);

}  // namespace

TEST_CASE("from_eigen sees a matrix in either order, in place") {
  MatrixXf columns = one_to_six();
  auto rows = one_to_six<Eigen::Array<double, 2, 3, Eigen::RowMajor>>();
  const Tensor x = from_eigen(columns);
  const Tensor y = from_eigen(rows);
  CHECK(x.spec() == TensorSpec{DType::float32, {2, 3}});
  CHECK(y.spec() == TensorSpec{DType::float64, {2, 3}});
  CHECK_VALUES(x, Numbers{1, 2, 3, 4, 5, 6});
  CHECK_VALUES(y, Numbers{1, 2, 3, 4, 5, 6});

  columns(0, 1) = 20;
  x(1) += 10;
  CHECK_VALUES(x, Numbers{1, 20, 3, 14, 15, 16});
  CHECK(columns(1, 2) == 16);
}

TEST_CASE("from_eigen takes blocks, transposes, maps and refs") {
  MatrixXf m = one_to_six();
  CHECK_VALUES(from_eigen(m.transpose()), floats({1, 4, 2, 5, 3, 6}, Shape{3, 2}));
  CHECK_VALUES(from_eigen(m.block(0, 1, 1, 2)), floats({2, 3}, Shape{1, 2}));
  CHECK_VALUES(from_eigen(m.row(1)), floats({4, 5, 6}));
  CHECK_VALUES(from_eigen(m.col(2)), floats({3, 6}));
  CHECK_VALUES(from_eigen(m.diagonal()), floats({1, 5}));
  CHECK_VALUES(from_eigen(Eigen::Ref<MatrixXf>(m.rightCols(2))), Numbers{2, 3, 5, 6});
  using EveryThird = Eigen::Map<VectorXf, Eigen::Unaligned, Eigen::InnerStride<3>>;
  CHECK_VALUES(from_eigen(EveryThird(m.data(), 2)), floats({1, 5}));
  CHECK(from_eigen(MatrixXf(0, 3)).shape() == Shape{0, 3});

  from_eigen(m.col(1)).fill_(0);
  CHECK(m.sum() == 14);
}

TEST_CASE("from_eigen keeps what is const read-only, and owns a temporary") {
  const MatrixXf fixed = one_to_six();
  CHECK_ERROR(ValueError, from_eigen(fixed).fill_(0), "read-only");
  CHECK_ERROR(ValueError, from_eigen(fixed.row(0)).fill_(0), "read-only");
  CHECK_ERROR(ValueError, from_eigen(Eigen::Map<const VectorXf>(fixed.data(), 6)).fill_(0),
              "read-only");

  MatrixXf moved = fixed;
  const float* memory = moved.data();
  const Tensor owner = from_eigen(std::move(moved));
  const Tensor small = from_eigen(Eigen::Vector2i(7, 8));
  const Tensor evaluated = from_eigen((fixed * 2).eval());
  CHECK(owner.unsafe_ptr<float>() == memory);
  CHECK_VALUES(owner + evaluated, Numbers{3, 6, 9, 12, 15, 18});
  CHECK(small.to_vector<int>() == std::vector{7, 8});
}

TEST_CASE("two tensors over one matrix may be copied into each other") {
  MatrixXf m{{1, 2, 3}, {4, 5, 6}, {7, 8, 9}};
  from_eigen(m).copy_(from_eigen(m.transpose()));
  CHECK(m == MatrixXf{{1, 4, 7}, {2, 5, 8}, {3, 6, 9}});
  from_eigen(m.rightCols(2)) += from_eigen(m.leftCols(2));
  CHECK(m == MatrixXf{{1, 5, 11}, {2, 7, 13}, {3, 9, 15}});
}

TEST_CASE("Eigen's 16-bit floats are ours") {
  Eigen::Vector<Eigen::half, 2> halves(Eigen::half(1.5F), Eigen::half(-3.0F));
  CHECK_VALUES(from_eigen(halves), Numbers{1.5, -3});
  const auto brains =
      to_eigen<Eigen::VectorX<Eigen::bfloat16>>(from_eigen(halves).to(DType::bfloat16));
  CHECK(static_cast<float>(brains(1)) == -3);
}

TEST_CASE("to_eigen sees any strides, in place") {
  const Tensor x = floats({1, 2, 3, 4, 5, 6}, Shape{2, 3});
  CHECK(to_eigen<MatrixXf>(x) == one_to_six());
  CHECK(to_eigen<const Eigen::Matrix<float, 2, 3, Eigen::RowMajor>>(x) == one_to_six());
  CHECK(to_eigen<MatrixXf>(transpose(x, 0, 1)) == one_to_six().transpose());
  CHECK(to_eigen<MatrixXf>(x(Slice{}, Slice{0, 3, 2})) == MatrixXf{{1, 3}, {4, 6}});
  CHECK(to_eigen<VectorXf>(x(Slice{}, 1)) == Eigen::Vector2f(2, 5));
  CHECK(to_eigen<Eigen::RowVectorXf>(x(Slice{}, 1)) == Eigen::RowVector2f(2, 5));
  CHECK(to_eigen<MatrixXf>(x(1)) == Eigen::Vector3f(4, 5, 6));
  CHECK(to_eigen<VectorXf>(x(1, 2)).value() == 6);
  CHECK(to_eigen<MatrixXf>(zeros({3, 0})).rows() == 3);

  to_eigen<MatrixXf>(x).col(0).setZero();
  to_eigen<VectorXf>(x(0)) = to_eigen<VectorXf>(x(1));
  to_eigen<Eigen::ArrayXf>(x(1)) = Eigen::ArrayXf::Constant(3, 9);
  CHECK_VALUES(x, Numbers{0, 5, 6, 9, 9, 9});
}

TEST_CASE("to_eigen keeps the memory alive") {
  const int64_t before = memory_stats(cpu()).live_bytes;
  {
    const auto view = to_eigen<const VectorXf>(full({1000}, 2.0));
    CHECK(memory_stats(cpu()).live_bytes >= before + 4000);
    CHECK(view.sum() == 2000);
  }
  CHECK(memory_stats(cpu()).live_bytes == before);
}

TEST_CASE("to_eigen refuses what it cannot show") {
  const Tensor x = zeros({2, 3});
  const Tensor sharded = x.to(split_on(line(2), 0));
  using AtMostTwo = Eigen::Matrix<float, Eigen::Dynamic, 1, 0, 2, 1>;
  CHECK_ERROR(ValueError, to_eigen<MatrixXf>(Tensor()), "to_eigen", "undefined");
  CHECK_ERROR(ValueError, to_eigen<Eigen::MatrixXd>(x), "float32", "float64");
  CHECK_ERROR(ValueError, to_eigen<MatrixXf>(zeros({1, 2, 3})), "two dimensions");
  CHECK_ERROR(ValueError, to_eigen<VectorXf>(x), "[2, 3]", "1 column");
  CHECK_ERROR(ValueError, to_eigen<Eigen::Matrix3f>(x), "3 row");
  CHECK_ERROR(ValueError, to_eigen<AtMostTwo>(x(0)), "at most 2 row");
  CHECK_ERROR(ValueError, to_eigen<const MatrixXf>(expand(x(0), {4, 3})), "contiguous()");
  CHECK_ERROR(ShardingError, to_eigen<MatrixXf>(sharded), "to_eigen", "local(position)");
  CHECK_ERROR(ValueError, to_eigen<MatrixXf>(sharded.local(1)), "read-only", "const");
  CHECK(to_eigen<const MatrixXf>(sharded.local(1)).rows() == 1);
}

TEST_CASE("an op on a mesh sees what Eigen has written since the last one") {
  MatrixXf host = MatrixXf::Ones(4, 2);
  const Tensor borrowed = from_eigen(host);
  const Tensor lent = ones({4, 2});
  const Tensor weight = ones({2, 2}).to(split_on(line(2), 1));
  const auto total = [&](const Tensor& x) { return sum(matmul(x, weight)).item<float>(); };
  CHECK(total(borrowed) == 16);
  CHECK(total(lent) == 16);
  host *= 3;
  to_eigen<MatrixXf>(lent) *= 5;
  CHECK(total(borrowed) == 48);
  CHECK(total(lent) == 80);
}

TEST_CASE("an optimizer trains a parameter inside the host's matrix") {
  MatrixXf host = one_to_six();
  const Tensor weight = from_eigen(host).set_requires_grad();
  optim::SGD optimizer({weight}, {.lr = 0.25});
  sum(square(weight)).backward();
  optimizer.step();
  CHECK(to_eigen<const MatrixXf>(weight.grad()) == one_to_six() * 2);
  CHECK(host == one_to_six() / 2);
}
