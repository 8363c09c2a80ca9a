// A model as Hugging Face stores it: a folder with config.json, and the weights in
// model.safetensors or in the files that model.safetensors.index.json lists.
#pragma once

#include <array>
#include <filesystem>

#include "common/styles.h"
#include "llm/language_model.h"

namespace examples {

/// Builds and shards the model on meta, and then gives each device its own shards from the files.
/// The model is in eval mode.
std::unique_ptr<LanguageModel> load_model(const std::filesystem::path& folder,
                                          DType dtype = DType::float32,
                                          const Parallelism& parallelism = {},
                                          int64_t interleave = 1);
/// The same in any layout, which `place` gives the model on a meta mesh with the axes of `mesh`.
std::unique_ptr<LanguageModel> load_model(const std::filesystem::path& folder, DType dtype,
                                          const DeviceMesh& mesh,
                                          const std::function<void(LanguageModel&)>& place);

/// What config.json says that the weights are, or else float32.
DType stored_dtype(const std::filesystem::path& folder);
/// The safetensors files that hold the weights.
std::vector<std::filesystem::path> weight_files(const std::filesystem::path& folder);

inline constexpr std::array kCopiedFiles{
    "added_tokens.json", "chat_template.jinja",     "generation_config.json",
    "merges.txt",        "special_tokens_map.json", "tokenizer.json",
    "tokenizer.model",   "tokenizer_config.json",   "vocab.json"};

/// Writes the weights, and copies the settings and the tokenizer from the folder that the model
/// came from. Every process makes the call.
void save_model(const LanguageModel& model, const std::filesystem::path& folder,
                const std::filesystem::path& original);

/// Every process makes this call, and the first writes the file.
void save_weights(const std::filesystem::path& path, StateDict weights);

}  // namespace examples
