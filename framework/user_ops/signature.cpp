#include "framework/user_ops/signature.h"

#include <algorithm>

#include "backends/base/fail.h"

namespace shardgrad::detail {
namespace {

constexpr char kDots = '.';
constexpr std::string_view kSpaces = " \t\r\n";
constexpr size_t kLongestRule = 4096;

bool is_letter(int64_t c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }
bool has(std::string_view symbols, char symbol) { return symbols.find(symbol) != symbols.npos; }
std::string spelled(char symbol) { return symbol == kDots ? "..." : std::string(1, symbol); }

int64_t count_having(const std::vector<std::string>& operands, char symbol) {
  return std::ranges::count_if(operands, [&](const auto& each) { return has(each, symbol); });
}

// A shard of a square matrix would need the same part of both its dimensions.
bool is_repeated(const std::vector<std::string>& operands, char symbol) {
  return std::ranges::any_of(
      operands, [&](const auto& each) { return std::ranges::count(each, symbol) > 1; });
}

int64_t letters_in(std::string_view symbols) { return std::ranges::count_if(symbols, is_letter); }

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t end = 0; (end = text.find(separator)) != text.npos; text.remove_prefix(end + 1)) {
    parts.push_back(text.substr(0, end));
  }
  parts.push_back(text);
  return parts;
}

Shape labels_of(std::string_view symbols, int64_t dots) {
  Shape labels;
  for (const char symbol : symbols) {
    labels = concat(labels, symbol == kDots ? identity_order(dots) : Shape{symbol});
  }
  return labels;
}

}  // namespace

std::string label_name(int64_t label) {
  return is_letter(label) ? spelled(static_cast<char>(label))
                          : format("dimension {} of ...", label);
}

Shape Labelling::shape_of(const Shape& labels) const {
  Shape shape;
  for (const int64_t label : labels) shape.push_back(sizes[label]);
  return shape;
}

Signature::Signature(std::string_view text) : text_(text) {
  if (text.size() > kLongestRule) {
    fail<ValueError>("a rule has at most {} characters, not {}", kLongestRule, text.size());
  }
  const std::vector<std::string_view> parts = split(text, ';');
  const size_t arrow = parts[0].find("->");
  if (arrow == text.npos) reject("needs '->' between the inputs and the outputs");
  read_operands(parts[0].substr(0, arrow), inputs_);
  read_operands(parts[0].substr(arrow + 2), outputs_);
  for (const std::string_view clause : std::span(parts).subspan(1)) read_clause(clause);
  check_labels();
}

void Signature::reject(const std::string& problem) const {
  fail<ValueError>("the rule {} {}", in_quotes(text_), problem);
}

std::string Signature::read_symbols(std::string_view text) const {
  std::string symbols;
  for (size_t i = 0; i < text.size(); ++i) {
    if (has(kSpaces, text[i])) continue;
    symbols += text[i];
    if (text.substr(i).starts_with("...")) {
      i += 2;
    } else if (!is_letter(text[i])) {
      reject(format("should have only letters and '...' in {}", in_quotes(text)));
    }
  }
  return symbols;
}

void Signature::read_operands(std::string_view text, std::vector<std::string>& operands) const {
  for (const std::string_view operand : split(text, ',')) {
    const std::string& symbols = operands.emplace_back(read_symbols(operand));
    if (std::ranges::count(symbols, kDots) > 1) {
      reject(format("has '...' twice in {}", in_quotes(operand)));
    }
    if (letters_in(symbols) > kMaxRank) {
      reject(format("has over {} dimensions in {}", kMaxRank, in_quotes(operand)));
    }
  }
}

void Signature::read_clause(std::string_view clause) {
  clause.remove_prefix(std::min(clause.find_first_not_of(kSpaces), clause.size()));
  const std::string_view word = clause.substr(0, clause.find_first_of(kSpaces));
  std::string symbols;
  if (word == "whole" || word == "sum") {
    for (const std::string_view part : split(clause.substr(word.size()), ',')) {
      symbols += read_symbols(part);
    }
  }
  if (symbols.empty()) {
    reject(format("should have 'whole' or 'sum' and some letters after ';', not {}",
                  in_quotes(clause)));
  }
  (word == "whole" ? whole_ : summed_) += symbols;
}

void Signature::check_labels() const {
  std::string named = whole_ + summed_;
  for (const std::string& output : outputs_) named += output;
  for (const char symbol : named) {
    if (count_having(inputs_, symbol) == 0) {
      reject(format("names {}, which no input has", spelled(symbol)));
    }
  }
  for (const char symbol : summed_) {
    const auto refuse = [&](std::string_view why) {
      reject(format("cannot sum over {}, {}", spelled(symbol), why));
    };
    if (has(whole_, symbol)) refuse("which it also keeps whole");
    if (count_having(outputs_, symbol) == std::ssize(outputs_)) refuse("which every output has");
    if (is_repeated(inputs_, symbol) || is_repeated(outputs_, symbol)) {
      refuse("which one tensor has twice");
    }
  }
}

void Signature::misfit(std::span<const Shape> shapes, const std::string& problem) const {
  fail<ValueError>("the shapes {} do not fit the rule {}: {}", join(shapes), in_quotes(text_),
                   problem);
}

Shape Signature::dots_of(std::span<const Shape> shapes) const {
  Shape dots;
  for (size_t i = 0; i < shapes.size(); ++i) {
    const std::string& symbols = inputs_[i];
    const int64_t letters = letters_in(symbols);
    const int64_t extra = rank(shapes[i]) - letters;
    if (extra < 0 || (extra > 0 && !has(symbols, kDots))) {
      misfit(shapes, format("input {} should have {}{} dimensions", i,
                            has(symbols, kDots) ? "at least " : "", letters));
    }
    if (extra == 0) continue;
    const auto start = static_cast<int64_t>(symbols.find(kDots));
    dots = broadcast_shapes(dots, sub_shape(shapes[i], start, start + extra));
  }
  return dots;
}

Labelling Signature::label(std::span<const Shape> shapes) const {
  if (shapes.size() != inputs_.size()) {
    fail<ValueError>("the rule {} takes {} inputs, not {}", in_quotes(text_), inputs_.size(),
                     shapes.size());
  }
  const Shape dots = dots_of(shapes);
  Labelling result;
  std::ranges::copy(dots, result.sizes.begin());
  std::bitset<kLabelCount> is_sized;
  for (size_t i = 0; i < shapes.size(); ++i) {
    const std::string& symbols = inputs_[i];
    result.inputs.push_back(labels_of(symbols, rank(dots)));
    for (size_t at = 0; at < symbols.size(); ++at) {
      const char symbol = symbols[at];
      if (symbol == kDots) continue;
      // A letter after "..." counts from the end.
      const size_t dim = at < symbols.find(kDots) ? at : at + shapes[i].size() - symbols.size();
      const int64_t size = shapes[i][static_cast<int64_t>(dim)];
      const auto label = static_cast<unsigned char>(symbol);
      if (is_sized[label] && result.sizes[label] != size) {
        misfit(shapes, format("{} is both {} and {}", symbol, result.sizes[label], size));
      }
      is_sized.set(label);
      result.sizes[label] = size;
    }
  }
  for (const std::string& symbols : outputs_) {
    result.outputs.push_back(labels_of(symbols, rank(dots)));
  }
  for (const Shape& labels : result.inputs) {
    for (const int64_t label : labels) {
      const char symbol = is_letter(label) ? static_cast<char>(label) : kDots;
      const bool is_kept = count_having(outputs_, symbol) == std::ssize(outputs_) &&
                           !has(whole_, symbol) && !is_repeated(inputs_, symbol) &&
                           !is_repeated(outputs_, symbol);
      result.is_summed[label] = has(summed_, symbol);
      result.may_split[label] = is_kept || result.is_summed[label];
    }
  }
  return result;
}

}  // namespace shardgrad::detail
