// A module's tensors, for the code that lists, loads and places them.
#pragma once

#include <shardgrad/ops/nn/module.h>

#include <span>

namespace shardgrad {
namespace detail {

enum class Role : uint8_t {
  parameter,
  buffer,
  optional_buffer,  // Saved, but not missed by a load.
  unsaved_buffer,
};

/// One tensor of a module. It has several names if it is tied.
struct ModuleTensor {
  Tensor tensor;
  bool is_parameter = false;
  bool is_required = false;              // By a strict load.
  std::vector<std::string> names;        // Dotted, from the module that was asked.
  std::vector<std::string> saved_names;  // Those that a state dict has.

  /// ValueError unless a load could write to it. Ask of every tensor before writing to any.
  void check_loadable() const;
};

/// The first few, and how many more there are.
std::string abridged(std::span<const std::string> items);

struct ModuleAccess {
  /// The defined parameters and buffers, each once: a module's own, then its children's.
  static std::vector<ModuleTensor> tensors_of(const nn::Module& module);
  static Tensor& add(nn::Module& module, std::string name, Tensor tensor, Role role);

 private:
  struct Listing;
  static void list(const nn::Module& module, const std::string& prefix, Listing& listing);
};

}  // namespace detail

struct nn::Module::Member {
  std::string name;
  Tensor tensor;
  detail::Role role;
};

}  // namespace shardgrad
