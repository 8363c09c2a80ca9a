// Layers with no parameters, for a Sequential. Each calls the function of the same name.
#pragma once

#include <shardgrad/ops/images.h>
#include <shardgrad/ops/nn/module.h>

namespace shardgrad::nn {

struct MaxPool1d : Module {
  explicit MaxPool1d(Dims kernel, PoolOptions options = {});
  Tensor operator()(const Tensor& x) const;

 private:
  Dims kernel_;
  PoolOptions options_;
};

struct MaxPool2d : Module {
  explicit MaxPool2d(Dims kernel, PoolOptions options = {});
  Tensor operator()(const Tensor& x) const;

 private:
  Dims kernel_;
  PoolOptions options_;
};

struct AvgPool1d : Module {
  explicit AvgPool1d(Dims kernel, PoolOptions options = {});
  Tensor operator()(const Tensor& x) const;

 private:
  Dims kernel_;
  PoolOptions options_;
};

struct AvgPool2d : Module {
  explicit AvgPool2d(Dims kernel, PoolOptions options = {});
  Tensor operator()(const Tensor& x) const;

 private:
  Dims kernel_;
  PoolOptions options_;
};

struct AdaptiveAvgPool2d : Module {
  explicit AdaptiveAvgPool2d(Dims output_size);
  Tensor operator()(const Tensor& x) const;

 private:
  Dims output_size_;
};

/// Unlike `flatten`, it keeps the batch by default.
struct Flatten : Module {
  explicit Flatten(int64_t start_dim = 1, int64_t end_dim = -1);
  Tensor operator()(const Tensor& x) const;

 private:
  int64_t start_dim_, end_dim_;
};

/// `interpolate`, to `factor` times each spatial size.
struct Upsample : Module {
  explicit Upsample(int64_t factor, ResizeOptions options = {});
  Tensor operator()(const Tensor& x) const;

 private:
  int64_t factor_;
  ResizeOptions options_;
};

}  // namespace shardgrad::nn
