// A module's tensors, for the code that lists, loads and places them.
#pragma once

#include <shardgrad/ops/nn/module.h>

#include <deque>
#include <set>
#include <span>
#include <unordered_set>

#include "backends/base/function_ref.h"

namespace shardgrad::detail {

struct Vertex;

enum class Role : uint8_t {
  parameter,
  buffer,
  optional_buffer,  // Saved, but not missed by a load.
  unsaved_buffer,
};

/// Where a module keeps a tensor. The program may assign another to it at any time.
struct Member {
  std::string name;
  Tensor tensor;
  Role role;
  std::shared_ptr<Vertex> registered = {};  // The last tensor here that was made a parameter.

  /// Whether its tensor is frozen, or has taken a frozen one's place and needs no gradient.
  [[nodiscard]] bool is_frozen() const;
};

/// A module's own members. Parameters point back to them, so that an optimizer sees assignments.
struct ModuleMembers : std::enable_shared_from_this<ModuleMembers> {
  std::deque<Member> list;
  std::unordered_set<std::string> names;  // Of members and children.

  /// Makes a parameter of the member's tensor, if it is new there.
  void register_parameter(Member& member);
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

/// What a load from tensors of these names would miss, and would leave unused.
nn::LoadResult compare_names(std::span<const ModuleTensor> members,
                             const std::set<std::string_view>& names);

/// ShardingError if a member that `moves` shares memory with another, since it gets its own.
void check_unties_nothing(std::span<const ModuleTensor> members, FunctionRef<bool(size_t)> moves);

struct ModuleAccess {
  /// The defined parameters and buffers, each once: a module's own, then its children's.
  static std::vector<ModuleTensor> tensors_of(const nn::Module& module);
  /// Calls `visit` for each pair of modules in the same place in the two, the two themselves first.
  /// ValueError if their parts have different names.
  static void for_each_pair(nn::Module& a, const nn::Module& b,
                            FunctionRef<void(nn::Module&, const nn::Module&)> visit);
  /// Null if it has none.
  static ModuleMembers* members_of(const nn::Module& module) { return module.members_.get(); }
  static Tensor& add(nn::Module& module, std::string name, Tensor tensor, Role role);

 private:
  struct Listing;
  static void list(const nn::Module& module, const std::string& prefix, Listing& listing);
};

}  // namespace shardgrad::detail
