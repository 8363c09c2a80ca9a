#include "llm/folder.h"

#include <algorithm>
#include <fstream>

#include "common/job.h"
#include "common/text.h"
#include "llm/config.h"
#include "llm/placing.h"

namespace examples {
namespace {

namespace fs = std::filesystem;

// One file, or an index of several.
fs::path find_weights(const fs::path& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (exists(folder / name)) return folder / name;
  }
  throw IoError((folder / "model.safetensors").string() +
                " is missing, and so is model.safetensors.index.json; weights in another format "
                "must be converted first");
}

bool is_index(const fs::path& weights) { return weights.extension() == ".json"; }

// Whether the file's names lack the prefix that the model gives its body's.
bool holds_body_alone(const fs::path& weights, const nn::Module& body) {
  const std::optional<Settings> names =
      is_index(weights) ? Settings(weights).object("weight_map") : Settings::header_of(weights);
  return names && names->has(body.state_dict().rbegin()->first);
}

// Older files hold the causal mask and the rotary frequencies, which are computed here.
bool is_computed(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with(".rotary_emb.inv_freq");
}

bool is_tied(const LanguageModel& model) {
  return std::ranges::none_of(model.parameters(), [](const Tensor& parameter) {
    return parameter.name() == "lm_head.weight";
  });
}

void load_weights(LanguageModel& model, const DeviceMesh& mesh, const fs::path& weights) {
  const std::string mismatch = weights.string() + " does not match config.json: ";
  nn::Module& stored =
      is_tied(model) && holds_body_alone(weights, model.body()) ? model.body() : model;
  nn::LoadResult result;
  try {
    result = nn::materialize(stored, mesh, weights);
  } catch (const ValueError& error) {
    const std::string cause = error.what();  // Its advice is for a programmer.
    throw FormatError(mismatch + cause.substr(0, cause.find("; pass strict")));
  }
  std::erase_if(result.unexpected, is_computed);
  if (!result.unexpected.empty()) {
    throw FormatError(mismatch + "the model has no " + result.unexpected[0]);
  }
}

}  // namespace

std::unique_ptr<LanguageModel> load_model(const fs::path& folder, DType dtype,
                                          const DeviceMesh& mesh,
                                          const std::function<void(LanguageModel&)>& place) {
  std::unique_ptr<LanguageModel> model = model_on_meta(Settings(folder / "config.json"));
  model->eval();
  model->to(dtype);
  place(*model);
  load_weights(*model, mesh, find_weights(folder));
  return model;
}

std::unique_ptr<LanguageModel> load_model(const fs::path& folder, DType dtype,
                                          const Parallelism& parallelism, int64_t interleave) {
  return load_model(folder, dtype, mesh_of(parallelism),
                    [&](LanguageModel& model) { place_on_meta(model, parallelism, interleave); });
}

DType stored_dtype(const fs::path& folder) {
  Settings config(folder / "config.json");
  const std::string name = config.text("dtype", config.text("torch_dtype", ""));
  return name == "bfloat16" ? DType::bfloat16 : name == "float16" ? DType::float16 : DType::float32;
}

std::vector<fs::path> weight_files(const fs::path& folder) {
  const fs::path weights = find_weights(folder);
  if (!is_index(weights)) return {weights};
  Settings index = Settings(weights).object("weight_map");
  std::set<fs::path> files;
  for (const std::string& name : index.unread()) files.insert(folder / index.text(name));
  return {files.begin(), files.end()};
}

void save_weights(const fs::path& path, StateDict weights) {
  // A process that held them all would write alone. With one split among all, they write together.
  Tensor& smallest = std::ranges::min_element(weights, {}, [](const auto& entry) {
                       return entry.second.numel();
                     })->second;
  if (process_count() > 1) smallest = smallest.to(DeviceMapping(process_mesh(), {Sharded{0}}));
  save_safetensors(path, weights, {{"format", "pt"}});
}

void save_model(const LanguageModel& model, const fs::path& folder, const fs::path& original) {
  StateDict weights = model.state_dict();
  if (is_tied(model)) weights.erase("lm_head.weight");
  save_weights(folder / "model.safetensors", weights);
  if (!is_first_process()) return;

  for (const char* name : kCopiedFiles) {
    if (!exists(original / name)) continue;
    remove(folder / name);  // An earlier copy may be read-only.
    copy_file(original / name, folder / name);
  }
  // Last, so that a folder with this file is whole. `transformers` casts the weights to its dtype.
  const std::string dtype = to_string(weights.begin()->second.dtype());
  write_output(folder / "config.json",
               Settings(original / "config.json").dump({"dtype", "torch_dtype"}, dtype));
}

}  // namespace examples
