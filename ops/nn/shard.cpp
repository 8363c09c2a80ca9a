// Moving a module's tensors in place.
#include <shardgrad/framework/autograd.h>
#include <shardgrad/ops/nn/shard.h>

#include <algorithm>
#include <map>

#include "backends/api/dtypes.h"
#include "backends/api/shapes.h"
#include "backends/base/scoped.h"
#include "framework/context/thread_state.h"
#include "framework/dispatch/prefetch.h"
#include "framework/graph/leaves.h"
#include "framework/graph/views.h"
#include "framework/inspection/plan.h"
#include "framework/io/shared_file.h"
#include "framework/primitives/across_meshes.h"
#include "framework/sharding/mapping.h"
#include "framework/tensor/aliasing.h"
#include "framework/tensor/tensor_impl.h"
#include "ops/nn/patterns.h"
#include "ops/nn/placing.h"

namespace shardgrad {
namespace detail {
namespace {

// The mapping, fitted to the tensor, or an error that names it. A 0-d buffer stays whole.
Mapping mapping_for(const ModuleTensor& member, const Mapping& mapping) {
  const Shape& shape = shape_of(member.tensor);
  if (mapping.has(Use::partial) || mapping.has(Use::unknown)) {
    fail<ShardingError>("{} must be Replicated or Sharded, not {}", in_quotes(member.names[0]),
                        Plain::wrap(mapping));
  }
  if (shape.empty() && !member.is_parameter) return Mapping{mapping.mesh};
  const std::string context = with_op_name(in_quotes(member.names[0]));
  const Scoped<std::string_view> name_the_tensor(current_op, context);
  return fitted(mapping, shape);
}

Mapping mapping_by_rules(const ModuleTensor& member, const DeviceMesh& mesh,
                         const RuleIndex& rules) {
  const auto mapping_of = [&](const nn::ShardRule& rule) {
    return mapping_for(member, Plain::of(DeviceMapping(mesh, rule.placements)));
  };
  const nn::ShardRule* first = rules.first(member.names);
  if (first == nullptr) return Mapping{&Mesh::of(mesh)};
  const Mapping mapping = mapping_of(*first);
  for (const std::string& name : member.names) {
    const nn::ShardRule* own = rules.first({&name, 1});
    if (own != nullptr && own->pattern == name && mapping_of(*own) != mapping) {
      fail<ShardingError>("{} are tied, but the rules {} and {} disagree",
                          escaped(join(member.names, " and ")), *first, *own);
    }
  }
  return mapping;
}

void check_ties_survive(const nn::Module& module, std::span<const Destination> destinations) {
  std::unordered_set<const TensorImpl*> moving;
  for (const Destination& destination : destinations) {
    const Layout& layout = layout_of(destination.tensor);
    if (destination.mapping != layout.mapping ||
        destination.dtype.value_or(layout.dtype) != layout.dtype) {
      moving.insert(TensorImpl::of(destination.tensor).get());
    }
  }
  const std::vector<ModuleTensor> members = ModuleAccess::tensors_of(module);
  check_unties_nothing(
      members, [&](size_t i) { return moving.contains(TensorImpl::of(members[i].tensor).get()); });
}

// Views of a tensor that nothing else holds would keep its old data alive after they have moved.
void release_unheld_bases(std::span<const Destination> destinations) {
  std::map<const TensorImpl*, std::vector<TensorImpl*>> views;
  for (const Destination& destination : destinations) {
    TensorImpl& view = *TensorImpl::of(destination.tensor);
    if (view.base) views[view.base.get()].push_back(&view);
  }
  for (const auto& [base, all] : views) {
    if (all[0]->base.use_count() > std::ssize(all)) continue;
    for (TensorImpl* view : all) unlink_view(*view);
  }
}

}  // namespace

Mapping split_further(const Layout& layout, size_t axis) {
  const auto along = [&](int64_t dim) {
    Mapping mapping = layout.mapping;
    mapping.split(axis, dim);
    return mapping;
  };
  int64_t shards = 1;
  for (const size_t splitter : along(0).axes_of(0))
    shards *= layout.mapping.mesh->axis_size(splitter);
  if (layout.shape[0] % shards == 0) return along(0);

  const auto largest_shard = [&](int64_t dim) {
    return numel(layout.on(along(dim)).local_shape(0));
  };
  int64_t best = 0;
  for (int64_t dim = 1; dim < rank(layout.shape); ++dim) {
    if (largest_shard(dim) < largest_shard(best)) best = dim;
  }
  return along(best);
}

void place_all(const nn::Module& module, std::span<const Destination> destinations) {
  if (thread_state.modes.dry_run) {
    fail<ShardingError>("cannot move a module while plan_sharding runs");
  }
  check_ties_survive(module, destinations);
  const NoGradGuard no_grad;
  std::vector<std::pair<Tensor, Tensor>> moved;
  for (const Destination& destination : destinations) {
    const auto move = [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      return moved_in_every_process(tensor, destination.mapping)
          .to(destination.dtype.value_or(tensor.dtype()));
    };
    moved.emplace_back(move(destination.tensor), move(destination.tensor.grad()));
  }
  release_unheld_bases(destinations);
  Tensors tensors;
  for (size_t i = 0; i < destinations.size(); ++i) {
    tensors.push_back(destinations[i].tensor);
    replace_data(destinations[i].tensor, moved[i].first, moved[i].second,
                 destinations[i].fully_sharded_axes);
  }
  prefetch_from_now(tensors);
}

void check_unties_nothing(std::span<const ModuleTensor> members, FunctionRef<bool(size_t)> moves) {
  Tensors tensors;
  for (const ModuleTensor& member : members) tensors.push_back(member.tensor);
  processes_of(tensors).together([&] {
    for (const auto& [a, b] : find_shared_memory(tensors)) {
      if (!moves(a) && !moves(b)) continue;
      fail<ShardingError>(
          "{} and {} share memory, and moving them would untie them; keep one tensor and take the "
          "view in the forward pass, or clone() one",
          in_quotes(members[a].names[0]), in_quotes(members[b].names[0]));
    }
  });
}

}  // namespace detail

using namespace detail;

std::string to_string(const nn::ShardRule& rule) {
  return format("{}: {{{}}}", in_quotes(rule.pattern), join(rule.placements));
}

namespace nn {

void Module::to(const DeviceMapping& mapping) {
  const OpScope scope("to");
  std::vector<Destination> destinations;
  for (const ModuleTensor& member : ModuleAccess::tensors_of(*this)) {
    destinations.push_back({member.tensor, mapping_for(member, Plain::of(mapping))});
  }
  place_all(*this, destinations);
}

void Module::to(DType dtype) {
  const OpScope scope("to");
  check_valid(dtype);
  if (!is_floating_point(dtype)) fail<ValueError>("a module needs a float dtype, not {}", dtype);
  std::vector<Destination> destinations;
  for (const ModuleTensor& member : ModuleAccess::tensors_of(*this)) {
    const Value& value = *value_of(member.tensor);
    if (!is_floating_point(value.layout.dtype)) continue;
    destinations.push_back(
        {member.tensor, value.layout.mapping, hints_of(member.tensor).fully_sharded_axes, dtype});
  }
  place_all(*this, destinations);
}

void shard(Module& module, const DeviceMesh& mesh, const std::vector<ShardRule>& rules) {
  const OpScope scope("shard");
  const std::vector<ModuleTensor> members = ModuleAccess::tensors_of(module);
  std::unordered_set<std::string_view> names;
  for (const ModuleTensor& member : members) names.insert(member.names.begin(), member.names.end());
  for (const ShardRule& rule : rules) {
    if (rule.placements.size() != mesh.shape().size()) {
      fail<ShardingError>("the rule {} needs one placement for each axis of {}", rule, mesh);
    }
    const auto is_match = [&](std::string_view name) { return matches(rule.pattern, name); };
    if (RuleIndex::has_star(rule) ? std::ranges::none_of(names, is_match)
                                  : !names.contains(rule.pattern)) {
      fail<ValueError>("the pattern {} matches no parameter or buffer{}", in_quotes(rule.pattern),
                       members.empty() ? "" : "; one is named " + in_quotes(members[0].names[0]));
    }
  }
  std::vector<Destination> destinations;
  destinations.reserve(members.size());
  const RuleIndex index(rules);
  for (const ModuleTensor& member : members) {
    destinations.push_back({member.tensor, mapping_by_rules(member, mesh, index)});
  }
  place_all(module, destinations);
}

void shard(Module& module, const ShardingPlan& plan) {
  const OpScope scope("shard");
  const Plan& planned = Plan::of(plan);
  const Mesh* only_mesh = planned.only_mesh();
  std::vector<Destination> destinations;
  for (const ModuleTensor& member : ModuleAccess::tensors_of(module)) {
    const auto found = planned.results.find(member.tensor.id());
    if (found != planned.results.end() && !found->second.annotations.empty()) {
      destinations.push_back({member.tensor, found->second.layout.mapping});
    } else if (only_mesh != nullptr) {
      destinations.push_back({member.tensor, Mapping{only_mesh}});
    }
  }
  place_all(module, destinations);
}

void fully_shard(Module& module, std::string_view mesh_axis) {
  const OpScope scope("fully_shard");
  std::vector<Destination> destinations;
  for (const ModuleTensor& member : ModuleAccess::tensors_of(module)) {
    if (!member.is_parameter) continue;
    const Value& value = *value_of(member.tensor);
    const Layout& layout = value.layout;
    if (std::ranges::count(value.mesh().names, mesh_axis) == 0) {
      fail<ShardingError>("{} is {}, with no mesh axis {}; call shard() with such a mesh first",
                          in_quotes(member.names[0]), describe(layout), in_quotes(mesh_axis));
    }
    const size_t axis = value.mesh().find_axis(mesh_axis);
    if (layout.shape.empty() || layout.mapping.axes[axis].is_sharded()) continue;
    destinations.push_back(
        {member.tensor, split_further(layout, axis),
         static_cast<uint8_t>(hints_of(member.tensor).fully_sharded_axes | 1U << axis)});
  }
  place_all(module, destinations);
}

}  // namespace nn
}  // namespace shardgrad
