// The rule of a user's op, as text and as labels:
//
//   "...d,d->...d; whole d"
//
// A label is a letter, or one of the dimensions that "..." stands for in a call.
#pragma once

#include <array>
#include <bitset>
#include <span>
#include <string>
#include <vector>

#include "backends/api/shapes.h"

namespace shardgrad::detail {

/// A letter's label is its character. The dimensions of "..." count from 0.
inline constexpr size_t kLabelCount = 128;

/// "d", or "dimension 1 of ...".
std::string label_name(int64_t label);

/// A signature as it applies to inputs of certain shapes.
struct Labelling {
  std::vector<Shape> inputs, outputs;  // The label of each dimension.
  std::array<int64_t, kLabelCount> sizes{};
  std::bitset<kLabelCount> may_split;
  std::bitset<kLabelCount> is_summed;  // It may be split, though an output lacks it.

  [[nodiscard]] Shape shape_of(const Shape& labels) const;
};

class Signature {
 public:
  /// ValueError, naming the cause, if the text is malformed.
  explicit Signature(std::string_view text);

  /// The dimensions of "..." broadcast together, and each input that has "..." is labelled with all
  /// of them. ValueError if the shapes do not fit.
  [[nodiscard]] Labelling label(std::span<const Shape> shapes) const;

 private:
  void read_operands(std::string_view text, std::vector<std::string>& operands) const;
  void read_clause(std::string_view clause);
  void check_labels() const;
  [[nodiscard]] std::string read_symbols(std::string_view text) const;
  [[nodiscard]] Shape dots_of(std::span<const Shape> shapes) const;
  [[noreturn]] void reject(const std::string& problem) const;
  [[noreturn]] void misfit(std::span<const Shape> shapes, const std::string& problem) const;

  std::string text_;
  // These hold symbols: letters, and one '.' for "...".
  std::vector<std::string> inputs_, outputs_;
  std::string whole_, summed_;
};

}  // namespace shardgrad::detail
