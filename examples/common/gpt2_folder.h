// GPT-2 as Hugging Face stores it: a folder with config.json and model.safetensors.
#pragma once

#include <filesystem>

#include "common/models.h"

namespace examples {

/// In eval mode, as float32.
Gpt load_gpt2(const std::filesystem::path& folder);

/// Writes the model's weights to `folder`, with the configuration and tokenizer of `original`.
void save_gpt2(const Gpt& model, const std::filesystem::path& folder,
               const std::filesystem::path& original);

}  // namespace examples
