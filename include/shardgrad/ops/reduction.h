#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad {

/// Integers and booleans sum and multiply as int64.
[[nodiscard]] Tensor sum(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
[[nodiscard]] Tensor prod(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
[[nodiscard]] Tensor mean(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// NaN wins, and ties share the gradient equally.
[[nodiscard]] Tensor amax(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
[[nodiscard]] Tensor amin(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
[[nodiscard]] Tensor logsumexp(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
[[nodiscard]] Tensor any(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
[[nodiscard]] Tensor all(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

struct VarOptions {
  ByName _ = ByName();
  bool keepdim = false;
  int64_t correction = 1;  ///< The divisor is the count less this.
};
[[nodiscard]] Tensor var(const Tensor& x, const Dims& dims = {}, const VarOptions& options = {});
[[nodiscard]] Tensor stddev(const Tensor& x, const Dims& dims = {}, const VarOptions& options = {});
[[nodiscard]] Tensor vector_norm(const Tensor& x, double ord = 2, const Dims& dims = {},
                                 bool keepdim = false);

/// The first of equal values. With no dimension, an index into the flattened tensor.
[[nodiscard]] Tensor argmax(const Tensor& x, std::optional<int64_t> dim = {}, bool keepdim = false);
[[nodiscard]] Tensor argmin(const Tensor& x, std::optional<int64_t> dim = {}, bool keepdim = false);

/// Whether |a - b| <= atol + rtol * |b| everywhere.
[[nodiscard]] bool allclose(const Tensor& a, const Tensor& b, double rtol = 1e-5,
                            double atol = 1e-8);

}  // namespace shardgrad
