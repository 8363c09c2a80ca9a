#include <shardgrad/framework/autograd.h>
#include <shardgrad/ops/nn/copy.h>

#include <unordered_map>

#include "backends/queue/scheduler.h"
#include "ops/common.h"
#include "ops/nn/members.h"

namespace shardgrad {

using namespace detail;

void detail::ModuleAccess::for_each_pair(nn::Module& a, const nn::Module& b,
                                         FunctionRef<void(nn::Module&, const nn::Module&)> visit) {
  const auto names_of = [](const nn::Module& module) {
    std::vector<std::string> names;
    if (!module.members_) return names;
    for (const Member& member : module.members_->list) names.push_back(member.name);
    for (const auto& child : module.children_) names.push_back(child.name + ".*");
    return names;
  };
  if (names_of(a) != names_of(b)) {
    fail<ValueError>("the modules differ: one has the parts [{}], and the other [{}]",
                     escaped(abridged(names_of(a))), escaped(abridged(names_of(b))));
  }
  visit(a, b);
  for (size_t i = 0; i < a.children_.size(); ++i)
    for_each_pair(*a.children_[i].module, *b.children_[i].module, visit);
}

namespace {

struct Twins {
  ModuleMembers* owner;
  Member* own;
  const Member* other;
};

// The tensors in the same place in the two modules, which must have the same shapes.
std::vector<Twins> twins_of(nn::Module& own, const nn::Module& other) {
  std::vector<Twins> twins;
  ModuleAccess::for_each_pair(own, other, [&](nn::Module& a, const nn::Module& b) {
    ModuleMembers* const members = ModuleAccess::members_of(a);
    for (size_t i = 0; members != nullptr && i < members->list.size(); ++i) {
      Member& first = members->list[i];
      const Member& second = ModuleAccess::members_of(b)->list[i];
      const auto shape = [](const Member& member) {
        return member.tensor.defined() ? format("shape {}", member.tensor.shape()) : "no tensor";
      };
      if (shape(first) != shape(second)) {
        fail<ValueError>("the modules differ: one has {} for {}, and the other {}", shape(first),
                         in_quotes(first.name), shape(second));
      }
      if (first.tensor.defined()) twins.push_back({members, &first, &second});
    }
  });
  return twins;
}

}  // namespace

void nn::make_like(Module& copy, const Module& original) {
  const OpScope scope("make_like");
  const NoGradGuard no_grad;
  const std::vector<Twins> twins = twins_of(copy, original);
  std::unordered_map<uint64_t, Tensor> clones;  // By id, so that ties carry over.
  for (const Twins& pair : twins) {
    const Tensor& source = pair.other->tensor;
    Tensor& clone = clones[source.id()];
    if (clone.defined()) continue;
    clone = source.detach().clone();
    TensorImpl::of(clone)->hints = hints_of(source);
    if (pair.other->role == Role::parameter && is_floating_point(clone.dtype()))
      clone.set_requires_grad(!pair.other->is_frozen());
  }
  run_queue();  // The old tensors must stay if the new cannot be made.
  for (const auto& [owner, own, other] : twins) {
    own->tensor = clones[other->tensor.id()];
    if (own->role == Role::parameter) owner->register_parameter(*own);
  }
  ModuleAccess::for_each_pair(copy, original,
                              [](Module& a, const Module& b) { a.train(b.is_training()); });
}

void nn::update_average(Module& average, const Module& model, double weight) {
  const OpScope scope("update_average");
  if (!(weight >= 0 && weight <= 1))
    fail<ValueError>("the weight must be from 0 to 1, not {}", weight);
  const NoGradGuard no_grad;
  std::vector<Twins> twins = twins_of(average, model);
  std::unordered_set<uint64_t> seen;
  std::erase_if(twins, [&](const Twins& pair) {
    return pair.own->role == Role::unsaved_buffer || !seen.insert(pair.own->tensor.id()).second;
  });
  for (const Twins& pair : twins) {
    if (!is_half(pair.own->tensor.dtype())) continue;
    fail<ValueError>(
        "the average's {} is {}, which would round small steps away; call to(DType::float32) on it",
        in_quotes(pair.own->name), pair.own->tensor.dtype());
  }
  for (const Twins& pair : twins) {
    const Tensor& own = pair.own->tensor;
    const Tensor other = pair.other->tensor.to(own.mapping());
    // A mask of -inf stays as it is, where lerp would give NaN.
    own.copy_(is_floating_point(own.dtype()) ? where(eq(own, other), own, lerp(own, other, weight))
                                             : other);
  }
}

}  // namespace shardgrad
