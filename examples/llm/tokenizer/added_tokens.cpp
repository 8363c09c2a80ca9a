#include "llm/tokenizer/added_tokens.h"

#include <algorithm>

#include "llm/tokenizer/unicode.h"

namespace examples {
namespace {

bool is_word_character(std::string_view character) {
  // Unicode's \w. The ranges are the two joiners, and letters in circles and squares.
  static const Regex word(R"([\p{L}\p{M}\p{Nl}\p{Nd}\p{Pc}\x{200C}-\x{200D}\x{24B6}-\x{24E9})"
                          R"(\x{1F130}-\x{1F149}\x{1F150}-\x{1F169}\x{1F170}-\x{1F189}])");
  return word.matches(character);
}

std::string_view without_leading_whitespace(std::string_view text) {
  while (is_whitespace(first_character(text))) text.remove_prefix(first_character(text).size());
  return text;
}

std::string_view without_trailing_whitespace(std::string_view text) {
  while (is_whitespace(last_character(text))) text.remove_suffix(last_character(text).size());
  return text;
}

}  // namespace

void AddedTokens::add(std::string_view content, const AddedToken& token) {
  size_t node = 0;
  for (const char byte : content) {
    node = trie_[node].children.try_emplace(byte, trie_.size()).first->second;
    if (node == trie_.size()) trie_.emplace_back();
  }
  trie_[node].token = token;
}

std::optional<AddedTokens::Match> AddedTokens::find(std::string_view text, size_t from) const {
  std::optional<Match> longest;
  for (size_t begin = from; begin < text.size() && !longest; ++begin) {
    const Node* node = trie_.data();
    for (size_t end = begin; end < text.size();) {
      const auto child = node->children.find(text[end++]);
      if (child == node->children.end()) break;
      node = &trie_[child->second];
      if (node->token) longest = Match{begin, end, *node->token};
    }
  }
  return longest;
}

void AddedTokens::split(std::string_view text, std::vector<int64_t>& ids,
                        const TextVisitor& visit) const {
  size_t done = 0, whitespace_end = 0;
  for (auto match = find(text, 0); match; match = find(text, match->end)) {
    auto [begin, end, token] = *match;
    if (token.single_word && (is_word_character(last_character(text.substr(0, begin))) ||
                              is_word_character(first_character(text.substr(end))))) {
      continue;
    }
    if (token.lstrip) {
      const std::string_view before = text.substr(done, std::max(begin, done) - done);
      begin = done + without_trailing_whitespace(before).size();
    }
    if (token.rstrip) {
      // A token of spaces is found again and again in one run, which is scanned only once.
      const std::string_view after = text.substr(std::max(end, whitespace_end));
      end = whitespace_end = text.size() - without_leading_whitespace(after).size();
    }
    if (done < begin) visit(text.substr(done, begin - done));
    if (begin < end) ids.push_back(token.id);
    done = end;
  }
  if (done < text.size()) visit(text.substr(done));
}

}  // namespace examples
