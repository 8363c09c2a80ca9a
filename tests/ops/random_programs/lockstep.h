// Runs each step of a program on one device and on a mesh, and throws where the two differ.
#pragma once

#include "tests/support/tensors.h"

namespace testing {

using Indices = std::vector<size_t>;
using StepFunction = std::function<Tensors(const Tensors&)>;

struct Step {
  std::string text;
  Indices operands;
  StepFunction function;
  StepFunction on_mesh = {};  // If that is another function.
  bool may_fail = false;      // With one type of error on both sides.
};

/// A value below `exact_below` must be equal. Others may be off by `relative` * (1 + |wanted|).
struct Tolerance {
  double relative;
  double exact_below = 0;
};

/// A step as it ran, so that it can be run again.
struct Line {
  Step step;
  uint64_t seed;
  size_t results;                  // How many tensors it made and kept.
  std::optional<Tolerance> probe;  // If its results were compared at once instead.
};

/// Empty if the values agree; otherwise the first that does not.
std::string disagreement(const Numbers& got, const Numbers& wanted, Tolerance tolerance);

/// Tensors are numbered in the order in which steps made them.
class Lockstep {
 public:
  explicit Lockstep(uint64_t seed) : seed_(seed) {}

  /// Keeps the step's results. False if it failed.
  bool run(Step step);
  /// Compares the step's results at once, and does not keep them.
  void probe(const Step& step, Tolerance tolerance);
  /// Frees all other tensors, so that backward may reuse their memory.
  void keep_only(const Indices& kept);

  void compare_values(Tolerance tolerance) const;
  void compare_gradients(const Indices& leaves, Tolerance tolerance) const;
  /// The value of `loss` on one device, had the leaves been moved `distance` along `directions`.
  [[nodiscard]] double replay(size_t loss, const Indices& leaves, const Tensors& directions,
                              double distance) const;

  [[nodiscard]] size_t size() const { return plain_.size(); }
  [[nodiscard]] size_t last() const { return size() - 1; }
  [[nodiscard]] Tensor plain(size_t i) const { return plain_[i]; }
  [[nodiscard]] Tensor sharded(size_t i) const { return sharded_[i]; }
  /// The program so far.
  [[nodiscard]] const std::string& text() const { return text_; }
  /// Every step so far, with those that failed.
  [[nodiscard]] const std::vector<Line>& script() const { return script_; }

 private:
  [[nodiscard]] Tensors call(const StepFunction& function, const Indices& operands,
                             const Tensors& all, size_t step) const;
  void write_down(const Step& step);

  uint64_t seed_;
  std::vector<Step> steps_;  // Those that did not fail.
  std::vector<Line> script_;
  Tensors plain_, sharded_;
  std::string text_;
};

}  // namespace testing
