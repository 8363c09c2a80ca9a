#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "llm/tokenizer/regex.h"

namespace examples {

struct AddedToken {
  int64_t id = 0;
  bool lstrip = false, rstrip = false;  // It takes the whitespace on that side along.
  bool single_word = false;             // It is not found where it touches a word.
};

/// Tokens such as "<|endoftext|>", which are found in the text before BPE sees it.
class AddedTokens {
 public:
  void add(std::string_view content, const AddedToken& token);

  /// Goes through `text`: appends the tokens that it finds to `ids`, and visits the text between
  /// them. Of tokens that overlap, the first wins, and then the longest.
  void split(std::string_view text, std::vector<int64_t>& ids, const TextVisitor& visit) const;

 private:
  struct Node {
    std::map<char, size_t> children;
    std::optional<AddedToken> token;
  };
  struct Match {
    size_t begin, end;
    AddedToken token;
  };

  [[nodiscard]] std::optional<Match> find(std::string_view text, size_t from) const;

  std::vector<Node> trie_ = std::vector<Node>(1);
};

}  // namespace examples
