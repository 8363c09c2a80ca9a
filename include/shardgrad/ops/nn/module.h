#pragma once

#include <shardgrad/framework/state_dict.h>

namespace shardgrad {

namespace detail {
struct ModuleAccess;
struct ModuleMembers;
}  // namespace detail

namespace nn {

struct LoadResult {
  std::vector<std::string> missing, unexpected;
};

/// A model, or a part of one:
///
///   struct Mlp : nn::Module {
///     nn::Linear& fc1 = add_module("fc1", nn::Linear(784, 512));
///     nn::Linear& out = add_module("out", nn::Linear(512, 10));
///     Tensor operator()(const Tensor& x) { return out(relu(fc1(x))); }
///   };
///
/// A module owns its parts at stable addresses, so those references survive a move. To tie weights,
/// assign one to the other.
class Module {
 public:
  Module();
  Module(Module&&) noexcept;
  virtual ~Module();

  /// Each once, named by its dotted path from the outermost module.
  [[nodiscard]] Tensors parameters() const;
  /// Parameters and persistent buffers, detached but sharing memory. A tied one has all its names.
  [[nodiscard]] StateDict state_dict() const;
  /// Copies the values in, all or none, and keeps dtypes and layouts. One name of a tied tensor is
  /// enough. If `strict`, a missing or an unexpected name is a ValueError.
  LoadResult load_state_dict(const StateDict& state, bool strict = true);

  /// These change parameters, gradients and buffers in place, all or none, so ties and handles
  /// survive. A dtype applies to floats only.
  void to(const DeviceMapping& mapping);
  void to(DType dtype);

  void train(bool training = true);
  void eval() { train(false); }
  [[nodiscard]] bool is_training() const { return training_; }

 protected:
  template <std::derived_from<Module> M>
  M& add_module(std::string name, M module) {
    return static_cast<M&>(adopt(std::move(name), std::make_unique<M>(std::move(module))));
  }
  /// An undefined tensor stands for one that is absent, such as the bias of a layer without one.
  /// A parameter requires a gradient, unless `set_requires_grad(false)` has frozen it.
  Tensor& add_parameter(std::string name, Tensor tensor);
  Tensor& add_buffer(std::string name, Tensor tensor, bool persistent = true);

 private:
  friend struct detail::ModuleAccess;
  struct Child {
    std::string name;
    std::unique_ptr<Module> module;
  };

  Module& adopt(std::string name, std::unique_ptr<Module> module);
  detail::ModuleMembers& members();
  void claim_name(const std::string& name);
  void set_path(std::string path);

  std::shared_ptr<detail::ModuleMembers> members_;  // Null until it has a part.
  std::vector<Child> children_;
  std::string path_;  // From the outermost module, with a final dot.
  bool training_ = true;
};

}  // namespace nn

SHARDGRAD_PRINTABLE(nn::LoadResult);

namespace nn {
using shardgrad::operator<<;
using shardgrad::to_string;
}  // namespace nn

}  // namespace shardgrad
