#pragma once

#include <shardgrad/ops/optim/optimizer.h>

namespace shardgrad::optim {

struct GradScalerOptions {
  ByName _ = ByName();
  double init_scale = 65536, growth_factor = 2, backoff_factor = 0.5;
  int64_t growth_interval = 2000;  ///< The scale grows after so many steps with no overflow.
};

/// Scales the loss up, so that small float16 gradients do not round to 0:
///
///   scaler.scale(loss).backward();
///   scaler.step(optimizer);
///   scaler.update();
///
/// Under MPI, every process makes these calls, and all skip the same steps.
class GradScaler {
 public:
  explicit GradScaler(GradScalerOptions options = {});

  /// The loss times the scale, in at least float32.
  [[nodiscard]] Tensor scale(const Tensor& loss) const;
  /// Divides the gradients by the scale now, as clipping needs. ValueError if one is float16.
  void unscale(Optimizer& optimizer);
  /// Steps with the unscaled gradients, unless one is infinite or NaN. Tells whether it stepped.
  bool step(Optimizer& optimizer);
  /// Ends the iteration: lowers the scale after an overflow, and raises it after a long calm.
  void update();

  [[nodiscard]] double get_scale() const { return scale_; }
  /// The scale and the steps since it changed, as text for a checkpoint's metadata.
  [[nodiscard]] std::string state() const;
  void load_state(std::string_view state);

 private:
  /// What has been done for an optimizer since the last update().
  struct Visit {
    const Optimizer* optimizer;
    bool is_finite, has_stepped;
  };

  Visit* find(const Optimizer& optimizer);
  Visit& unscale_gradients(Optimizer& optimizer, bool leaves_float16);

  GradScalerOptions options_;
  double scale_;
  int64_t calm_steps_ = 0;
  std::vector<Visit> visits_;
};

}  // namespace shardgrad::optim
