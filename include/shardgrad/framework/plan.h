// Inferring where parameters and inputs should live from a few annotations.
#pragma once

#include <shardgrad/framework/tensor.h>

#include <functional>

namespace shardgrad {

namespace detail {
struct Plan;
}

/// Like to(), and also a source of layouts for plan_sharding.
[[nodiscard]] Tensor annotate_sharding(const Tensor& x, const DeviceMapping& mapping);

/// It prints each input's and parameter's layout, and the annotation that it came from.
class ShardingPlan {
 public:
  /// ValueError if the planned function neither read nor made the tensor. One that no annotation
  /// reaches stays where it was.
  [[nodiscard]] DeviceMapping mapping_of(const Tensor& tensor) const;

 private:
  friend struct detail::Plan;
  explicit ShardingPlan(std::shared_ptr<const detail::Plan> plan) : plan_(std::move(plan)) {}

  std::shared_ptr<const detail::Plan> plan_;
};
SHARDGRAD_PRINTABLE(ShardingPlan);

/// Runs `function` on shapes alone, and infers from its annotations, forwards and backwards, where
/// every tensor that it reads should live. Changes no tensor and draws no random number. The
/// tensors that the function makes have no values.
[[nodiscard]] ShardingPlan plan_sharding(const std::function<Tensors()>& function);

}  // namespace shardgrad
