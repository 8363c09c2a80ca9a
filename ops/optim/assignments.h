// Notices a tensor that is assigned to a module, and that the optimizer would leave untrained.
#pragma once

#include <shardgrad/ops/optim/optimizer.h>

#include <map>
#include <unordered_map>

#include "ops/nn/members.h"
#include "ops/optim/trained.h"

namespace shardgrad::detail {

class AssignmentWatch {
 public:
  /// Watches the modules that hold these parameters of the optimizer.
  void add(const Tensors& parameters);

  /// ValueError if a member that the optimizer trained, or that was absent, now holds a tensor that
  /// is not frozen and that no optimizer trains.
  void check(std::span<const optim::ParamGroup> groups);
  /// ValueError for a parameter that can get no gradient, was never given one, and is not frozen.
  void check_trainable(std::span<const optim::ParamGroup> groups);

 private:
  struct Watched {
    std::weak_ptr<ModuleMembers> module;
    std::vector<uint64_t> held;             // The id of each member's tensor.
    std::unordered_set<uint64_t> at_first;  // Those that it held when the watch began.
  };

  void watch_modules_of(const Tensor& parameter);
  void register_assigned();
  std::optional<std::string> find_untrained();

  std::vector<Watched> watched_;
  std::map<std::weak_ptr<ModuleMembers>, size_t, std::owner_less<>> places_;  // In `watched_`.
  std::unordered_map<uint64_t, std::shared_ptr<Trained>> parameters_;         // By id.
  std::unordered_set<uint64_t> given_gradients_;  // Those whose gradients the program sets.
};

}  // namespace shardgrad::detail
