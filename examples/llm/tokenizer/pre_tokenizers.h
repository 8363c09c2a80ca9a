#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "llm/tokenizer/regex.h"

namespace examples {

/// Visits the words of a piece of text. `is_first` says that the piece starts the whole text.
using PreTokenizer =
    std::function<void(std::string_view piece, bool is_first, const TextVisitor& visit)>;

/// Each match is a word, and so is the text between two.
PreTokenizer split_by(const Regex& regex);

/// Each digit is a word, or each run of them.
PreTokenizer split_digits(bool individually);

/// GPT-2's: words in the byte alphabet.
PreTokenizer byte_level(bool add_prefix_space, bool split_words);

/// SentencePiece's: `space` replaces each space, and is put before some pieces.
enum class PrependScheme { always, first, never };
PreTokenizer metaspace(const std::string& space, PrependScheme scheme, bool split_words);

}  // namespace examples
