#include "llm/tokenizer/pipeline.h"
#include "llm/tokenizer/setting.h"
#include "llm/tokenizer/unicode.h"

namespace examples {
namespace {

using shardgrad::FormatError;
using Json = nlohmann::json;

// Encoding recurses once for each step.
constexpr size_t kMostSteps = 64;

// The steps of a stage. It has none, one, or a Sequence with its steps under `key`.
std::vector<Setting> steps_of(const Setting& stage, const std::string& key) {
  std::vector<Setting> steps;
  if (stage.is_set()) steps.push_back(stage);
  for (size_t i = 0, seen = 0; i < steps.size(); ++seen) {
    if (seen > kMostSteps) stage.refuse("has over " + std::to_string(kMostSteps) + " steps");
    if (steps[i]["type"].json() != "Sequence") {
      ++i;
      continue;
    }
    steps[i].allow_keys({"type", key});
    const std::vector<Setting> inner = steps[i][key].elements();
    steps.insert(steps.erase(steps.begin() + i), inner.begin(), inner.end());
  }
  return steps;
}

const std::string& read_character(const Setting& setting) {
  if (first_character(setting.text()) != setting.text()) setting.refuse("must be one character");
  return setting.text();
}

Decoder::Replacement read_replace(const Setting& step) {
  step.allow_keys({"type", "pattern", "content"});
  step["pattern"].allow_keys({"String"});
  const std::string to = step["content"].text_or_empty();
  return {step["pattern"]["String"].text(), to, to};
}

// Older files have add_prefix_space for the scheme, and the replacement again as str_rep.
PrependScheme read_metaspace_scheme(const Setting& step) {
  step.allow_keys(
      {"type", "replacement", "prepend_scheme", "split", "add_prefix_space", "str_rep"});
  const Setting setting = step["prepend_scheme"];
  const std::string scheme =
      setting.is_set() ? setting.one_of({"always", "first", "never"}) : "always";
  if (scheme == "never") return PrependScheme::never;
  if (!step["add_prefix_space"].flag(true)) setting.refuse("add_prefix_space is false");
  return scheme == "first" ? PrependScheme::first : PrependScheme::always;
}

// Wherever it stands, a ByteLevel has these. trim_offsets changes no id.
void check_byte_level(const Setting& step) {
  step.allow_keys({"type", "add_prefix_space", "trim_offsets", "use_regex"});
}

Normalizer read_normalizer(const Setting& step) {
  const std::string type = step["type"].one_of({"NFC", "Prepend", "Replace"});
  if (type == "NFC") {
    step.allow_keys({"type"});
    return to_nfc;
  }
  if (type == "Prepend") {
    step.allow_keys({"type", "prepend"});
    return [prefix = step["prepend"].text()](std::string_view text) {
      return text.empty() ? "" : prefix + std::string(text);
    };
  }
  return [replacement = read_replace(step)](std::string_view text) {
    return replace_all(text, replacement.from, replacement.to);
  };
}

Regex read_regex(const Setting& setting) {
  const std::string& pattern = setting.text();
  try {
    return Regex(pattern);
  } catch (const FormatError& error) {
    setting.refuse(error.what());
  }
}

PreTokenizer read_pre_tokenizer(const Setting& step) {
  const std::string type = step["type"].one_of({"ByteLevel", "Digits", "Metaspace", "Split"});
  if (type == "ByteLevel") {
    check_byte_level(step);
    return byte_level(step["add_prefix_space"].flag(true), step["use_regex"].flag(true));
  }
  if (type == "Digits") {
    step.allow_keys({"type", "individual_digits"});
    return split_digits(step["individual_digits"].flag());
  }
  if (type == "Metaspace") {
    return metaspace(read_character(step["replacement"]), read_metaspace_scheme(step),
                     step["split"].flag(true));
  }
  step.allow_keys({"type", "pattern", "behavior", "invert"});
  step["pattern"].allow_keys({"Regex"});
  step["behavior"].one_of({"Isolated"});
  step["invert"].require_default(false);
  return split_by(read_regex(step["pattern"]["Regex"]));
}

// A merge is "a b" in older files, and ["a", "b"] in newer ones.
bool add_merge(Bpe& model, const Json& merge) {
  if (merge.is_string()) {
    const auto& text = merge.get_ref<const std::string&>();
    const size_t space = text.find(' ');
    return space != std::string::npos && space == text.rfind(' ') &&
           model.add_merge(text.substr(0, space), text.substr(space + 1));
  }
  return merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string() &&
         model.add_merge(merge[0], merge[1]);
}

void read_model(const Setting& setting, TokenizerPipeline& pipeline) {
  setting["type"].require_default("BPE");
  setting.allow_keys({"type", "vocab", "merges", "unk_token", "fuse_unk", "byte_fallback",
                      "ignore_merges", "dropout", "continuing_subword_prefix",
                      "end_of_word_suffix"});
  setting["dropout"].require_default(0);
  setting["continuing_subword_prefix"].require_default("");
  setting["end_of_word_suffix"].require_default("");

  Bpe& model = pipeline.model;
  const Setting vocab = setting["vocab"], merges = setting["merges"];
  model.vocabulary.reserve(vocab.object().size());
  pipeline.tokens.reserve(vocab.object().size());
  for (const auto& [token, value] : vocab.object()) {
    // Names are made only for errors, since a vocabulary is long.
    const int32_t id = Setting::is_number(value) ? value.get<int32_t>() : vocab[token].number();
    if (!pipeline.tokens.try_emplace(id, TokenizerPipeline::Token{token}).second) {
      vocab[token].refuse("another token has that id");
    }
    model.vocabulary.emplace(token, id);
  }
  for (size_t i = 0; i < merges.array().size(); ++i) {
    if (!add_merge(model, merges.array()[i])) {
      merges.at(i).refuse("must be two tokens of the vocabulary that make a third");
    }
  }
  if (const Setting unknown = setting["unk_token"]; unknown.is_set()) {
    model.unknown = model.id_of(unknown.text());
    if (!model.unknown) unknown.refuse("the vocabulary has no such token");
  }
  model.fuse_unknown = setting["fuse_unk"].flag();
  model.byte_fallback = setting["byte_fallback"].flag();
  model.ignore_merges = setting["ignore_merges"].flag();
}

void read_added_tokens(const Setting& list, TokenizerPipeline& pipeline) {
  int64_t next_id = std::ssize(pipeline.model.vocabulary);
  for (const Setting& entry : list.elements()) {
    entry.allow_keys({"id", "content", "special", "normalized", "lstrip", "rstrip", "single_word"});
    const std::string content = entry["content"].text();
    const AddedToken token{entry["id"].number(), entry["lstrip"].flag(), entry["rstrip"].flag(),
                           entry["single_word"].flag()};
    // `tokenizers` counts the ids for itself. Where it and the file differ, neither can be trusted.
    const std::optional<int32_t> known = pipeline.model.id_of(content);
    const int64_t expected = known ? *known : next_id++;
    if (token.id != expected) entry["id"].refuse("must be " + std::to_string(expected));
    if (!pipeline.added_ids.emplace(content, token.id).second) {
      entry["content"].refuse("that token has been added already");
    }
    const bool is_normalized = entry["normalized"].flag();
    const std::string text = is_normalized ? pipeline.normalize(content) : content;
    (is_normalized ? pipeline.normalized_tokens : pipeline.raw_tokens).add(text, token);
    pipeline.tokens[token.id] = {text, entry["special"].flag()};
  }
}

// The template for a pair of texts, and the type ids, have no part in the ids of one text.
void read_post_processor(const Setting& step, TokenizerPipeline& pipeline) {
  if (step["type"].one_of({"ByteLevel", "TemplateProcessing"}) == "ByteLevel") {
    return check_byte_level(step);
  }
  step.allow_keys({"type", "single", "pair", "special_tokens"});
  std::vector<int64_t> before;
  int texts = 0;
  for (const Setting& piece : step["single"].elements()) {
    piece.allow_keys({"Sequence", "SpecialToken"});
    if (piece["Sequence"].is_set()) {
      piece["Sequence"]["id"].one_of({"A"});
      ++texts;
      continue;
    }
    const Setting token = step["special_tokens"][piece["SpecialToken"]["id"].text()];
    for (const Setting& id : token["ids"].elements()) {
      if (!pipeline.tokens.contains(id.number())) id.refuse("no token has that id");
      (texts == 0 ? before : pipeline.ids_after).push_back(id.number());
    }
  }
  if (texts != 1) step["single"].refuse("must have the text once");
  pipeline.ids_before.insert(pipeline.ids_before.begin(), before.begin(), before.end());
}

Decoder read_decoder(const Setting& stage) {
  Decoder decoder{.separator = stage.is_set() ? "" : " "};
  bool is_fused = false;  // The tokens have become one text.
  for (const Setting& step : steps_of(stage, "decoders")) {
    const std::string type =
        step["type"].one_of({"Replace", "Metaspace", "ByteFallback", "ByteLevel", "Fuse", "Strip"});
    const bool is_in_order = type == "Fuse"    ? true
                             : type == "Strip" ? is_fused && decoder.strip.empty()
                                               : !is_fused && !decoder.byte_fallback;
    if (!is_in_order) step["type"].refuse("that is not implemented at this place in the sequence");

    if (type == "Replace") {
      decoder.replacements.push_back(read_replace(step));
    } else if (type == "Metaspace") {
      const bool was_prepended = read_metaspace_scheme(step) != PrependScheme::never;
      decoder.replacements.push_back(
          {read_character(step["replacement"]), " ", was_prepended ? "" : " "});
    } else if (type == "ByteLevel") {
      check_byte_level(step);
      decoder.byte_level = is_fused = true;
    } else if (type == "Strip") {
      step.allow_keys({"type", "content", "start", "stop"});
      step["stop"].require_default(0);
      decoder.strip = read_character(step["content"]);
      decoder.strip_count = step["start"].number();
    } else {
      step.allow_keys({"type"});
      (type == "Fuse" ? is_fused : decoder.byte_fallback) = true;
    }
  }
  return decoder;
}

Json parse(std::string_view text) {
  if (text.starts_with("version https://git-lfs"))
    throw FormatError("it is a Git LFS pointer; run `git lfs pull` to fetch the file");
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    throw FormatError(error.byte > text.size()
                          ? "it is cut off after " + std::to_string(text.size()) + " bytes"
                          : "it is not JSON at byte " + std::to_string(error.byte));
  } catch (const Json::out_of_range&) {
    throw FormatError("it has a number that is too large");
  }
}

}  // namespace

TokenizerPipeline parse_tokenizer_json(std::string_view json) {
  const Json parsed = parse(json);
  const Setting file(parsed, "");
  file.allow_keys({"version", "truncation", "padding", "added_tokens", "normalizer",
                   "pre_tokenizer", "model", "post_processor", "decoder"});
  file["version"].require_default("1.0");
  file["truncation"].require_default();
  file["padding"].require_default();

  TokenizerPipeline pipeline;
  read_model(file["model"], pipeline);
  for (const Setting& step : steps_of(file["normalizer"], "normalizers")) {
    pipeline.normalizers.push_back(read_normalizer(step));
  }
  for (const Setting& step : steps_of(file["pre_tokenizer"], "pretokenizers")) {
    pipeline.pre_tokenizers.push_back(read_pre_tokenizer(step));
  }
  if (file["added_tokens"].is_set()) read_added_tokens(file["added_tokens"], pipeline);
  for (const Setting& step : steps_of(file["post_processor"], "processors")) {
    read_post_processor(step, pipeline);
  }
  pipeline.decoder = read_decoder(file["decoder"]);
  for (const auto& [id, token] : pipeline.tokens) pipeline.size = std::max(pipeline.size, id + 1);
  return pipeline;
}

}  // namespace examples
