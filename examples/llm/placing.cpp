#include "llm/placing.h"

namespace examples {
namespace {

DeviceMesh meta_twin(const DeviceMesh& mesh) {
  std::vector<MeshAxis> axes;
  for (const std::string& name : mesh.axis_names()) axes.push_back({name, mesh.axis_size(name)});
  return meta_mesh(axes);
}

// The mapping's placements, with this one along "tp".
std::vector<Placement> with_tp(const DeviceMapping& mapping, Placement on_tp) {
  std::vector<Placement> placements = mapping.placements();
  for (size_t axis = 0; axis < placements.size(); ++axis) {
    if (mapping.mesh().axis_names()[axis] == "tp") placements[axis] = on_tp;
  }
  return placements;
}

std::vector<nn::ShardRule> rules_of(const Splits& splits, const Styles& styles,
                                    const DeviceMesh& mesh) {
  std::vector<nn::ShardRule> rules;
  const auto add = [&](const std::vector<std::string>& patterns, int64_t dim) {
    for (const std::string& name : patterns) rules.push_back({name, with_tp(mesh, Sharded{dim})});
  };
  if (styles.tensor) {
    add(splits.by_rows, 0);
    add(splits.by_columns, 1);
  }
  if (styles.vocabulary) add(splits.by_vocabulary, 0);
  return rules;
}

}  // namespace

DeviceMesh mesh_of(const Parallelism& parallelism) { return parallelism.batch_mapping().mesh(); }

void place_on_meta(LanguageModel& model, const Parallelism& parallelism) {
  const Styles& styles = parallelism.styles();
  const DeviceMapping batch = parallelism.batch_mapping();
  const DeviceMesh mesh = meta_twin(batch.mesh());
  nn::shard(model, mesh, rules_of(model.splits(), styles, mesh));
  if (styles.automatic) {
    model.hints.features.emplace(mesh, with_tp(batch, Sharded{2}));
    const Tensor ids = zeros({mesh.size(), 1}, {.dtype = DType::int64});
    nn::shard(model, plan_sharding([&] { return Tensors{model.loss(ids, ids)}; }));
    model.hints.features.reset();
  }
  if (styles.fsdp) nn::fully_shard(model, "dp");
  if (styles.sequence) model.hints.residual.emplace(batch.mesh(), with_tp(batch, Sharded{1}));
}

}  // namespace examples
