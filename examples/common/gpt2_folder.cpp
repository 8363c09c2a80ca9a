#include "common/gpt2_folder.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "common/job.h"

namespace examples {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int64_t kLargestSize = 1 << 24;
const char* const kFix = "; fetch the model with scripts/gpt2.py fetch";

GptConfig parse_config(const Json& json) {
  if (!json.is_object()) throw FormatError("it is not a JSON object");
  const auto refuse = [&](const std::string& key, const std::string& needed) {
    const std::string given = !json.contains(key)         ? "missing"
                              : json[key].is_structured() ? json[key].type_name()
                                                          : json[key].dump();
    return FormatError(key + " is " + given + ", but must be " + needed);
  };
  const auto size = [&](const std::string& key) {
    if (!json.contains(key) || !json[key].is_number_integer() || json[key] < 1 ||
        json[key] > kLargestSize) {
      throw refuse(key, "an integer from 1 to " + std::to_string(kLargestSize));
    }
    return json[key].get<int64_t>();
  };
  // Each of these values is also the default.
  const auto require = [&](const std::string& key, const Json& value) {
    if (json.contains(key) && json[key] != value) throw refuse(key, value.dump());
  };

  require("model_type", "gpt2");
  require("activation_function", "gelu_new");
  require("scale_attn_weights", true);
  require("scale_attn_by_inverse_layer_idx", false);
  require("add_cross_attention", false);
  require("tie_word_embeddings", true);
  GptConfig config{.vocabulary = size("vocab_size"),
                   .sequence = size("n_positions"),
                   .width = size("n_embd"),
                   .heads = size("n_head"),
                   .layers = size("n_layer")};
  if (config.width % config.heads != 0) throw refuse("n_head", "a divisor of n_embd");
  if (json.contains("n_inner") && !json["n_inner"].is_null()) require("n_inner", 4 * config.width);
  if (const auto eps = json.find("layer_norm_epsilon"); eps != json.end()) {
    if (!eps->is_number() || *eps < 0) throw refuse(eps.key(), "a number, at least 0");
    config.norm_eps = eps->get<double>();
  }
  return config;
}

GptConfig read_config(const fs::path& path) {
  std::ifstream file(path);
  if (!file || !fs::is_regular_file(path)) throw IoError("cannot read " + path.string() + kFix);
  try {
    return parse_config(Json::parse(file));
  } catch (const Json::exception& error) {
    throw FormatError(path.string() + " is not JSON in UTF-8: " + error.what());
  } catch (const FormatError& error) {
    throw FormatError(path.string() + ": " + error.what());
  }
}

// One of their tensors, and those of ours that lie side by side in its last dimension.
struct Counterpart {
  std::string theirs;
  std::vector<std::string> ours;
  Shape shape;
  bool transposed = false;  // Their linear layers keep weights as (in, out).
};

void for_each_counterpart(const GptConfig& config,
                          const std::function<void(const Counterpart&)>& visit) {
  const int64_t width = config.width;
  const auto visit_layer = [&](const std::string& theirs, const std::string& prefix,
                               const std::vector<std::string>& ours, const Shape& weight) {
    for (const char* part : {".weight", ".bias"}) {
      const bool is_matrix = weight.size() == 2 && part == std::string_view(".weight");
      Counterpart pair{theirs + part, {}, is_matrix ? weight : Shape{weight[-1]}, is_matrix};
      for (const std::string& name : ours) pair.ours.push_back(prefix + name + part);
      visit(pair);
    }
  };
  visit({"wte.weight", {"tokens.weight"}, {config.vocabulary, width}});
  visit({"wpe.weight", {"positions.weight"}, {config.sequence, width}});
  visit_layer("ln_f", "", {"norm"}, {width});
  for (int64_t i = 0; i < config.layers; ++i) {
    const std::string ours = std::to_string(i) + ".";
    const std::string theirs = "h." + ours;
    visit_layer(theirs + "ln_1", ours, {"norm1"}, {width});
    visit_layer(theirs + "ln_2", ours, {"norm2"}, {width});
    visit_layer(theirs + "attn.c_attn", ours, {"query", "key", "value"}, {width, 3 * width});
    visit_layer(theirs + "attn.c_proj", ours, {"proj"}, {width, width});
    visit_layer(theirs + "mlp.c_fc", ours, {"up"}, {width, 4 * width});
    visit_layer(theirs + "mlp.c_proj", ours, {"down"}, {4 * width, width});
  }
}

fs::path find_weights(const fs::path& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (fs::exists(folder / name)) return folder / name;
  }
  throw IoError((folder / "model.safetensors").string() + " is missing" + kFix);
}

}  // namespace

Gpt load_gpt2(const fs::path& folder) {
  const GptConfig config = read_config(folder / "config.json");
  const fs::path path = find_weights(folder);
  const StateDict saved = load_safetensors(path);
  const std::string prefix = saved.contains("wte.weight") ? "" : "transformer.";
  const auto mismatch = [&](const std::string& how) {
    return FormatError(path.string() + " does not match config.json: " + how);
  };
  if (saved.contains(prefix + "h." + std::to_string(config.layers) + ".ln_1.weight")) {
    throw mismatch("it has more than " + std::to_string(config.layers) + " layers");
  }

  StateDict state;
  for_each_counterpart(config, [&](const Counterpart& pair) {
    const auto found = saved.find(prefix + pair.theirs);
    if (found == saved.end() || found->second.shape() != pair.shape) {
      throw mismatch("it has no " + pair.theirs + " of shape " + to_string(pair.shape));
    }
    const Tensors parts = chunk(found->second, std::ssize(pair.ours), -1);
    for (size_t i = 0; i < parts.size(); ++i) {
      state[pair.ours[i]] = pair.transposed ? transpose(parts[i], 0, 1) : parts[i];
    }
  });
  Gpt model(config);
  model.load_state_dict(state);
  model.eval();
  return model;
}

void save_gpt2(const Gpt& model, const fs::path& folder, const fs::path& original) {
  const StateDict state = model.state_dict();
  StateDict saved;
  for_each_counterpart(model.config, [&](const Counterpart& pair) {
    Tensors parts;
    for (const std::string& name : pair.ours) {
      const Tensor whole = state.at(name).to(cpu());
      parts.push_back(pair.transposed ? transpose(whole, 0, 1) : whole);
    }
    saved["transformer." + pair.theirs] = cat(parts, -1);
  });
  if (!is_first_process()) return;
  fs::create_directories(folder);
  save_safetensors(folder / "model.safetensors", saved, {{"format", "pt"}});
  if (fs::equivalent(folder, original)) return;
  for (const char* name : {"config.json", "tokenizer.json"}) {
    if (!fs::exists(original / name)) continue;
    fs::copy_file(original / name, folder / name, fs::copy_options::overwrite_existing);
  }
}

}  // namespace examples
