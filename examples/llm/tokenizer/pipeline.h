#pragma once

#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

#include "llm/tokenizer/added_tokens.h"
#include "llm/tokenizer/bpe.h"
#include "llm/tokenizer/pre_tokenizers.h"

namespace examples {

using Normalizer = std::function<std::string(std::string_view)>;

/// How tokens become text. The steps run in this order.
struct Decoder {
  std::string separator;  // Goes between tokens.
  struct Replacement {
    std::string from, to, to_in_first_token;
  };
  std::vector<Replacement> replacements;
  bool byte_level = false, byte_fallback = false;
  std::string strip;  // Up to `strip_count` of this character go from the start of the text.
  int64_t strip_count = 0;
};

/// What a tokenizer.json says, in the order in which text meets it.
struct TokenizerPipeline {
  AddedTokens raw_tokens;
  std::vector<Normalizer> normalizers;
  AddedTokens normalized_tokens;
  std::vector<PreTokenizer> pre_tokenizers;
  Bpe model;
  std::vector<int64_t> ids_before, ids_after;
  Decoder decoder;

  struct Token {
    std::string text;
    bool is_special = false;
  };
  std::unordered_map<int64_t, Token> tokens;  // The model's and the added ones, by id.
  std::unordered_map<std::string, int64_t> added_ids;
  int64_t size = 0;

  [[nodiscard]] std::string normalize(std::string_view text) const {
    std::string result(text);
    for (const auto& normalizer : normalizers) result = normalizer(result);
    return result;
  }
};

/// Its errors name the setting, but not the file.
TokenizerPipeline parse_tokenizer_json(std::string_view json);

}  // namespace examples
