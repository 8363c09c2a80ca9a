// The vocabularies are small enough to work out each answer from the rules.
// scripts/check_tokenizer.py compares with Hugging Face's `tokenizers`, on much more text.
#include "llm/tokenizer/tokenizer.h"

#include <doctest/doctest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "llm/tokenizer/regex.h"
#include "llm/tokenizer/unicode.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/tensors.h"

namespace {

using examples::TextStream;
using examples::Tokenizer;
using shardgrad::FormatError;
using Json = nlohmann::json;
using Ids = std::vector<int64_t>;
using Words = std::vector<std::string>;

const char* const kLlama3Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// A byte's id is its value.
Json gpt2_style() {
  Json file = R"({
    "added_tokens": [{"id": 263, "content": "<end>", "special": true}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "decoder": {"type": "ByteLevel"},
    "model": {
      "vocab": {"bc": 256, "ab": 257, "Ġa": 258, "aa": 259, "ĠĠ": 260, "12": 261, "cab": 262},
      "merges": ["b c", "a b", "Ġ a", "a a", "Ġ Ġ", "1 2"]}})"_json;
  for (int byte = 0; byte < 256; ++byte) {
    file["model"]["vocab"][examples::to_byte_alphabet(std::string(1, static_cast<char>(byte)))] =
        byte;
  }
  return file;
}

Json llama3_style() {
  Json file = gpt2_style();
  file.merge_patch(R"({
    "model": {"ignore_merges": true},
    "pre_tokenizer": {"type": "Sequence", "add_prefix_space": null, "pretokenizers": [
      {"type": "Split", "behavior": "Isolated", "invert": false},
      {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]},
    "post_processor": {"type": "Sequence", "processors": [
      {"type": "ByteLevel"},
      {"type": "TemplateProcessing",
       "single": [{"SpecialToken": {"id": "<end>"}}, {"Sequence": {"id": "A"}}],
       "special_tokens": {"<end>": {"ids": [263]}}}]}})"_json);
  file["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = kLlama3Pattern;
  return file;
}

Json llama2_style() {
  return R"({
    "added_tokens": [{"id": 1, "content": "<s>", "special": true}],
    "normalizer": {"type": "Sequence", "normalizers": [
      {"type": "Prepend", "prepend": "▁"},
      {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
      {"type": "ByteFallback"}, {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {
      "type": "BPE", "unk_token": "<unk>", "fuse_unk": true, "byte_fallback": true,
      "vocab": {"<unk>": 0, "<s>": 1, "<0xC3>": 2, "<0xA9>": 3, "<0x0A>": 4, "▁": 5, "a": 6, "b": 7,
                "▁a": 8, "▁▁": 9},
      "merges": [["▁", "a"], ["▁", "▁"]]}})"_json;
}

Json with(Json file, const std::string& pointer, const Json& value) {
  file[Json::json_pointer(pointer)] = value;
  return file;
}

Tokenizer load_text(const std::string& text) {
  const testing::ScratchFolder folder;
  return Tokenizer(folder.write("tokenizer.json", text));
}
Tokenizer load(const Json& file) { return load_text(file.dump()); }

Words split(const char* pattern, std::string_view text) {
  Words words;
  examples::Regex(pattern).split(text, [&](std::string_view word) { words.emplace_back(word); });
  return words;
}

std::string repeat(std::string_view text, int count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

}  // namespace

TEST_CASE("tokenizer: the best merge comes first, then the leftmost, and none crosses words") {
  const Tokenizer tokenizer = load(gpt2_style());
  CHECK(tokenizer.encode("abc") == Ids{'a', 256});
  CHECK(tokenizer.encode("aaa") == Ids{259, 'a'});
  CHECK(tokenizer.encode("cab   a") == Ids{'c', 257, 260, 258});
  CHECK(tokenizer.encode("é\r\n") == Ids{0xC3, 0xA9, '\r', '\n'});
  CHECK(tokenizer.encode("").empty());
  CHECK(tokenizer.size() == 264);
  CHECK(tokenizer.id_of("Ċ") == '\n');
  CHECK(tokenizer.id_of("<end>") == 263);
  CHECK(!tokenizer.id_of("abc"));
  CHECK(load(with(gpt2_style(), "/pre_tokenizer/add_prefix_space", true)).encode("a") == Ids{258});
}

TEST_CASE("tokenizer: Llama 3 takes known words whole, digits in threes, and adds a first token") {
  const Tokenizer tokenizer = load(llama3_style());
  CHECK(tokenizer.encode("cab") == Ids{263, 262});
  CHECK(tokenizer.encode("121212", false) == Ids{261, '1', '2', 261});
  CHECK(tokenizer.encode("00121", false) == Ids{'0', '0', '1', '2', '1'});
}

TEST_CASE("tokenizer: SmolLM2 splits digits, and drops a byte that has no token") {
  Json file = gpt2_style();
  const Json digits = {{"type", "Digits"}, {"individual_digits", true}};
  file["pre_tokenizer"] = {{"type", "Sequence"},
                           {"pretokenizers", {digits, file["pre_tokenizer"]}}};
  file["model"]["vocab"].erase("x");
  file["added_tokens"] = Json::array();
  CHECK(load(file).encode("12 axb") == Ids{'1', '2', ' ', 257});
}

TEST_CASE("tokenizer: Llama 2 falls back to bytes, and then to one unknown token") {
  const Tokenizer tokenizer = load(llama2_style());
  CHECK(tokenizer.encode("a é\n") == Ids{8, 5, 2, 3, 4});
  CHECK(tokenizer.encode("b日本b") == Ids{5, 7, 0, 7});
  CHECK(tokenizer.encode(" a<s>a") == Ids{5, 8, 1, 8});
  CHECK(load(with(llama2_style(), "/model/fuse_unk", false)).encode("日本") == Ids{5, 0, 0});
  CHECK(load(with(llama2_style(), "/model/byte_fallback", false)).encode("é") == Ids{5, 0});
}

TEST_CASE("tokenizer: Metaspace puts a space before the first piece, all or none") {
  const auto encode = [](const char* scheme, bool splits, std::string_view text) {
    const Json step = {
        {"type", "Metaspace"}, {"replacement", "▁"}, {"prepend_scheme", scheme}, {"split", splits}};
    return load(with(with(llama2_style(), "/normalizer", nullptr), "/pre_tokenizer", step))
        .encode(text);
  };
  CHECK(encode("first", false, "a<s>a") == Ids{8, 1, 6});
  CHECK(encode("first", false, "<s>a") == Ids{1, 6});
  CHECK(encode("always", false, "a<s>a") == Ids{8, 1, 8});
  CHECK(encode("never", false, "a<s>a") == Ids{6, 1, 6});
  CHECK(encode("first", false, "  b") == Ids{9, 7});
  CHECK(encode("first", true, "  b") == Ids{5, 5, 7});
}

TEST_CASE("tokenizer: added tokens") {
  Json file = with(gpt2_style(), "/normalizer/type", "NFC");
  file["added_tokens"] = R"([
    {"id": 263, "content": "<l>", "lstrip": true}, {"id": 264, "content": "<r>", "rstrip": true},
    {"id": 265, "content": "<r>>"},
    {"id": 119, "content": "w", "single_word": true, "rstrip": true},
    {"id": 266, "content": "é!", "normalized": true}, {"id": 267, "content": "é?"}])"_json;
  const Tokenizer tokenizer = load(file);
  CHECK(tokenizer.encode("x \u3000<l> y") == Ids{'x', 263, ' ', 'y'});
  CHECK(tokenizer.encode("x <r>\n y") == Ids{'x', ' ', 264, 'y'});
  CHECK(tokenizer.encode("<r> <l><r>>") == Ids{264, 263, 265});
  CHECK(tokenizer.encode("w -w .") == Ids{'w', '-', 'w', '.'});
  CHECK(tokenizer.encode("_w éw .") == Ids{'_', 'w', ' ', 0xC3, 0xA9, 'w', ' ', '.'});
  CHECK(tokenizer.encode("e\u0301!e\u0301?é?") == Ids{266, 0xC3, 0xA9, '?', 267});
}

TEST_CASE("tokenizer: Unicode's tables are those of tokenizers") {
  // Letters and a digit of Unicode 15 and 16, and a space that is no longer one.
  CHECK(split(R"(\p{L}+)", "a\U00031350\u1C89!") == Words{"a\U00031350\u1C89", "!"});
  CHECK(split(R"(\p{N}+)", "1\U00010D40a") == Words{"1\U00010D40", "a"});
  CHECK(split(R"(\s+)", " \u0085\u180E") == Words{" \u0085", "\u180E"});

  CHECK(examples::to_nfc("a\u0301\u0323\u212B\u1100\u1161") == "\u1EA1\u0301\u00C5\uAC00");
  for (const char* unchanged : {"\uAC00\u11A7", "a\u0345\u07FD", "\U00011935\U00011930"}) {
    CHECK(examples::to_nfc(unchanged) == unchanged);
  }
}

// If any step were quadratic, these would take hours.
TEST_CASE("tokenizer: a word or a run of spaces may be a megabyte long") {
  constexpr int kHalf = 1 << 19;
  const Tokenizer tokenizer = load(llama3_style());
  CHECK((tokenizer.encode(repeat("aa", kHalf), false) == Ids(kHalf, 259)));
  CHECK((tokenizer.encode(repeat("  ", kHalf), false) == Ids(kHalf, 260)));
  CHECK((examples::to_nfc(repeat("\u0301\u0323", kHalf / 2)) ==
         repeat("\u0323", kHalf / 2) + repeat("\u0301", kHalf / 2)));
  const Json spaces = {{"id", 263}, {"content", "  "}, {"rstrip", true}};
  CHECK((load(with(gpt2_style(), "/added_tokens/0", spaces)).encode(repeat("  ", kHalf)) ==
         Ids(kHalf, 263)));
}

TEST_CASE("tokenizer: decoding") {
  const Tokenizer bytes = load(gpt2_style()), pieces = load(llama2_style());
  const std::string text = "abc  👍🏽 naïve\r\n<end>";
  CHECK(bytes.decode(bytes.encode(text), false) == text);
  CHECK(bytes.decode(Ids{'a', 263, 999, 'b'}) == "ab");
  CHECK(bytes.decode(Ids{0xF0, 0x9F, 'a', 0x80, 0xED, 0xA0, 0xE2, 0x82}) ==
        "\uFFFDa\uFFFD\uFFFD\uFFFD\uFFFD");
  CHECK(pieces.decode(Ids{1, 5, 8, 2, 3, 4}) == " aé\n");
  CHECK(pieces.decode(Ids{1, 8}, false) == "<s> a");
  CHECK(pieces.decode(Ids{4, 2, 7}) == "\uFFFD\uFFFDb");

  const Json metaspace = {{"type", "Metaspace"}, {"replacement", "▁"}};
  CHECK(load(with(llama2_style(), "/decoder", metaspace)).decode(Ids{8, 8}) == "a a");
  CHECK(load(with(llama2_style(), "/decoder", nullptr)).decode(Ids{8, 7}) == "▁a b");
}

TEST_CASE("tokenizer: a stream gives whole characters, and leaves out the prompt") {
  TextStream bytes(load(gpt2_style()), Ids{'a', 0xE2});
  CHECK(bytes.push(0x82) == "");
  CHECK(bytes.push(0xAC) == "€");
  CHECK(bytes.push(0xC3) == "");
  CHECK(bytes.finish() == "\uFFFD");

  const Tokenizer pieces = load(llama2_style());
  CHECK(TextStream(pieces, Ids{1}).push(8) == "a");
  CHECK(TextStream(pieces, Ids{1, 8}).push(8) == " a");
  CHECK(TextStream(pieces, Ids{1, 4}).push(8) == " a");

  std::mt19937 random(0);
  for (const Tokenizer& tokenizer : {load(gpt2_style()), pieces}) {
    TextStream stream(tokenizer);
    Ids ids(2000);
    std::string text;
    int broken = 0;
    for (int64_t& id : ids) {
      id = static_cast<int64_t>(random()) % tokenizer.size();
      const std::string part = stream.push(id);
      broken += examples::find_invalid_utf8(part) != std::string::npos;
      text += part;
    }
    CHECK(broken == 0);
    CHECK(text + stream.finish() == tokenizer.decode(ids));
  }
}

TEST_CASE("tokenizer: a setting that is wrong or not implemented is refused by name") {
  const auto check = [](const Json& file, const char* pointer, const Json& value,
                        const char* name) {
    CHECK_ERROR(FormatError, load(with(file, pointer, value)), "tokenizer.json: ", name);
  };
  const Json llama2 = llama2_style(), llama3 = llama3_style();
  check(llama2, "/model/type", "Unigram", R"(model.type is "Unigram")");
  check(llama2, "/model/dropout", 0.1, "model.dropout is 0.1");
  check(llama2, "/model/end_of_word_suffix", "</w>", "model.end_of_word_suffix");
  check(llama2, "/model/new\x1b", true, R"(model.new\u001b is true)");
  check(llama2, "/model/fuse_unk", 1, "model.fuse_unk is 1, but must be true or false");
  check(llama2, "/model/unk_token", "?", "model.unk_token");
  check(llama2, "/model/vocab/b", -1, "model.vocab.b is -1");
  check(llama2, "/model/vocab/b", 6, "another token has that id");
  check(llama2, "/model/merges/1", "a b", "model.merges[1]");
  check(llama2, "/model", nullptr, "model is missing");
  check(llama2, "/truncation/max_length", 8, "truncation");
  check(llama2, "/padding/pad_id", 0, "padding");
  check(llama2, "/added_tokens/0/id", 3, "added_tokens[0].id is 3, but must be 1");
  check(llama2, "/normalizer/normalizers/0/type", "NFKC", R"(normalizers[0].type is "NFKC")");
  check(llama2, "/normalizer/normalizers/1/pattern/Regex", " +", "pattern.Regex");
  check(llama2, "/decoder/decoders/3/stop", 1, "decoder.decoders[3].stop");
  check(llama2, "/decoder/decoders/0", {{"type", "Fuse"}}, "decoder.decoders[1].type");
  check(llama3, "/pre_tokenizer/pretokenizers/0/behavior", "Removed", "behavior");
  check(llama3, "/pre_tokenizer/pretokenizers/0/invert", true, "invert");
  check(llama3, "/post_processor/processors/0/type", "BertProcessing", "BertProcessing");
  check(llama3, "/post_processor/processors/1/special_tokens/<end>/ids/0", 999, "ids[0] is 999");
  for (const char* pattern : {"(", R"(\p{Han})", R"(\w)", "a$", "[a&&b]", "[[a]b]", "a{1,3}+"}) {
    check(llama3, "/pre_tokenizer/pretokenizers/0/pattern/Regex", pattern, "pattern.Regex");
  }
}

TEST_CASE("tokenizer: a damaged file is named") {
  const std::string json = llama2_style().dump(2);
  CHECK_ERROR(FormatError, load_text(json.substr(0, 99)), "tokenizer.json", "cut off after 99");
  CHECK_ERROR(FormatError, load_text(""), "tokenizer.json", "cut off");
  CHECK_ERROR(FormatError, load_text("<html>"), "tokenizer.json", "not JSON");
  CHECK_ERROR(FormatError, load_text("[]"), "tokenizer.json", "must be an object");
  CHECK(load_text("\uFEFF" + examples::replace_all(json, "\n", "\r\n")).encode("a") == Ids{8});

  const testing::ScratchFolder folder;
  const auto read = [&](const std::string& bytes) {
    return examples::read_utf8_file(folder.write("text.txt", bytes));
  };
  const std::string text = "\uFEFFa\r\n" + repeat("é", 100'000) + '\0';
  CHECK((read(text) == text));
  for (const char* bad : {"ab\xE9z", "ab\xE2\x82", "ab\xC0\x80", "ab\xED\xA0\x80"}) {
    CHECK_ERROR(FormatError, read(bad), "text.txt is not UTF-8", "byte 2");
    CHECK_ERROR(FormatError, load_text(json).encode(bad), "not UTF-8", "byte 2");
  }
  CHECK_ERROR(shardgrad::IoError, examples::read_utf8_file(folder / "none"), "cannot read", "none");
  CHECK_ERROR(shardgrad::IoError, examples::read_utf8_file(folder.path()), "cannot read");
}
