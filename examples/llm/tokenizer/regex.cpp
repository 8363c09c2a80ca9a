#include "llm/tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 32
#include <pcre2.h>
#include <shardgrad/backends/error.h>

#include <algorithm>
#include <array>
#include <new>
#include <string>

#include "llm/tokenizer/newer_characters.h"
#include "llm/tokenizer/unicode.h"

namespace examples {
namespace {

using shardgrad::FormatError;

// Outside a class, and then inside one, these mean the same to both engines. Scripts, \w, \b, \h,
// anchors, most flags, nested classes and {n,m}+ do not.
#define ESCAPE R"(\\(?:[pP]\{[A-Z][a-z]?\}|x\{[0-9A-Fa-f]+\}|[sSdDrntf]|[^A-Za-z0-9]))"
constexpr std::string_view kPortableSyntax =
    "^(?:" ESCAPE R"(|\[(?:)" ESCAPE R"(|(?!&&)[^\\\[\]])++\])"
    R"(|\(\?(?:i?:|<?[=!]|>)|\((?![?*])|\{[0-9]+(?:,[0-9]*)?\}(?![+?])|[^\\\[({^$])*+)";
#undef ESCAPE

template <class T>
std::shared_ptr<T> owned(T* pointer, void (*free)(T*)) {
  if (pointer == nullptr) throw std::bad_alloc();
  return {pointer, free};
}

PCRE2_SPTR units(const std::u32string& text) { return reinterpret_cast<PCRE2_SPTR>(text.c_str()); }

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  const int length = pcre2_get_error_message(error, message.data(), message.size());
  return {message.begin(), message.begin() + std::max(length, 0)};
}

std::shared_ptr<pcre2_code> compile(std::string_view pattern) {
  const std::u32string source = code_points(pattern);
  int error = 0;
  size_t offset = 0;
  pcre2_code* code =
      pcre2_compile(units(source), source.size(), PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr);
  if (code == nullptr) throw FormatError("is malformed: " + message_of(error));
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // If this fails, the interpreter runs.
  return owned(code, pcre2_code_free);
}

// Calls `visit` with the byte offsets of each match.
void for_each_match(const pcre2_code* code, std::string_view text,
                    const std::function<void(size_t begin, size_t end)>& visit) {
  std::u32string subject = code_points(text);
  std::ranges::transform(subject, subject.begin(), with_oniguruma_category);
  const auto match = owned(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  // The limit stops a pattern that backtracks without end, and must not stop a long run of spaces.
  const auto context = owned(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  pcre2_set_match_limit(context.get(), std::min<size_t>(10'000'000 + 16 * text.size(), UINT32_MAX));

  size_t index = 0, offset = 0;
  const auto offset_of = [&](size_t later_index) {
    for (; index < later_index; ++index) offset += first_character(text.substr(offset)).size();
    return offset;
  };
  for (size_t from = 0; from < subject.size();) {
    const int status = pcre2_match(code, units(subject), subject.size(), from, PCRE2_NO_UTF_CHECK,
                                   match.get(), context.get());
    if (status == PCRE2_ERROR_NOMATCH) return;
    if (status < 0) throw FormatError("a pattern failed on this text: " + message_of(status));
    const size_t* found = pcre2_get_ovector_pointer(match.get());
    const size_t begin = offset_of(found[0]);
    visit(begin, offset_of(found[1]));
    from = std::max(found[1], found[0] + 1);
  }
}

}  // namespace

Regex::Regex(std::string_view pattern) : code_(compile(pattern)) {
  size_t portable = 0;
  for_each_match(compile(kPortableSyntax).get(), pattern,
                 [&](size_t, size_t end) { portable = end; });
  if (portable < pattern.size()) {
    throw FormatError("has syntax that is not implemented, at offset " + std::to_string(portable));
  }
}

bool Regex::matches(std::string_view text) const {
  bool found = false;
  for_each_match(code_.get(), text, [&](size_t, size_t) { found = true; });
  return found;
}

void Regex::split(std::string_view text, const TextVisitor& visit) const {
  size_t done = 0;
  const auto cut_at = [&](size_t end) {
    if (end > done) visit(text.substr(done, end - done));
    done = end;
  };
  for_each_match(code_.get(), text, [&](size_t begin, size_t end) {
    cut_at(begin);
    cut_at(end);
  });
  cut_at(text.size());
}

}  // namespace examples
