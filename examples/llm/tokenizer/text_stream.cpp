#include <charconv>
#include <utility>

#include "llm/tokenizer/pipeline.h"
#include "llm/tokenizer/tokenizer.h"
#include "llm/tokenizer/unicode.h"

namespace examples {
namespace {

// The byte of a token such as "<0x0A>".
std::optional<char> byte_of(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || token.back() != '>') return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

// One bad byte spoils a whole run of byte tokens, so a run has no text until it ends.
std::string text_of_byte_tokens(std::string run) {
  if (find_invalid_utf8(run) == std::string_view::npos) return run;
  std::string text;
  for (size_t i = 0; i < run.size(); ++i) text += kReplacementCharacter;
  return text;
}

}  // namespace

TextStream::TextStream(const Tokenizer& tokenizer, std::span<const int64_t> prompt,
                       bool skip_special_tokens)
    : pipeline_(tokenizer.pipeline_),
      skip_special_tokens_(skip_special_tokens),
      left_to_strip_(pipeline_->decoder.strip_count) {
  for (const int64_t id : prompt) static_cast<void>(push(id));
  // A prompt may end in byte tokens. Only a character that it leaves unfinished is still to come.
  strip_start(take_whole_characters(held_));
}

std::string TextStream::push(int64_t id) {
  const auto found = pipeline_->tokens.find(id);
  if (found == pipeline_->tokens.end()) return "";
  if (found->second.is_special && skip_special_tokens_) return "";

  const Decoder& decoder = pipeline_->decoder;
  const bool is_first = std::exchange(at_start_, false);
  std::string token = (is_first ? "" : decoder.separator) + found->second.text;
  for (const auto& [from, to, to_in_first_token] : decoder.replacements) {
    token = replace_all(token, from, is_first ? to_in_first_token : to);
  }
  if (decoder.byte_level) {
    held_ += from_byte_alphabet(token).value_or(token);
    return strip_start(take_whole_characters(held_));
  }
  if (const auto byte = decoder.byte_fallback ? byte_of(token) : std::nullopt) {
    held_ += *byte;
    return "";
  }
  return strip_start(text_of_byte_tokens(std::exchange(held_, "")) + token);
}

std::string TextStream::finish() {
  const std::string bytes = std::exchange(held_, "");
  if (bytes.empty()) return "";
  return strip_start(pipeline_->decoder.byte_level ? std::string(kReplacementCharacter)
                                                   : text_of_byte_tokens(bytes));
}

std::string TextStream::strip_start(std::string text) {
  const std::string& strip = pipeline_->decoder.strip;
  size_t start = 0;
  for (; left_to_strip_ > 0 && text.compare(start, strip.size(), strip) == 0; --left_to_strip_) {
    start += strip.size();
  }
  if (start < text.size()) left_to_strip_ = 0;
  return text.erase(0, start);
}

}  // namespace examples
