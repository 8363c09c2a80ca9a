#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace examples {

struct TokenizerPipeline;

/// A BPE tokenizer that gives the ids of Hugging Face's `tokenizers`. Copies are cheap, and threads
/// may share one.
class Tokenizer {
 public:
  /// A malformed file, or one with a setting that is not implemented, is a FormatError.
  explicit Tokenizer(const std::filesystem::path& tokenizer_json);

  /// The special tokens are those that the file puts around each text, such as Llama's "<s>".
  [[nodiscard]] std::vector<int64_t> encode(std::string_view utf8,
                                            bool add_special_tokens = true) const;
  /// Bytes that are not UTF-8 become U+FFFD. An id that has no token gives no text, since a model's
  /// table may be longer than the vocabulary.
  [[nodiscard]] std::string decode(std::span<const int64_t> ids,
                                   bool skip_special_tokens = true) const;

  [[nodiscard]] std::optional<int64_t> id_of(std::string_view token) const;
  /// One more than the largest id.
  [[nodiscard]] int64_t size() const;

 private:
  friend class TextStream;
  std::shared_ptr<const TokenizerPipeline> pipeline_;
};

/// Decodes one id at a time. Together, the results are what `decode` gives.
class TextStream {
 public:
  /// The prompt's text is left out. It decides whether the next token keeps its leading space.
  explicit TextStream(const Tokenizer& tokenizer, std::span<const int64_t> prompt = {},
                      bool skip_special_tokens = true);

  /// The whole characters that this id makes certain.
  [[nodiscard]] std::string push(int64_t id);
  /// What was held back.
  [[nodiscard]] std::string finish();

 private:
  std::string strip_start(std::string text);

  std::shared_ptr<const TokenizerPipeline> pipeline_;
  bool skip_special_tokens_, at_start_ = true;
  int64_t left_to_strip_;
  std::string held_;  // Bytes whose text depends on what follows.
};

/// The file's bytes as they are. If they are not UTF-8, a FormatError gives the first bad offset.
std::string read_utf8_file(const std::filesystem::path& path);

}  // namespace examples
