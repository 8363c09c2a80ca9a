#include "llm/tokenizer/pre_tokenizers.h"

#include "llm/tokenizer/unicode.h"

namespace examples {

PreTokenizer split_by(const Regex& regex) {
  return [=](std::string_view piece, bool, const TextVisitor& visit) { regex.split(piece, visit); };
}

PreTokenizer split_digits(bool individually) {
  // Here `tokenizers` also knows the numbers of Unicode 17.
  const std::string digit = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";
  return split_by(Regex(individually ? digit : digit + "+"));
}

PreTokenizer byte_level(bool add_prefix_space, bool split_words) {
  const Regex words(
      R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)");
  return [=](std::string_view piece, bool, const TextVisitor& visit) {
    std::string text(add_prefix_space && !piece.starts_with(' ') ? " " : "");
    text += piece;
    const auto visit_bytes = [&](std::string_view word) { visit(to_byte_alphabet(word)); };
    split_words ? words.split(text, visit_bytes) : visit_bytes(text);
  };
}

PreTokenizer metaspace(const std::string& space, PrependScheme scheme, bool split_words) {
  return [=](std::string_view piece, bool is_first, const TextVisitor& visit) {
    std::string text = replace_all(piece, " ", space);
    const bool prepends =
        scheme == PrependScheme::always || (scheme == PrependScheme::first && is_first);
    if (prepends && !text.starts_with(space)) text.insert(0, space);
    for (std::string_view rest = text; !rest.empty();) {
      const std::string_view word = split_words ? rest.substr(0, rest.find(space, 1)) : rest;
      visit(word);
      rest.remove_prefix(word.size());
    }
  };
}

}  // namespace examples
