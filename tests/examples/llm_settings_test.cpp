// Settings that a folder leaves out, or that count only with a flag.
#include "llm/config.h"
#include "llm/llama.h"
#include "tests/examples/llm_models.h"

namespace examples {
namespace {

// The answers are those of the config classes of `transformers`.
TEST_CASE("an absent key has its family's default") {
  const auto config_with = [](const std::string& more) {
    const std::string text = R"({"vocab_size": 9, "hidden_size": 128, "intermediate_size": 4,
      "num_hidden_layers": 1, "num_attention_heads": 64, )" +
                             more + "}";
    return dynamic_cast<Llama&>(*model_on_meta(Settings::parse(text, "config.json"))).config;
  };
  for (const auto& [family, key_heads, context] :
       {std::tuple<std::string, int, int>{"llama", 64, 2048},
        {"mistral", 8, 131072},
        {"qwen2", 32, 32768}}) {
    const LlamaConfig config = config_with(R"("model_type": ")" + family + '"');
    CHECK_EQ(config.key_heads, key_heads);
    CHECK_EQ(config.context, context);
  }
  const LlamaConfig nulls = config_with(R"("model_type": "qwen2", "num_key_value_heads": null,
    "rope_scaling": {"type": "yarn", "factor": 2, "truncate": null})");
  CHECK_EQ(nulls.key_heads, 64);
  CHECK_FALSE(nulls.rotary.truncate);
}

TEST_CASE_FIXTURE(Models, "a flag that asks to sample keeps the folder's temperature") {
  const auto ids = [&](const std::string& flags) {
    const Outcome got = run("examples/llm generate llama prompt.txt --ids --tokens 12 " + flags);
    return got.text.substr(0, got.text.find('\n'));
  };
  write("llama/generation_config.json", R"({"temperature": 40, "eos_token_id": []})");
  CHECK_EQ(ids(""), ids("--temperature 0"));
  CHECK_EQ(ids("--top-k 200"), ids("--top-k 200 --temperature 40"));
  CHECK_NE(ids("--top-k 200"), ids("--top-k 200 --temperature 1"));

  write("llama/generation_config.json", R"({"cache_implementation": "quantized"})");
  CHECK(ids("").starts_with("warning: the folder's generation setting cache_implementation"));
}

}  // namespace
}  // namespace examples
