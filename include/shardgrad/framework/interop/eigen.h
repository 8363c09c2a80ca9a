// Tensors and Eigen's dense matrices, vectors and arrays, sharing memory. Needs Eigen 3.4 or later.
// Autograd does not see what Eigen writes.
#pragma once

#include <shardgrad/framework/detail/shared_array.h>

#include <Eigen/Core>

namespace shardgrad {

namespace detail {

template <class T>
concept EigenElement =
    Element<T> || std::is_same_v<T, Eigen::half> || std::is_same_v<T, Eigen::bfloat16>;

/// A Matrix, Array, Map or Ref, or a block or transpose of one: not a product, say.
template <class M>
concept EigenMemory = EigenElement<typename M::Scalar> &&
                      (static_cast<unsigned>(M::Flags) & Eigen::DirectAccessBit) != 0;

template <EigenElement T>
constexpr DType eigen_dtype() {
  if constexpr (Element<T>) {
    return dtype_of<T>();
  } else {
    return std::is_same_v<T, Eigen::half> ? DType::float16 : DType::bfloat16;
  }
}

template <class M>
Tensor borrow_eigen(M& matrix, std::function<void()> release) {
  using Scalar = typename M::Scalar;
  constexpr bool kIsVector = M::IsVectorAtCompileTime;
  return borrow("from_eigen",
                {.data = const_cast<Scalar*>(matrix.data()),
                 .device = cpu(),
                 .dtype = eigen_dtype<Scalar>(),
                 .shape = kIsVector ? Shape{matrix.size()} : Shape{matrix.rows(), matrix.cols()},
                 .strides = kIsVector ? Shape{matrix.innerStride()}
                                      : Shape{matrix.rowStride(), matrix.colStride()},
                 .writable = !std::is_const_v<std::remove_pointer_t<decltype(matrix.data())>>},
                std::move(release));
}

using EigenStride = Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>;

/// The tensor's memory in two dimensions, if an M can be laid over it.
template <class M>
SharedArray lend_to_eigen(const Tensor& tensor) {
  SharedArray array = lend("to_eigen", tensor);
  const auto refuse = [&](const std::string& why) {
    throw ValueError("to_eigen: a tensor of " + to_string(tensor.spec()) + " " + why);
  };
  if (!array.device.is_cpu()) {
    throw DeviceError("to_eigen: the tensor is on " + to_string(array.device) + "; use to(cpu())");
  }
  constexpr DType kDType = eigen_dtype<typename M::Scalar>();
  if (array.dtype != kDType) refuse("cannot be seen as " + to_string(kDType));
  if (!array.writable && !std::is_const_v<M>) refuse("is read-only, so ask for a const matrix");
  if (array.shape.size() > 2) refuse("has more than two dimensions; reshape it or take a slice");

  const bool is_row = M::RowsAtCompileTime == 1 && array.shape.size() == 1;
  if (is_row) {
    array.shape = {1, array.shape[0]};
    array.strides = {1, array.strides[0]};
  }
  while (array.shape.size() < 2) {
    array.shape.push_back(1);
    array.strides.push_back(1);
  }
  const Shape fixed{M::RowsAtCompileTime, M::ColsAtCompileTime};
  const Shape most{M::MaxRowsAtCompileTime, M::MaxColsAtCompileTime};
  for (const int64_t dim : {0, 1}) {
    const int64_t size = array.shape[dim];
    if (most[dim] != Eigen::Dynamic && (size > most[dim] || size < fixed[dim])) {
      refuse("does not fit a type with " + std::string(fixed[dim] < 0 ? "at most " : "") +
             std::to_string(most[dim]) + (dim == 0 ? " row(s)" : " column(s)"));
    }
    // Eigen::Ref takes a stride of 0 to mean "dense", and would read past the end.
    if (size > 1 && array.strides[dim] == 0 && tensor.numel() > 0) {
      refuse("repeats its elements; use contiguous()");
    }
  }
  return array;
}

}  // namespace detail

/// A tensor over the elements of a Matrix, Array, Map or Ref, or of a block or transpose of one.
/// They must outlive it and stay where they are, but a temporary Matrix or Array is taken over.
/// Vector types give one dimension and others two. What is const gives a read-only tensor.
template <class M>
  requires detail::EigenMemory<std::remove_cvref_t<M>>
[[nodiscard]] Tensor from_eigen(M&& matrix) {
  using Bare = std::remove_cvref_t<M>;
  if constexpr (!std::is_reference_v<M> && std::is_base_of_v<Eigen::PlainObjectBase<Bare>, Bare>) {
    const auto owned = std::make_shared<Bare>(std::forward<M>(matrix));
    return detail::borrow_eigen(*owned, [owned] {});
  } else {
    return detail::borrow_eigen(matrix, {});
  }
}

/// An Eigen::Map of a tensor's elements, which keeps them alive. Assigning to it writes them.
template <class M>
  requires detail::EigenMemory<M>
class EigenView : public Eigen::Map<M, Eigen::Unaligned, detail::EigenStride> {
 public:
  using Map = Eigen::Map<M, Eigen::Unaligned, detail::EigenStride>;

  explicit EigenView(const Tensor& tensor) : Map(map_of(tensor)), owner_(tensor.detach()) {}
  EigenView(const EigenView&) = default;
  ~EigenView() = default;

  using Map::operator=;
  EigenView& operator=(const EigenView& other) {
    Map::operator=(other);
    return *this;
  }

 private:
  static Map map_of(const Tensor& tensor) {
    const detail::SharedArray array = detail::lend_to_eigen<M>(tensor);
    const int64_t inner = M::IsRowMajor ? 1 : 0;
    return Map(static_cast<typename M::Scalar*>(array.data), array.shape[0], array.shape[1],
               detail::EigenStride(array.strides[1 - inner], array.strides[inner]));
  }

  Tensor owner_;
};

/// to_eigen<Eigen::MatrixXf>(x), or to_eigen<const Eigen::VectorXd>(x) to read only. The tensor is
/// on one CPU device, with any strides. One dimension is a column, unless M is a row vector.
template <class M>
[[nodiscard]] EigenView<M> to_eigen(const Tensor& tensor) {
  return EigenView<M>(tensor);
}

}  // namespace shardgrad
