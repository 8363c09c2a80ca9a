#include "llm/tokenizer/bpe.h"

#include <queue>
#include <tuple>
#include <utility>

#include "llm/tokenizer/unicode.h"

namespace examples {
namespace {

int64_t pair_key(int32_t left, int32_t right) { return (int64_t{left} << 32) + right; }

}  // namespace

std::string byte_token(uint8_t byte) {
  constexpr std::string_view digits = "0123456789ABCDEF";
  return {'<', '0', 'x', digits[byte / 16], digits[byte % 16], '>'};
}

std::optional<int32_t> Bpe::id_of(std::string_view token) const {
  const auto found = vocabulary.find(std::string(token));
  return found == vocabulary.end() ? std::nullopt : std::optional(found->second);
}

bool Bpe::add_merge(const std::string& left, const std::string& right) {
  const auto left_id = id_of(left), right_id = id_of(right), result = id_of(left + right);
  if (!left_id || !right_id || !result) return false;
  merges_[pair_key(*left_id, *right_id)] = {next_rank_++, *result};
  return true;
}

const Bpe::Merge* Bpe::merge_of(int32_t left, int32_t right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

bool Bpe::append_bytes(std::string_view character, std::vector<int32_t>& ids) const {
  const size_t before = ids.size();
  for (const char byte : character) {
    if (const auto id = id_of(byte_token(byte))) ids.push_back(*id);
  }
  if (ids.size() < before + character.size()) ids.resize(before);
  return ids.size() > before;
}

std::vector<int32_t> Bpe::characters_of(std::string_view word) const {
  std::vector<int32_t> ids;
  bool is_unknown_pending = false;  // As in `tokenizers`, byte tokens overtake it.
  const auto flush = [&] {
    if (std::exchange(is_unknown_pending, false) && unknown) ids.push_back(*unknown);
  };
  while (!word.empty()) {
    const std::string_view character = first_character(word);
    word.remove_prefix(character.size());
    if (const auto id = id_of(character)) {
      flush();
      ids.push_back(*id);
    } else if (!byte_fallback || !append_bytes(character, ids)) {
      if (!fuse_unknown) flush();
      is_unknown_pending = true;
    }
  }
  flush();
  return ids;
}

// The tokens are a linked list and the possible merges a heap, so a word takes n log n steps.
void Bpe::encode(std::string_view word, std::vector<int64_t>& ids) const {
  if (const auto whole = ignore_merges ? id_of(word) : std::nullopt) {
    ids.push_back(*whole);
    return;
  }
  constexpr int32_t kMerged = -1;
  std::vector<int32_t> tokens = characters_of(word);
  const int64_t end = std::ssize(tokens);
  struct Links {
    int64_t previous, next;
  };
  std::vector<Links> links(end);
  for (int64_t i = 0; i < end; ++i) links[i] = {i - 1, i + 1};

  const auto merge_at = [&](int64_t at) {
    const bool is_pair = at >= 0 && tokens[at] != kMerged && links[at].next < end;
    return is_pair ? merge_of(tokens[at], tokens[links[at].next]) : nullptr;
  };
  using Candidate = std::tuple<int32_t, int64_t, int32_t>;  // Rank, position and result.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto offer = [&](int64_t at) {
    if (const Merge* merge = merge_at(at)) candidates.emplace(merge->rank, at, merge->result);
  };
  for (int64_t i = 0; i < end; ++i) offer(i);

  while (!candidates.empty()) {
    const auto [rank, at, result] = candidates.top();
    candidates.pop();
    const Merge* merge = merge_at(at);
    if (merge == nullptr || merge->result != result) continue;  // The pair has changed since.
    const int64_t right = links[at].next;
    tokens[at] = result;
    tokens[right] = kMerged;
    links[at].next = links[right].next;
    if (links[at].next < end) links[links[at].next].previous = at;
    offer(links[at].previous);
    offer(at);
  }
  for (int64_t i = 0; i < end; i = links[i].next) ids.push_back(tokens[i]);
}

}  // namespace examples
