// Draws a random program step by step, and runs it in lockstep on one device and on a mesh.
#pragma once

#include "tests/ops/random_programs/lockstep.h"

namespace testing {

/// Each kind has its own way to tell a fault from rounding.
enum class ProgramKind : uint8_t {
  /// float64, with no kink and nothing hidden from autograd, so finite differences apply too.
  smooth,
  /// float64, with every kind of step.
  real,
  /// Any dtype, autocast and infinities. Finite values and gradients are whole and not negative, so
  /// nothing cancels: one below 256 was never rounded, in whatever order its sums were taken.
  whole,
};

/// Counts what was really compared, since a program whose backward fails compares no gradient.
struct Coverage {
  int64_t writes = 0, refused_steps = 0, running_totals = 0, recorded_gradients = 0;
  int64_t backwards = 0, refused_backwards = 0, finite_differences = 0;
};

class Program {
 public:
  /// Programs of one seed mostly have the same steps, whatever is added to their first size.
  Program(uint64_t seed, Coverage& coverage, int64_t growth = 0);

  /// Throws at the first difference.
  void run();
  [[nodiscard]] const std::string& text() const { return both_.text(); }
  [[nodiscard]] const std::vector<Line>& script() const { return both_.script(); }
  [[nodiscard]] ProgramKind kind() const { return kind_; }
  [[nodiscard]] Tolerance tolerance() const;

 private:
  // program.cpp: operands, and the course of a program.
  int64_t draw_size();
  /// For draws whose number depends on a shape, so that they leave the later steps alone.
  Dice side_dice() { return Dice(dice_.below(int64_t{1} << 31)); }
  Tensor draw_values(const Shape& shape);
  DeviceMapping draw_mapping(int64_t rank) { return dice_.mapping(mesh_, rank, true); }
  size_t input(const Tensor& values, bool is_leaf, std::optional<DeviceMapping> mapping = {});
  size_t input(const Shape& shape, DType dtype);
  size_t operand();
  size_t partner(size_t i, bool may_broadcast = true);
  [[nodiscard]] bool is_large(size_t i) const;
  [[nodiscard]] bool may_refuse_backward(size_t output) const;
  StepFunction maybe_autocast(std::string& text, StepFunction function);
  bool add(Step step);
  void add_step();
  void add_normalization(size_t i);
  size_t add_loss();
  void check_backward(size_t loss);
  void check_aliasing();
  void check_finite_differences(size_t loss);

  // op_steps.cpp and runtime_steps.cpp: what a program can do to tensor `i`.
  void add_real_arithmetic(size_t i);
  void add_whole_arithmetic(size_t i);
  void add_view(size_t i);
  void add_rearrangement(size_t i);
  void add_sum(size_t i);
  Step draw_normalization(size_t i);
  void add_mistake(size_t i);

  void add_custom_graph(size_t i);
  void add_write(size_t i);
  void add_write(size_t target, size_t source);
  void add_move(size_t i);
  void add_move_in_place();
  void add_gradient(size_t i);
  void add_backward(size_t i);
  void add_running_total(size_t i);

  Coverage& coverage_;
  int64_t growth_;
  Dice dice_;
  DeviceMesh mesh_;
  ProgramKind kind_;
  DType dtype_ = DType::float64;
  std::optional<DType> autocast_;
  bool has_infinities_ = false;
  /// Reading brings a tensor up to date, which could hide a fault, so some programs read only last.
  bool reads_after_writes_;
  /// Until then backward must succeed: both sides could refuse it wrongly, and still agree.
  bool may_have_written_to_saved_ = false;
  Lockstep both_;
  Indices inputs_, leaves_;
};

}  // namespace testing
