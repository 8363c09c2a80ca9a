#include "common/styles.h"

#include <algorithm>
#include <cctype>
#include <charconv>

namespace examples {
namespace {

// The parts between separators, in lower case and with no space around them.
std::vector<std::string> parts_of(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    if (c == separator) {
      parts.emplace_back();
    } else {
      parts.back() += static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    }
  }
  for (std::string& part : parts) {
    part.erase(0, part.find_first_not_of(" \t\r\n"));
    part.erase(part.find_last_not_of(" \t\r\n") + 1);
  }
  return parts;
}

bool has_axis(const DeviceMesh& mesh, std::string_view name) {
  return std::ranges::count(mesh.axis_names(), name) > 0;
}

std::vector<Placement> placements(const DeviceMesh& mesh, Placement on_dp, Placement on_tp) {
  std::vector<Placement> list;
  for (const std::string& axis : mesh.axis_names()) {
    list.push_back(axis == "dp" ? on_dp : axis == "tp" ? on_tp : Replicated{});
  }
  return list;
}

Placement batch_placement(const Styles& styles) {
  return styles.data ? Placement(Sharded{0}) : Replicated{};
}

}  // namespace

Styles parse_styles(std::string_view text) {
  const std::vector<std::string> names = parts_of(text, ',');
  Styles styles;
  if (names.size() == 1 && names[0] == "none") return styles;
  for (const std::string& name : names) {
    if (name == "data" || name == "fsdp") {
      styles.data = true;
      styles.fsdp |= name == "fsdp";
    } else if (name == "tensor" || name == "vocabulary" || name == "sequence") {
      styles.tensor = true;
      styles.vocabulary |= name != "tensor";
      styles.sequence |= name == "sequence";
    } else if (name == "auto") {
      styles.automatic = true;
    } else {
      throw ValueError(
          "--parallel takes none, or a list of data, fsdp, tensor, vocabulary, sequence and auto, "
          "not '" +
          std::string(text) + "'");
    }
  }
  return styles;
}

std::vector<MeshAxis> parse_mesh(std::string_view text) {
  std::vector<MeshAxis> axes;
  for (const std::string& part : parts_of(text, ',')) {
    const std::vector<std::string> sides = parts_of(part, '=');
    const char* end = sides.back().data() + sides.back().size();
    int64_t size = 0;
    const bool is_number = std::from_chars(sides.back().data(), end, size).ptr == end;
    if (sides.size() != 2 || (sides[0] != "dp" && sides[0] != "tp") || !is_number || size < 1) {
      throw ValueError("--mesh takes the sizes of the axes dp and tp, as in dp=2,tp=2, not '" +
                       std::string(text) + "'");
    }
    axes.push_back({sides[0], size});
  }
  return axes;
}

Parallelism::Parallelism(const DeviceMesh& mesh, std::string_view styles)
    : mesh_(mesh), styles_(parse_styles(styles)) {
  if (styles_.automatic && styles_.tensor) {
    throw ValueError("--parallel auto chooses the tensor style itself; combine it with fsdp only");
  }
  if (styles_.automatic && has_axis(mesh, "dp")) styles_.data = true;
  if ((styles_.data && !has_axis(mesh, "dp")) || (styles_.tensor && !has_axis(mesh, "tp"))) {
    throw ValueError("--parallel " + std::string(styles) + " needs a mesh with the axis " +
                     (styles_.data && !has_axis(mesh, "dp") ? "dp" : "tp") +
                     ", as in --mesh dp=2,tp=2");
  }
}

Parallelism Parallelism::from_flags(std::string_view mesh, std::string_view styles, int64_t devices,
                                    DeviceMesh (*make_mesh)(const std::vector<MeshAxis>&)) {
  if (!mesh.empty()) {
    const DeviceMesh given = make_mesh(parse_mesh(mesh));
    if (!styles.empty()) return {given, styles};
    return {given, !has_axis(given, "tp")  ? "data"
                   : has_axis(given, "dp") ? "data,tensor"
                                           : "tensor"};
  }
  if (styles.empty()) styles = devices > 1 ? "data" : "none";
  const Styles wanted = parse_styles(styles);
  if (!wanted.data && !wanted.tensor && !wanted.automatic) return {};
  return {make_mesh({{wanted.data ? "dp" : "tp", devices > 0 ? devices : 2}}), styles};
}

void Parallelism::shard(nn::Module& model, const Patterns& by_rows,
                        const Patterns& by_columns) const {
  if (!mesh_) return;
  std::vector<nn::ShardRule> rules;
  for (int64_t dim = 0; styles_.tensor && dim < 2; ++dim) {
    for (const std::string& pattern : dim == 0 ? by_rows : by_columns) {
      rules.push_back({pattern, placements(*mesh_, Replicated{}, Sharded{dim})});
    }
  }
  nn::shard(model, *mesh_, rules);
  if (styles_.fsdp) nn::fully_shard(model, "dp");
}

void Parallelism::refuse_gpt_styles() const {
  if (styles_.vocabulary || styles_.automatic) {
    throw ValueError("the vocabulary, sequence and auto styles are for a GPT");
  }
}

void Parallelism::place(Tiny& model) const {
  refuse_gpt_styles();
  shard(model, {"fc1.*"}, {"fc2.weight"});
}

void Parallelism::place(Mlp& model) const {
  refuse_gpt_styles();
  shard(model, {"fc1.*"}, {"fc2.weight"});
}

void Parallelism::place(Cnn& model) const {
  refuse_gpt_styles();
  shard(model, {"fc1.*"}, {"out.weight"});
}

void Parallelism::place(ResNet& model) const {
  refuse_gpt_styles();
  shard(model,
        {"layer*.conv1.weight", "layer*.bn1.weight", "layer*.bn1.bias", "layer*.bn1.running_*"},
        {"layer*.conv2.weight"});
}

void Parallelism::place_by_plan(Gpt& model) const {
  if (!mesh_) return;
  model.config.residual.reset();
  model.config.features.emplace(*mesh_, placements(*mesh_, batch_placement(styles_), Sharded{2}));
  const Tensor ids = zeros({mesh_->size(), model.config.sequence}, {.dtype = DType::int64});
  const ShardingPlan plan = plan_sharding([&] { return Tensors{model.loss(ids, ids)}; });
  model.config.features.reset();
  nn::shard(model, plan);
  if (styles_.fsdp) nn::fully_shard(model, "dp");
}

void Parallelism::place(Gpt& model) const {
  if (styles_.automatic) return place_by_plan(model);
  Patterns by_rows{"*.query.*", "*.key.*", "*.value.*", "*.up.*"};
  if (styles_.vocabulary) by_rows.emplace_back("tokens.weight");
  shard(model, by_rows, {"*.proj.weight", "*.down.weight"});
  model.config.residual.reset();
  if (mesh_ && styles_.sequence) {
    model.config.residual.emplace(*mesh_, placements(*mesh_, batch_placement(styles_), Sharded{1}));
  }
}

DeviceMapping Parallelism::batch_mapping() const {
  if (!mesh_) return cpu();
  return {*mesh_, placements(*mesh_, batch_placement(styles_), Replicated{})};
}

}  // namespace examples
