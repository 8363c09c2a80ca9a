#include "tests/ops/random_programs/program.h"

#include <algorithm>

#include "backends/api/dtypes.h"
#include "backends/base/format.h"

namespace testing {

namespace {

// A program's time grows with its devices, so large meshes are rarer.
DeviceMesh draw_mesh(Dice& dice) {
  const DeviceMesh first = dice.mesh();
  return dice.below(first.size()) < 6 ? first : dice.mesh();
}

}  // namespace

Program::Program(uint64_t seed, Coverage& coverage, int64_t growth)
    : coverage_(coverage),
      growth_(growth),
      dice_(seed),
      mesh_(draw_mesh(dice_)),
      kind_(static_cast<ProgramKind>(dice_.below(3))),
      reads_after_writes_(dice_.below(4) > 0),
      both_(seed) {
  if (kind_ != ProgramKind::whole) return;
  const DType half = dice_.below(2) == 0 ? DType::float16 : DType::bfloat16;
  const int64_t roll = dice_.below(6);
  dtype_ = roll < 3 ? half : roll < 5 ? DType::float32 : DType::float64;
  if (dtype_ != DType::float64 && dice_.below(2) == 0) autocast_ = half;
  has_infinities_ = dice_.below(2) == 0;
}

void Program::run() {
  Shape shape;
  for (int64_t rank = 1 + dice_.below(3); rank > 0; --rank) shape.push_back(draw_size());
  shape[dice_.below(std::ssize(shape))] += growth_;
  input(shape, dtype_);
  const int64_t spread = dice_.below(8) == 0 ? 24 : 6;
  for (int64_t length = 2 + dice_.below(spread); length > 0; --length) add_step();
  const size_t loss = add_loss();
  both_.compare_values(tolerance());
  check_backward(loss);
  if (dice_.below(4) == 0) check_aliasing();
}

int64_t Program::draw_size() { return dice_.below(30) == 0 ? 0 : 1 + dice_.below(6); }

Tensor Program::draw_values(const Shape& shape) {
  Dice dice = side_dice();
  return kind_ == ProgramKind::whole ? floor(dice.uniform(shape, 0.2, 2.4)) : dice.uniform(shape);
}

size_t Program::input(const Tensor& values, bool is_leaf, std::optional<DeviceMapping> mapping) {
  if (!mapping && dice_.below(16) > 0) mapping = draw_mapping(values.dim());
  const Tensor placed = mapping ? side_dice().place(values, *mapping) : values;  // On the host.
  const auto finished = [is_leaf](const Tensor& x) { return Tensors{is_leaf ? leaf(x) : x}; };
  both_.run({is_leaf ? "leaf" : "constant",
             {},
             [=](const Tensors&) { return finished(values.clone()); },
             [=](const Tensors&) { return finished(placed.clone()); }});
  inputs_.push_back(both_.last());
  if (is_leaf) leaves_.push_back(both_.last());
  return both_.last();
}

size_t Program::input(const Shape& shape, DType dtype) {
  Tensor values = draw_values(shape);
  if (has_infinities_ && dice_.below(3) == 0) {
    const Tensor roll = side_dice().uniform(shape);
    values = where(roll > 0.85, INFINITY, where(roll < -0.9, -INFINITY, values));
  }
  return input(values.to(dtype), dice_.below(4) > 0);
}

bool Program::is_large(size_t i) const {
  return std::ranges::any_of(both_.plain(i).to_vector<double>(),
                             [](double x) { return std::isfinite(x) && std::abs(x) > 12; });
}

// Mostly the latest tensor. Large values would magnify rounding, so they are brought down first.
size_t Program::operand() {
  const size_t i = dice_.below(3) > 0 ? both_.last() : dice_.below(std::ssize(both_));
  if (!is_large(i)) return i;
  const bool is_whole = kind_ == ProgramKind::whole;
  both_.run({is_whole ? "clamp to 3" : "tanh", {i}, [=](const Tensors& v) {
               return Tensors{is_whole ? clamp(v[0], {}, 3) : tanh(v[0])};
             }});
  return both_.last();
}

// An earlier tensor of the same shape, or a new input that broadcasts to it.
size_t Program::partner(size_t i, bool may_broadcast) {
  Shape shape = both_.plain(i).shape();
  for (int64_t tries = dice_.below(4); tries > 0; --tries) {
    const size_t earlier = dice_.below(std::ssize(both_));
    if (both_.plain(earlier).shape() == shape && !is_large(earlier)) return earlier;
  }
  if (may_broadcast && !shape.empty() && dice_.below(2) == 0) {
    shape[dice_.below(std::ssize(shape))] = 1;
  }
  return input(shape, dtype_);
}

bool Program::may_refuse_backward(size_t output) const {
  return may_have_written_to_saved_ || !both_.plain(output).requires_grad();
}

Tolerance Program::tolerance() const {
  if (kind_ != ProgramKind::whole) return {1e-9};
  return dtype_ == DType::float64 ? Tolerance{0} : Tolerance{1.0 / 32, 256};
}

StepFunction Program::maybe_autocast(std::string& text, StepFunction function) {
  if (!autocast_ || dice_.below(4) == 0) return function;
  text += detail::format(" under autocast to {}", *autocast_);
  return [dtype = autocast_, function = std::move(function)](const Tensors& v) {
    const AutocastGuard autocast(dtype);
    return function(v);
  };
}

bool Program::add(Step step) {
  step.function = maybe_autocast(step.text, std::move(step.function));
  const bool ran = both_.run(std::move(step));
  coverage_.refused_steps += ran ? 0 : 1;
  return ran;
}

void Program::add_step() {
  const size_t i = operand();
  const bool has_dims = both_.plain(i).dim() > 0;
  const int64_t roll = dice_.below(400);
  if (roll < 1) return add_running_total(i);
  if (roll < 6) return add_mistake(i);
  if (roll < 16 && kind_ != ProgramKind::smooth) return add_backward(i);
  if (roll < 28) return add_gradient(i);
  if (roll < 50) return add_custom_graph(i);
  if (roll < 66) return add_move(i);
  if (roll < 78) return add_move_in_place();
  if (roll < 146) return add_write(i);
  if (roll < 206) return add_view(i);
  if (roll < 241 && has_dims) return add_rearrangement(i);
  if (roll < 291 && has_dims) return add_sum(i);
  if (roll < 326 && has_dims && both_.plain(i).numel() > 0) return add_normalization(i);
  return kind_ == ProgramKind::whole ? add_whole_arithmetic(i) : add_real_arithmetic(i);
}

void Program::add_normalization(size_t i) {
  Step step = draw_normalization(i);
  if (kind_ != ProgramKind::whole) return static_cast<void>(add(std::move(step)));
  // The result is not whole, so the program cannot go on from it. But its inputs are equal on both
  // sides, so each may be off by only a rounding of 16 bits, or a few dozen of 32.
  step.function = maybe_autocast(step.text, std::move(step.function));
  const bool is_wide = !autocast_ && !detail::is_half(both_.plain(i).dtype());
  both_.probe(step, {is_wide ? 1e-5 : 1.0 / 128});
  if (!has_infinities_) return;
  // Its gradients may cancel, so only their infinities and NaNs are compared.
  step.text = "the gradients of " + step.text;
  step.function = [function = step.function](const Tensors& v) {
    Tensors leaves;
    for (const Tensor& x : v) leaves.push_back(leaf(x));
    const Tensor result = function(leaves)[0];
    // With equal weights a norm's gradient is 0, and rounding would decide what inf times that is.
    return grad({result}, leaves, {rand(result.shape()) + 0.5});
  };
  both_.probe(step, {INFINITY});
}

// A weighted sum of the last tensor and some others.
size_t Program::add_loss() {
  Indices operands;
  Tensors weights;
  for (size_t i = 0; i < both_.size(); ++i) {
    if (i < both_.last() && dice_.below(4) > 0) continue;
    operands.push_back(i);
    weights.push_back(draw_values(both_.plain(i).shape()));
  }
  both_.run({"loss", operands, [weights](const Tensors& v) {
               const auto term = [&](size_t i) {
                 return sum(v[i].to(DType::float64) * weights[i]);
               };
               Tensor loss = term(0);
               for (size_t i = 1; i < v.size(); ++i) loss = loss + term(i);
               return Tensors{loss};
             }});
  return both_.last();
}

void Program::check_backward(size_t loss) {
  if (dice_.below(2) == 0) {
    Indices kept = leaves_;
    kept.push_back(loss);
    both_.keep_only(kept);
  }
  const auto backward = [&](bool retain_graph, bool may_fail) {
    const auto function = [=](const Tensors& v) {
      v[0].backward({}, {.retain_graph = retain_graph});
      return Tensors();
    };
    if (!both_.run({"backward", {loss}, function, {}, may_fail})) return false;
    both_.compare_gradients(leaves_, tolerance());
    return true;
  };
  const bool runs_twice = dice_.below(8) == 0;
  const bool retains = runs_twice && dice_.below(4) > 0;
  if (!backward(retains, may_refuse_backward(loss))) {
    ++coverage_.refused_backwards;
    return;
  }
  ++coverage_.backwards;
  if (kind_ == ProgramKind::smooth) check_finite_differences(loss);
  if (runs_twice) backward(false, !retains || may_refuse_backward(loss));
  if (dice_.below(4) == 0) both_.compare_values(tolerance());  // Backward must write to none.
}

// Gives every tensor and gradient a number of its own, which must show in the same others.
void Program::check_aliasing() {
  Indices order;
  for (size_t i = 0; i < both_.size(); ++i) {
    if (both_.plain(i).defined())
      order.insert(order.begin() + dice_.below(std::ssize(order) + 1), i);
  }
  both_.run({"number each", order, [](const Tensors& v) {
               for (size_t i = 0; i < v.size(); ++i) {
                 v[i].detach().fill_(i);
                 if (v[i].grad().defined())
                   v[i].grad().detach().fill_(-1.0 - static_cast<double>(i));
               }
               return Tensors();
             }});
  both_.compare_values({0});
}

// Both sides follow writes by the same code, so only this says that their gradients are right.
void Program::check_finite_differences(size_t loss) {
  Tensors directions;
  double slope = 0, scale = 1;
  for (const size_t i : leaves_) {
    directions.push_back(side_dice().uniform(both_.plain(i).shape()));
    const Tensor gradient = both_.plain(i).grad();
    if (!gradient.defined()) continue;
    for (const double term : (gradient * directions.back()).to_vector<double>()) {
      slope += term;
      scale += std::abs(term);
    }
  }
  ++coverage_.finite_differences;
  // The best distance depends on the curvature. A wrong gradient is wrong at every distance.
  Numbers found;
  for (const double distance : {1e-5, 1e-6, 1e-4, 1e-7, 1e-8}) {
    const double rise = both_.replay(loss, leaves_, directions, distance) -
                        both_.replay(loss, leaves_, directions, -distance);
    if (std::abs(found.emplace_back(rise / (2 * distance)) - slope) <= 1e-6 * scale) return;
  }
  throw std::logic_error(detail::format("backward gives a slope of {}, and finite differences {}",
                                        slope, detail::join(found)));
}

}  // namespace testing
