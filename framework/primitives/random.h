#pragma once

#include <shardgrad/framework/random.h>

#include "backends/api/philox.h"

namespace shardgrad::detail {

/// Takes one draw from this thread's generator.
Draw next_draw();

/// Reads and sets the next draw of this thread's generator, for checkpoints.
struct GeneratorState {
  static Draw get();
  static void set(Draw next);
  static Draw of(const Generator& generator) { return {generator.seed_, generator.draws_}; }

 private:
  friend Draw next_draw();
  static Draw advance();
};

/// While it lives, notes this thread's draws, or gives it those same draws again.
class DrawTape {
 public:
  enum class Mode : uint8_t { record, replay };

  DrawTape(std::vector<Draw>& draws, Mode mode);
  DrawTape(const DrawTape&) = delete;
  DrawTape& operator=(const DrawTape&) = delete;
  ~DrawTape();

 private:
  friend Draw next_draw();

  std::vector<Draw>& draws_;
  Mode mode_;
  size_t replayed_ = 0;
  DrawTape* outer_;
};

/// Finds out whether some code draws. While it lives, this thread's draws are all alike, and leave
/// every generator where it was.
class DrawProbe {
 public:
  DrawProbe();
  DrawProbe(const DrawProbe&) = delete;
  DrawProbe& operator=(const DrawProbe&) = delete;
  ~DrawProbe();

  [[nodiscard]] bool has_drawn() const { return has_drawn_; }

 private:
  friend Draw next_draw();

  bool has_drawn_ = false;
  DrawProbe* outer_;
};

/// A boolean tensor that is true with this probability.
Tensor bernoulli(const Shape& shape, double probability, Draw draw, const TensorOptions& options);

}  // namespace shardgrad::detail
