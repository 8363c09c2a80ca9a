// Continuing prompts, a token at a time, with a key-value cache.
#pragma once

#include <random>

#include "llm/language_model.h"

namespace examples {

using Ids = std::vector<int64_t>;

/// These apply in the order of the fields, as they do in `transformers`.
struct Sampling {
  /// Divides the positive logits, and multiplies the negative ones, of the tokens seen so far.
  double repetition_penalty = 1;
  double temperature = 0;  ///< 0 takes the likeliest token.
  int64_t top_k = 0;       ///< Keeps so many of the likeliest tokens. 0 keeps all.
  double top_p = 1;        ///< Keeps the fewest tokens whose probabilities reach this.
};

/// The next token of a text. ValueError if a logit is NaN or +inf.
int64_t sample(std::vector<float> logits, const Ids& text, const Sampling& sampling,
               std::mt19937_64& random);

struct GenerationOptions {
  int64_t tokens = 128;  ///< The most that a prompt gets.
  Sampling sampling = {};
  uint64_t seed = 0;  ///< Each prompt has a generator of its own, with this seed.
  Ids end_tokens = {};
  DeviceMapping batch_mapping = cpu();
};

struct Continuation {
  enum class End { not_yet, end_token, enough_tokens, full_context };

  Ids ids;  ///< Without the end token.
  End end = End::not_yet;
};

/// Continues the prompts as one batch. Each gets what it would get alone, up to rounding. They may
/// differ in length, and none is empty. `on_token` hears of each token as it is chosen.
std::vector<Continuation> continue_prompts(
    const LanguageModel& model, const std::vector<Ids>& prompts, const GenerationOptions& options,
    const std::function<void(size_t prompt, int64_t id)>& on_token = {});

}  // namespace examples
