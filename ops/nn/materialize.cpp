#include <shardgrad/framework/autograd.h>
#include <shardgrad/ops/nn/materialize.h>

#include <cstring>
#include <map>

#include "framework/communication/agreement.h"
#include "framework/communication/lineage.h"
#include "framework/communication/processes.h"
#include "framework/dispatch/prefetch.h"
#include "framework/dispatch/replay.h"
#include "framework/graph/leaves.h"
#include "framework/io/safetensors.h"
#include "framework/storage/recipe.h"
#include "ops/nn/members.h"

namespace shardgrad::nn {
namespace {

using namespace detail;

// What becomes of one of the module's tensors.
struct Destination {
  const ModuleTensor* member;
  Mapping mapping;
  std::vector<std::string> stored_names;  // Those of its names that the file has.
  ValuePtr value;                         // Null if it keeps the values that it has.
  uint64_t digest = 0;                    // Of the records that drew them.

  [[nodiscard]] const ValuePtr& old() const { return TensorImpl::of(member->tensor)->value; }
  [[nodiscard]] std::string name() const { return in_quotes(member->names[0]); }
  [[nodiscard]] bool is_read() const { return !stored_names.empty(); }
  [[nodiscard]] bool is_drawn() const { return !is_read() && old()->mesh().is_meta(); }
  /// From one real device, which takes no communication.
  [[nodiscard]] bool is_copied() const {
    return !is_read() && !is_drawn() && old()->mesh().is_bare_device() &&
           &old()->mesh() != mapping.mesh && old()->layout.mapping.is_replicated();
  }
};

// Runs work on one tensor, whose name any error then carries.
void for_tensor(const Destination& destination, FunctionRef<void()> work) {
  const std::string context = with_op_name(destination.name());
  const Scoped<std::string_view> name_the_tensor(current_op, context);
  work();
}

// If `part` is a submesh of `mesh`, or of a meta mesh with its axes, that submesh of `mesh`.
const Mesh* same_submesh(const Mesh& part, const Mesh& mesh) {
  std::vector<MeshAxis> axes;
  axes.reserve(mesh.axis_count());
  for (size_t i = 0; i < mesh.axis_count(); ++i) axes.push_back({mesh.names[i], mesh.axis_size(i)});
  DeviceMesh model = part.is_meta() ? meta_mesh(axes) : mesh.handle();
  const int64_t first =
      std::ranges::find(model.devices(), part.devices[0]) - model.devices().begin();
  if (first == mesh.size()) return nullptr;
  DeviceMesh found = mesh.handle();
  for (size_t i = 0; i < axes.size(); ++i) {
    const auto& [name, size] = axes[i];
    if (std::ranges::count(part.names, name) > 0 && part.handle().axis_size(name) == size) continue;
    model = submesh(model, name, mesh.coordinate(first, i));
    found = submesh(found, name, mesh.coordinate(first, i));
  }
  return model == part.handle() ? &Mesh::of(found) : nullptr;
}

// The part of `mesh` that takes the place of each mesh that the module's tensors are on.
std::map<const Mesh*, const Mesh*> match_meshes(std::span<const ModuleTensor> members,
                                                const Mesh& mesh) {
  std::map<const Mesh*, const Mesh*> matches;
  for (const ModuleTensor& member : members) matches[layout_of(member.tensor).mapping.mesh];
  const auto meshes = std::ranges::count_if(
      matches, [](const auto& entry) { return !entry.first->is_bare_device(); });
  for (auto& [own, match] : matches) {
    if (own->is_bare_device() || (own->shape == mesh.shape && own->names == mesh.names)) {
      match = &mesh;
    } else if (meshes > 1 || own->size() == mesh.size()) {
      // A whole model on one smaller mesh is more likely a mistake than a pipeline's first stage.
      match = same_submesh(*own, mesh);
    }
  }
  return matches;
}

Mapping mapping_on(const Mesh* match, const Mesh& mesh, const ModuleTensor& member) {
  const Layout& layout = value_of(member.tensor)->layout;  // This brings a mirror up to date.
  const Mesh& own = *layout.mapping.mesh;
  if (layout.mapping.has(Use::unknown)) {
    fail<ShardingError>("{} is {}, which has no global value", in_quotes(member.names[0]),
                        describe(layout));
  }
  if (match == nullptr) {
    fail<ShardingError>("{} is on {}, but {} has other axes", in_quotes(member.names[0]),
                        own.handle(), mesh.handle());
  }
  return own.is_bare_device() ? Mapping{match} : Mapping{match, layout.mapping.axes};
}

// In this process's shards.
void check_ties_agree(const Destination& destination, const SafetensorsFiles& files) {
  constexpr int64_t kBlockElements = int64_t{1} << 20;
  const std::vector<std::string>& names = destination.stored_names;
  const auto compare = [&](const Shape& start, const Shape& size) {
    ValuePtr first;
    for (const std::string& name : names) {
      const ValuePtr block = unpooled_value(destination.value->layout.dtype, size);
      const Strided& array = block->shards[0];
      files.read({{name, {{start, array}}}});
      if (!first) first = block;
      if (std::memcmp(array.data, first->shards[0].data, array.bytes()) == 0) continue;
      fail<ValueError>("{} and {} are tied, but their values in {} differ", in_quotes(names[0]),
                       in_quotes(name), in_quotes(files.path_of(name).native()));
    }
  };
  for (const DistinctShard& shard : distinct_shards(*destination.value)) {
    for_each_block(shard.array.shape, kBlockElements, [&](const Shape& at, const Shape& size) {
      compare(shifted(shard.start, at), size);
    });
  }
}

class Materializer {
 public:
  Materializer(const Module& module, const DeviceMesh& mesh)
      : mesh_(Mesh::of(mesh)), processes_(mesh_), members_(ModuleAccess::tensors_of(module)) {
    if (thread_state.modes.dry_run) {
      fail<ShardingError>("cannot move a module while plan_sharding runs");
    }
    if (mesh_.is_meta()) fail<ValueError>("needs devices with memory, but {} is on meta", mesh);
    const std::map<const Mesh*, const Mesh*> matches = match_meshes(members_, mesh_);
    for (const ModuleTensor& member : members_) {
      const Mesh* match = matches.at(layout_of(member.tensor).mapping.mesh);
      destinations_.push_back({&member, mapping_on(match, mesh_, member)});
    }
    check_unties_nothing(members_, [&](size_t i) {
      return destinations_[i].mapping != destinations_[i].old()->layout.mapping;
    });
  }

  LoadResult open(const std::filesystem::path& path, bool strict) {
    LoadResult result;
    processes_.together([&] {
      files_ = std::make_unique<SafetensorsFiles>(path);
      std::set<std::string_view> names;
      for (const auto& [name, spec] : files_->specs()) names.insert(name);
      result = compare_names(members_, names);
      if (strict && !result.missing.empty()) {
        fail<ValueError>("{} lacks [{}]; pass strict = false to draw what is missing",
                         in_quotes(path.native()), escaped(abridged(result.missing)));
      }
      for (Destination& destination : destinations_) find_in_files(destination);
    });
    Digest contents;
    for (const auto& [name, spec] : files_->specs()) {
      contents.add(std::tuple(std::string_view(name), spec.dtype, spec.shape));
    }
    processes_.check_same("see different files at that path",
                          format("{} tensors, {:x}", files_->specs().size(), contents.value()));
    return result;
  }

  void run() {
    processes_.together([&] {
      for (const Destination& destination : destinations_) check_has_source(destination);
      for (Destination& destination : destinations_) {
        for_tensor(destination, [&] { make_memory(destination); });
      }
      if (files_) read();
      for (Destination& destination : destinations_) {
        if (destination.is_drawn()) for_tensor(destination, [&] { draw(destination); });
        if (destination.is_copied()) for_tensor(destination, [&] { copy_whole(destination); });
      }
    });
    for (const Destination& destination : destinations_) {
      if (destination.value && !mesh_.is_all_local()) check_processes_agree(destination);
    }
    commit();
  }

 private:
  void find_in_files(Destination& destination) const {
    const Shape& shape = destination.old()->layout.shape;
    for (const std::string& name : destination.member->saved_names) {
      const auto found = files_->specs().find(name);
      if (found == files_->specs().end()) continue;
      if (found->second.shape != shape) {
        fail<ValueError>("{} has shape {} in {}, but the module needs {}", in_quotes(name),
                         found->second.shape, in_quotes(files_->path_of(name).native()), shape);
      }
      destination.stored_names.push_back(name);
    }
  }

  static void check_has_source(const Destination& destination) {
    if (!destination.is_drawn() || has_current_recipe(*destination.old())) return;
    fail<ValueError>(
        "the values of {} cannot be drawn: meta does not keep those that come from a gradient, an "
        "optimizer, a checkpoint, local shards, or over {} ops; build the model again, or take "
        "them from a file",
        destination.name(), kMostRecordedOps);
  }

  static void make_memory(Destination& destination) {
    if (!destination.is_read() && !destination.is_drawn() && !destination.is_copied()) return;
    const Value& old = *destination.old();
    destination.value = allocate(old.layout.dtype, old.layout.shape, destination.mapping.reduced(),
                                 old.repeats_elements() ? Shape() : old.memory_order());
  }

  void read() const {
    std::vector<SafetensorsFiles::Read> reads;
    std::vector<DistinctShard> shards;
    for (const Destination& destination : destinations_) {
      if (!destination.is_read()) continue;
      if (destination.stored_names.size() > 1) check_ties_agree(destination, *files_);
      reads.push_back({destination.stored_names[0]});
      for (const DistinctShard& shard : distinct_shards(*destination.value)) {
        reads.back().boxes.push_back({shard.start, shard.array});
        shards.push_back(shard);
      }
    }
    files_->read(std::move(reads));
    for (const DistinctShard& shard : shards) shard.copy_to_replicas();
  }

  void draw(Destination& destination) const {
    Replay replay(op_to_read(destination.old()));
    if (!mesh_.is_all_local()) destination.digest = replay.digest();
    for (const DistinctShard& shard : distinct_shards(*destination.value)) {
      replay.read(shard);
      shard.copy_to_replicas();
    }
  }

  static void copy_whole(const Destination& destination) {
    for (const Strided& shard : destination.value->shards)
      copy(shard, destination.old()->shards[0]);
  }

  // Each process has made its shards alone, perhaps from another seed or another machine's file.
  void check_processes_agree(const Destination& destination) const {
    const Value& value = *destination.value;
    set_fresh_lineage(value);
    if (!destination.is_drawn()) {
      return for_tensor(destination, [&] { check_replicas(value.layout, value.shards); });
    }
    processes_.check_arguments(
        "a draw", format("{} with checksum {:016x}", destination.name(), destination.digest),
        "would make different values",
        "Give every process the same values, and the same manual_seed before it makes a model");
  }

  void commit() const {
    std::vector<std::pair<Tensor, Tensor>> placed;
    for (const Destination& destination : destinations_) {
      const Tensor& tensor = destination.member->tensor;
      const DeviceMapping mapping = Plain::wrap(destination.mapping);
      const Tensor grad = tensor.grad();
      const bool keeps_grad = grad.defined() && !destination.old()->mesh().is_meta();
      for_tensor(destination, [&] {
        placed.emplace_back(
            (destination.value ? TensorImpl::make(destination.value) : tensor).to(mapping),
            keeps_grad ? grad.to(mapping) : Tensor());
      });
    }
    for (size_t i = 0; i < destinations_.size(); ++i) {
      const Destination& destination = destinations_[i];
      const Tensor& tensor = destination.member->tensor;
      const bool is_overwritten = destination.is_read() && !destination.old()->mesh().is_meta();
      // If it is a mirror, it may hold stale elements of a tensor that has just been loaded.
      if (is_overwritten) refresh(*destination.old());
      replace_data(tensor, placed[i].first, placed[i].second, hints_of(tensor).fully_sharded_axes);
      if (!is_overwritten) continue;
      // Its earlier views must hear of the new values.
      const Value& value = *TensorImpl::of(tensor)->value;
      mark_written(*value.storage, "materialize");
      write_back(value);
    }
    Tensors tensors;
    for (const Destination& destination : destinations_)
      tensors.push_back(destination.member->tensor);
    prefetch_from_now(tensors);
  }

  const OpScope scope_{"materialize"};
  const Immediately now_;  // So that errors name their tensors.
  const NoGradGuard no_grad_;
  const Mesh& mesh_;
  const Processes processes_;
  const std::vector<ModuleTensor> members_;
  std::vector<Destination> destinations_;
  std::unique_ptr<SafetensorsFiles> files_;  // Null if all values are drawn.
};

}  // namespace

void materialize(Module& module, const DeviceMesh& mesh) { Materializer(module, mesh).run(); }

void materialize(Module& module, Device device) { materialize(module, Mesh::of(device).handle()); }

LoadResult materialize(Module& module, const DeviceMesh& mesh, const std::filesystem::path& weights,
                       bool strict) {
  Materializer materializer(module, mesh);
  LoadResult result = materializer.open(weights, strict);
  materializer.run();
  return result;
}

LoadResult materialize(Module& module, Device device, const std::filesystem::path& weights,
                       bool strict) {
  return materialize(module, Mesh::of(device).handle(), weights, strict);
}

}  // namespace shardgrad::nn
