#include "llm/tokenizer/tokenizer.h"

#include <shardgrad/backends/error.h>

#include <array>
#include <fstream>
#include <utility>

#include "llm/tokenizer/pipeline.h"
#include "llm/tokenizer/unicode.h"

namespace examples {
namespace {

using shardgrad::FormatError;

void require_utf8(std::string_view bytes, const std::string& name) {
  const size_t offset = find_invalid_utf8(bytes);
  if (offset == std::string_view::npos) return;
  throw FormatError(name + " is not UTF-8: the character at byte " + std::to_string(offset) +
                    " is broken or cut off");
}

// Passes a piece through the pre-tokenizers from `step` on, and then through the model.
void encode_piece(const TokenizerPipeline& pipeline, size_t step, std::string_view piece,
                  bool is_first, std::vector<int64_t>& ids) {
  if (step == pipeline.pre_tokenizers.size()) return pipeline.model.encode(piece, ids);
  pipeline.pre_tokenizers[step](piece, is_first, [&](std::string_view word) {
    encode_piece(pipeline, step + 1, word, std::exchange(is_first, false), ids);
  });
}

}  // namespace

Tokenizer::Tokenizer(const std::filesystem::path& tokenizer_json) {
  const std::string json = read_utf8_file(tokenizer_json);
  try {
    pipeline_ = std::make_shared<const TokenizerPipeline>(parse_tokenizer_json(json));
  } catch (const FormatError& error) {
    throw FormatError(tokenizer_json.string() + ": " + error.what());
  }
}

std::vector<int64_t> Tokenizer::encode(std::string_view utf8, bool add_special_tokens) const {
  require_utf8(utf8, "the text");
  const TokenizerPipeline& pipeline = *pipeline_;
  std::vector<int64_t> ids;
  if (add_special_tokens) ids = pipeline.ids_before;
  pipeline.raw_tokens.split(utf8, ids, [&](std::string_view raw) {
    const std::string normalized = pipeline.normalize(raw);
    pipeline.normalized_tokens.split(normalized, ids, [&](std::string_view piece) {
      const bool is_first = raw.data() == utf8.data() && piece.data() == normalized.data();
      encode_piece(pipeline, 0, piece, is_first, ids);
    });
  });
  if (add_special_tokens) {
    ids.insert(ids.end(), pipeline.ids_after.begin(), pipeline.ids_after.end());
  }
  return ids;
}

std::string Tokenizer::decode(std::span<const int64_t> ids, bool skip_special_tokens) const {
  TextStream stream(*this, {}, skip_special_tokens);
  std::string text;
  for (const int64_t id : ids) text += stream.push(id);
  return text + stream.finish();
}

std::optional<int64_t> Tokenizer::id_of(std::string_view token) const {
  const auto added = pipeline_->added_ids.find(std::string(token));
  if (added != pipeline_->added_ids.end()) return added->second;
  return pipeline_->model.id_of(token);
}

int64_t Tokenizer::size() const { return pipeline_->size; }

std::string read_utf8_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  // In blocks, since a pipe has no size.
  for (std::array<char, 1 << 16> block{}; file; bytes.append(block.data(), file.gcount())) {
    file.read(block.data(), block.size());
  }
  if (!file.eof()) throw shardgrad::IoError("cannot read " + path.string());
  require_utf8(bytes, path.string());
  return bytes;
}

}  // namespace examples
