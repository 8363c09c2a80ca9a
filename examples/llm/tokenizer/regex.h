#pragma once

#include <functional>
#include <memory>
#include <string_view>

struct pcre2_real_code_32;

namespace examples {

using TextVisitor = std::function<void(std::string_view)>;

/// A pattern that PCRE2 runs, and that matches as in Oniguruma, the engine of `tokenizers`.
/// Patterns and texts are valid UTF-8.
class Regex {
 public:
  /// A FormatError if the pattern is malformed, or has syntax on which the two engines differ.
  explicit Regex(std::string_view pattern);

  [[nodiscard]] bool matches(std::string_view text) const;
  /// Visits the matches and the text between them, in order, leaving out what is empty.
  void split(std::string_view text, const TextVisitor& visit) const;

 private:
  std::shared_ptr<pcre2_real_code_32> code_;
};

}  // namespace examples
