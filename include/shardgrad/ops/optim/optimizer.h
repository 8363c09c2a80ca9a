#pragma once

#include <shardgrad/framework/state_dict.h>

#include <limits>
#include <span>

namespace shardgrad {

namespace detail {
class OptimizerState;
}

namespace optim {

struct ParamGroup {
  /// What is left at this value, `add_group` takes from the first group.
  static constexpr double kNotSet = std::numeric_limits<double>::lowest();

  Tensors parameters;
  double lr = kNotSet, weight_decay = kNotSet;
};

/// Steps each parameter that has a gradient, once however often it is listed. State takes each
/// parameter's layout, and follows it if the model is sharded or cast later. A 16-bit parameter
/// has float32 state and a float32 master copy. To write your own, derive from this and override
/// step().
class Optimizer {
 public:
  /// A copy steps the same parameters, with state of its own.
  Optimizer(const Optimizer& other);
  Optimizer& operator=(const Optimizer& other);
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  virtual ~Optimizer();

  virtual void step() = 0;
  /// Drops the gradients, so that grad() is undefined.
  void zero_grad();

  /// ValueError if another group has one of its parameters.
  void add_group(ParamGroup group);
  [[nodiscard]] std::span<ParamGroup> groups() { return groups_; }
  [[nodiscard]] std::span<const ParamGroup> groups() const { return groups_; }
  /// Of the first group.
  [[nodiscard]] double lr() const { return groups_[0].lr; }
  /// Of the first group. The others keep their ratios to it, also through a rate of 0.
  void set_lr(double lr);

  /// The kind and options, each group's rates, and each parameter's state under its place among
  /// the groups' parameters. It shares the state's memory.
  [[nodiscard]] StateDict state_dict() const;
  /// Copies the values in, all or none. A missing or an unexpected entry is a ValueError, and so
  /// are another kind and other options.
  void load_state_dict(const StateDict& saved);

 protected:
  explicit Optimizer(ParamGroup group);
  /// Zeros at first, and part of state_dict(). It may be replaced by a tensor of the same shape or
  /// by a 0-d one.
  Tensor& state(const Tensor& parameter, std::string_view name);
  /// Adds `change` to the parameter, by way of its master copy if it has 16 bits.
  void update(const Tensor& parameter, const Tensor& change);
  /// Saved with the state, which then loads only where they are the same.
  void set_kind(std::string kind, std::map<std::string, double> options = {});

 private:
  friend class detail::OptimizerState;

  std::vector<ParamGroup> groups_;
  std::unique_ptr<detail::OptimizerState> state_;
};

// A step of these makes all the state that it needs before it writes anything, so running out of
// memory leaves every value as it was.

struct SGDOptions {
  ByName _ = ByName();
  double lr = 1e-3, momentum = 0, weight_decay = 0;
  bool nesterov = false;
};

struct SGD : Optimizer {
  explicit SGD(Tensors parameters, SGDOptions options = {});
  void step() override;

 private:
  SGDOptions options_;
};

struct AdamOptions {
  ByName _ = ByName();
  double lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8;
  std::optional<double> weight_decay = {};  ///< By default 0 for Adam and 0.01 for AdamW.
};

/// Weight decay is added to the gradient.
struct Adam : Optimizer {
  explicit Adam(Tensors parameters, AdamOptions options = {});
  void step() override;

 private:
  AdamOptions options_;
};

/// Weight decay shrinks the parameter directly.
struct AdamW : Optimizer {
  explicit AdamW(Tensors parameters, AdamOptions options = {});
  void step() override;

 private:
  AdamOptions options_;
};

struct RMSpropOptions {
  ByName _ = ByName();
  double lr = 1e-2, alpha = 0.99, eps = 1e-8, weight_decay = 0, momentum = 0;
};

struct RMSprop : Optimizer {
  explicit RMSprop(Tensors parameters, RMSpropOptions options = {});
  void step() override;

 private:
  RMSpropOptions options_;
};

struct MuonOptions {
  ByName _ = ByName();
  double lr = 1e-3, weight_decay = 0.1, momentum = 0.95;
};

/// For matrices only: give the other parameters to AdamW. Its step multiplies matrices, so it takes
/// memory and, for a split parameter, communicates.
struct Muon : Optimizer {
  explicit Muon(Tensors parameters, MuonOptions options = {});
  void step() override;

 private:
  MuonOptions options_;
};

}  // namespace optim

SHARDGRAD_PRINTABLE(optim::ParamGroup);

namespace optim {
using shardgrad::operator<<;
using shardgrad::to_string;
}  // namespace optim

}  // namespace shardgrad
