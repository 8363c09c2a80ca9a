#include "llm/config.h"

#include <algorithm>
#include <cmath>

#include "llm/gpt2.h"
#include "llm/llama.h"

namespace examples {
namespace {

constexpr int64_t kMostSize = 1 << 24, kMostLayers = 1024, kMostHeads = 4096;

// The settings of generation that are not implemented, each with the value that turns it off.
const std::pair<const char*, const char*> kOtherGenerationKeys[] = {
    {"bad_words_ids", "null"},
    {"begin_suppress_tokens", "null"},
    {"diversity_penalty", "0"},
    {"early_stopping", "false"},
    {"encoder_no_repeat_ngram_size", "0"},
    {"exponential_decay_length_penalty", "null"},
    {"forced_bos_token_id", "null"},
    {"forced_eos_token_id", "null"},
    {"length_penalty", "1"},
    {"max_length", "20"},
    {"min_length", "0"},
    {"min_p", "0"},
    {"no_repeat_ngram_size", "0"},
    {"num_beam_groups", "1"},
    {"num_beams", "1"},
    {"num_return_sequences", "1"},
    {"remove_invalid_values", "false"},
    {"suppress_tokens", "null"},
    {"typical_p", "1"}};

// The keys that say who wrote a file, or that matter only to other libraries and other tasks.
void skip_remarks(Settings& json) {
  json.skip({"architectures",
             "attn_implementation",
             "cache_implementation",
             "chunk_size_feed_forward",
             "dtype",
             "finetuning_task",
             "gradient_checkpointing",
             "id2label",
             "initializer_range",
             "is_decoder",
             "is_llama_config",
             "label2id",
             "output_attentions",
             "output_hidden_states",
             "output_past",
             "output_scores",
             "pad_token_id",
             "pretraining_tp",
             "problem_type",
             "return_dict",
             "return_dict_in_generate",
             "sep_token_id",
             "task_specific_params",
             "tf_legacy_loss",
             "tokenizer_class",
             "torch_dtype",
             "torchscript",
             "transformers.js_config",
             "unsloth_fixed",
             "use_bfloat16",
             "use_cache"});
  for (const std::string& key : json.unread()) {
    if (key.starts_with('_') || key.ends_with("_version")) json.skip({key});
  }
}

// Older files keep these in config.json. read_generation_config sees to them.
void skip_generation(Settings& json) {
  json.skip({"bos_token_id", "do_sample", "eos_token_id", "max_new_tokens", "repetition_penalty",
             "temperature", "top_k", "top_p"});
  for (const auto& [key, off] : kOtherGenerationKeys) json.skip({key});
}

Gpt2Config gpt2_config(Settings& json) {
  Gpt2Config c{.vocabulary = json.integer("vocab_size", 1, kMostSize),
               .context = json.integer("n_positions", 1, kMostSize),
               .layers = json.integer("n_layer", 1, kMostLayers),
               .width = json.integer("n_embd", 1, kMostSize),
               .heads = json.integer("n_head", 1, kMostHeads),
               .norm_eps = json.number("layer_norm_epsilon", 0, 1, 1e-5),
               .embedding_dropout = json.number("embd_pdrop", 0, 1, 0.1),
               .attention_dropout = json.number("attn_pdrop", 0, 1, 0.1),
               .residual_dropout = json.number("resid_pdrop", 0, 1, 0.1),
               .tied = json.boolean("tie_word_embeddings", true)};
  c.hidden = json.integer("n_inner", 1, kMostSize, 4 * c.width);
  if (c.width % c.heads != 0) json.refuse("n_head", "a divisor of n_embd");
  const std::string activation =
      json.choice("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu"}, "gelu_new");
  c.activation = activation == "gelu" ? Gelu::exact : Gelu::tanh;
  json.require("scale_attn_weights", "true");
  json.require("scale_attn_by_inverse_layer_idx", "false");
  json.require("n_special", "0");
  json.skip({"predict_special_tokens"});  // There are none.
  // Scores are always float32, which is what reorder_and_upcast_attn asks for.
  json.skip({"n_ctx", "reorder_and_upcast_attn", "summary_activation", "summary_first_dropout",
             "summary_proj_to_labels", "summary_type", "summary_use_proj"});
  return c;
}

void read_yarn(Settings& rope, RotaryConfig& c) {
  c.slow = rope.number("beta_slow", 1e-6, 1e6, 1);
  c.fast = rope.number("beta_fast", c.slow, 1e6, 32);
  c.truncate = rope.boolean("truncate", !rope.is_null("truncate"));  // As in `transformers`.
  const auto amplitude = [&](double scale) { return 1 + 0.1 * scale * std::log(c.factor); };
  const double above = rope.number("mscale", 0, 1e6, 0);
  const double below = rope.number("mscale_all_dim", 0, 1e6, 0);
  c.amplitude =
      rope.number("attention_factor", 0, 1e6,
                  above > 0 && below > 0 ? amplitude(above) / amplitude(below) : amplitude(1));
}

// Newer files keep it all in rope_parameters, and older ones in rope_theta and rope_scaling.
RotaryConfig rotary_config(Settings& json, int64_t positions) {
  using Scaling = RotaryConfig::Scaling;
  if (json.has("rope_scaling") && json.has("rope_parameters")) {
    json.refuse("rope_scaling", "left out where there is rope_parameters");
  }
  Settings rope = json.object(json.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const std::vector<std::string> kinds{"default", "linear", "llama3", "yarn"};  // As Scaling.
  const std::string kind = rope.choice("rope_type", kinds, rope.choice("type", kinds, "default"));
  RotaryConfig c{
      .base = rope.number("rope_theta", 2, 1e15, json.number("rope_theta", 2, 1e15, 10000)),
      .scaling = static_cast<Scaling>(std::ranges::find(kinds, kind) - kinds.begin())};
  if (c.scaling != Scaling::none) c.factor = rope.number("factor", 1, 1e6);
  if (c.scaling == Scaling::llama3 || c.scaling == Scaling::yarn) {
    c.original_context = rope.integer("original_max_position_embeddings", 1, kMostSize, positions);
  }
  if (c.scaling == Scaling::llama3) {
    c.slow = rope.number("low_freq_factor", 1e-6, 1e6);
    c.fast = rope.number("high_freq_factor", c.slow, 1e6);
  }
  if (c.scaling == Scaling::yarn) read_yarn(rope, c);
  json.require("rope_interleaved", "false");
  json.require("partial_rotary_factor", "1");
  rope.require("partial_rotary_factor", "1");
  rope.refuse_unread();
  return c;
}

// With linear and yarn, max_position_embeddings is often left as it was before the scaling.
int64_t context_of(const RotaryConfig& rotary, int64_t positions) {
  const double scaled = rotary.scaling == RotaryConfig::Scaling::linear ? positions
                        : rotary.scaling == RotaryConfig::Scaling::yarn ? rotary.original_context
                                                                        : 0;
  return std::clamp<int64_t>(scaled * rotary.factor, positions, kMostSize);
}

int64_t window_of(Settings& json) {
  return json.is_null("sliding_window") ? 0 : json.integer("sliding_window", 1, kMostSize, 4096);
}

std::vector<int64_t> qwen2_windows(Settings& json, int64_t layers) {
  const int64_t size = window_of(json);
  const int64_t window = json.boolean("use_sliding_window", false) ? size : 0;
  const int64_t first = json.integer("max_window_layers", 0, kMostLayers, 28);
  const std::vector<std::string> types = json.texts("layer_types");
  if (json.has("layer_types") && std::ssize(types) != layers) {
    json.refuse("layer_types", "as long as num_hidden_layers");
  }
  std::vector<int64_t> windows;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const bool slides = types.empty() ? layer >= first : types[layer] != "full_attention";
    if (slides && !types.empty() && (types[layer] != "sliding_attention" || window == 0)) {
      json.refuse("layer_types", "full_attention or, with use_sliding_window, sliding_attention");
    }
    windows.push_back(slides ? window : 0);
  }
  return windows;
}

LlamaConfig llama_config(Settings& json, const std::string& family) {
  LlamaConfig c{.vocabulary = json.integer("vocab_size", 1, kMostSize),
                .layers = json.integer("num_hidden_layers", 1, kMostLayers),
                .width = json.integer("hidden_size", 1, kMostSize),
                .hidden = json.integer("intermediate_size", 1, kMostSize),
                .heads = json.integer("num_attention_heads", 1, kMostHeads),
                .norm_eps = json.number("rms_norm_eps", 0, 1, 1e-6),
                .attention_dropout = json.number("attention_dropout", 0, 1, 0),
                .tied = json.boolean("tie_word_embeddings", false)};
  // The defaults of `transformers`, which differ by family.
  const bool is_llama = family == "llama", is_mistral = family == "mistral";
  const bool shares_none = is_llama || json.is_null("num_key_value_heads");
  const int64_t usual_key_heads = shares_none ? c.heads : is_mistral ? 8 : 32;
  const int64_t usual_positions = is_llama ? 2048 : is_mistral ? 131072 : 32768;
  c.key_heads = json.integer("num_key_value_heads", 1, kMostHeads, usual_key_heads);
  if (c.heads % c.key_heads != 0) {
    json.refuse("num_key_value_heads", "a divisor of num_attention_heads");
  }
  c.head_width = json.integer("head_dim", 1, kMostHeads, c.width / c.heads);
  if (c.head_width == 0 || c.head_width % 2 != 0) {
    json.refuse("head_dim", "even; it is by default hidden_size / num_attention_heads");
  }
  json.choice("hidden_act", {"silu", "swish"}, "silu");
  if (json.has("pad_token_id")) {
    c.padding_token = json.integer("pad_token_id", -c.vocabulary, c.vocabulary - 1);
  }
  const int64_t positions = json.integer("max_position_embeddings", 1, kMostSize, usual_positions);
  c.rotary = rotary_config(json, positions);
  c.context = context_of(c.rotary, positions);

  if (is_llama) {
    c.qkv_bias = c.out_bias = json.boolean("attention_bias", false);
    c.mlp_bias = json.boolean("mlp_bias", false);
  } else if (is_mistral) {
    c.windows.assign(c.layers, window_of(json));
    json.require("attention_bias", "false");
    json.require("mlp_bias", "false");
  } else {
    c.qkv_bias = true;
    c.windows = qwen2_windows(json, c.layers);
    json.require("use_mrope", "false");
  }
  return c;
}

}  // namespace

std::unique_ptr<LanguageModel> make_model(Settings config, std::optional<int64_t> layers) {
  const std::string family = config.choice("model_type", {"gpt2", "llama", "mistral", "qwen2"});
  for (const char* key : {"add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder"}) {
    config.require(key, "false");
  }
  config.require("pruned_heads", "{}");
  skip_remarks(config);
  skip_generation(config);
  if (family == "gpt2") {
    Gpt2Config gpt2 = gpt2_config(config);
    gpt2.layers = layers.value_or(gpt2.layers);
    config.refuse_unread();
    return std::make_unique<Gpt2>(gpt2);
  }
  LlamaConfig llama = llama_config(config, family);
  llama.layers = layers.value_or(llama.layers);
  config.refuse_unread();
  return std::make_unique<Llama>(llama);
}

std::unique_ptr<LanguageModel> model_on_meta(const Settings& config,
                                             std::optional<int64_t> layers) {
  const DefaultDeviceGuard without_memory(meta());
  return make_model(config, layers);
}

GenerationConfig read_generation_config(const std::filesystem::path& folder) {
  const bool has_own_file = exists(folder / "generation_config.json");
  Settings model(folder / "config.json");
  Settings json = has_own_file ? Settings(folder / "generation_config.json") : model;
  GenerationConfig config;
  GenerationOptions& options = config.options;

  const auto tokens = [&](const char* key) { return (json.has(key) ? json : model).integers(key); };
  options.end_tokens = tokens("eos_token_id");
  if (const Ids first = tokens("bos_token_id"); !first.empty()) config.first_token = first[0];
  options.tokens = json.integer("max_new_tokens", 0, kMostSize, options.tokens);
  options.sampling = {.repetition_penalty = json.number("repetition_penalty", 1e-6, 1e6, 1),
                      .temperature = json.number("temperature", 0, 1e6, 1),
                      .top_k = json.integer("top_k", 0, kMostSize, 50),
                      .top_p = json.number("top_p", 0, 1, 1)};
  config.samples = json.boolean("do_sample", false);

  for (const auto& [key, off] : kOtherGenerationKeys) {
    if (!json.is_usual(key, off) && !has_own_file) config.unhonoured.emplace_back(key);
  }
  skip_remarks(json);
  if (has_own_file) config.unhonoured = json.unread();
  // The other kinds of cache give the same text.
  if (json.text("cache_implementation", "") == "quantized")
    config.unhonoured.emplace_back("cache_implementation");
  return config;
}

}  // namespace examples
