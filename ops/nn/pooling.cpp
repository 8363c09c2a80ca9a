#include <shardgrad/framework/views.h>
#include <shardgrad/ops/nn/pooling.h>

#include "backends/api/shapes.h"

namespace shardgrad::nn {

using namespace detail;

MaxPool1d::MaxPool1d(Dims kernel, PoolOptions options)
    : kernel_(std::move(kernel)), options_(std::move(options)) {}
Tensor MaxPool1d::operator()(const Tensor& x) const { return max_pool1d(x, kernel_, options_); }

MaxPool2d::MaxPool2d(Dims kernel, PoolOptions options)
    : kernel_(std::move(kernel)), options_(std::move(options)) {}
Tensor MaxPool2d::operator()(const Tensor& x) const { return max_pool2d(x, kernel_, options_); }

AvgPool1d::AvgPool1d(Dims kernel, PoolOptions options)
    : kernel_(std::move(kernel)), options_(std::move(options)) {}
Tensor AvgPool1d::operator()(const Tensor& x) const { return avg_pool1d(x, kernel_, options_); }

AvgPool2d::AvgPool2d(Dims kernel, PoolOptions options)
    : kernel_(std::move(kernel)), options_(std::move(options)) {}
Tensor AvgPool2d::operator()(const Tensor& x) const { return avg_pool2d(x, kernel_, options_); }

AdaptiveAvgPool2d::AdaptiveAvgPool2d(Dims output_size) : output_size_(std::move(output_size)) {}
Tensor AdaptiveAvgPool2d::operator()(const Tensor& x) const {
  return adaptive_avg_pool2d(x, output_size_);
}

Flatten::Flatten(int64_t start_dim, int64_t end_dim) : start_dim_(start_dim), end_dim_(end_dim) {}
Tensor Flatten::operator()(const Tensor& x) const { return flatten(x, start_dim_, end_dim_); }

Upsample::Upsample(int64_t factor, ResizeOptions options) : factor_(factor), options_(options) {}
Tensor Upsample::operator()(const Tensor& x) const {
  Shape size;
  for (int64_t dim = 2; dim < x.dim(); ++dim) size.push_back(checked_mul(x.size(dim), factor_));
  return interpolate(x, size, options_);
}

}  // namespace shardgrad::nn
