// Notices a tensor that is assigned to a module after an optimizer took the module's parameters.
#pragma once

#include <shardgrad/ops/optim/optimizer.h>

#include <set>

#include "ops/nn/members.h"

namespace shardgrad::detail {

class AssignmentWatch {
 public:
  /// Watches the modules that hold these parameters of the optimizer.
  void add(const Tensors& parameters);

  /// ValueError if a member that the optimizer trained, or that was absent, now holds a tensor that
  /// is not frozen and that no optimizer trains.
  void check(std::span<const optim::ParamGroup> groups);

 private:
  struct Watched {
    std::weak_ptr<ModuleMembers> module;
    std::vector<uint64_t> held;  // The id of each member's tensor.
  };

  void watch_modules_of(const Tensor& parameter);
  void register_assigned();
  std::optional<std::string> find_untrained();

  std::vector<Watched> watched_;
  std::set<std::weak_ptr<ModuleMembers>, std::owner_less<>> modules_;
  std::unordered_set<uint64_t> parameters_;
};

}  // namespace shardgrad::detail
