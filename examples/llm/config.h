// What config.json and generation_config.json mean.
#pragma once

#include "llm/generation.h"
#include "llm/settings.h"

namespace examples {

/// A model with random weights, on the default device. Each key of config.json is implemented, or
/// is known not to affect the model, or is refused by name.
/// With `layers`, it has only that many.
std::unique_ptr<LanguageModel> make_model(Settings config, std::optional<int64_t> layers = {});
/// The same with no memory.
std::unique_ptr<LanguageModel> model_on_meta(const Settings& config,
                                             std::optional<int64_t> layers = {});

/// How a folder asks to be sampled from.
struct GenerationConfig {
  GenerationOptions options;
  bool samples = false;  ///< If not, the temperature counts only if a flag asks to sample.
  std::optional<int64_t> first_token;   ///< For an empty prompt.
  std::vector<std::string> unhonoured;  ///< The keys that are not implemented.
};
/// From generation_config.json or, if there is none, from config.json.
GenerationConfig read_generation_config(const std::filesystem::path& folder);

}  // namespace examples
