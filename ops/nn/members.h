// A module's tensors, for the code that lists, loads and places them.
#pragma once

#include <shardgrad/ops/nn/module.h>

#include <span>

#include "framework/sharding/mapping.h"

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
};

struct ModuleAccess {
  /// The defined parameters and buffers, each once: a module's own, then its children's.
  static std::vector<ModuleTensor> tensors_of(const nn::Module& module);
  static Tensor& add(nn::Module& module, std::string name, Tensor tensor, Role role);

 private:
  struct Listing;
  static void list(const nn::Module& module, const std::string& prefix, Listing& listing);
};

/// Where a module's tensor is to go.
struct Placing {
  Tensor tensor;
  Mapping mapping;
  uint8_t storage_axes = 0;         // See Storage::storage_axes.
  std::optional<DType> dtype = {};  // If that changes too.
};

/// Moves the tensors and their gradients in place, all or none.
void place_all(std::span<const Placing> placings);

/// The mapping, fitted to the tensor, or an error that names it. A 0-d buffer stays whole.
Mapping mapping_for(const ModuleTensor& member, const Mapping& mapping);

}  // namespace detail

struct nn::Module::Member {
  std::string name;
  Tensor tensor;
  detail::Role role;
};

}  // namespace shardgrad
