// einsum, against a loop over every index. An input is an equation, a semicolon, and bytes that
// choose the operands. Without those, the operands suit the equation.
#include <shardgrad/framework/creation.h>
#include <shardgrad/ops/products.h>

#include <array>

#include "tests/fuzz/target.h"

namespace fuzz {
namespace {

// Within these, every sum is exact in float32.
constexpr size_t kMostOperands = 8;
constexpr int64_t kMostElements = 512;
constexpr size_t kMostDimensions = 16, kLongestEquation = 4096;

constexpr char kEllipsis = '*', kArrow = '>';

// With one character for each token, and '?' for what is none.
std::string tokens_of(std::string_view text) {
  std::string tokens;
  while (!text.empty()) {
    const size_t length = text.starts_with("...") ? 3 : text.starts_with("->") ? 2 : 1;
    const auto c = static_cast<unsigned char>(text[0]);
    if (length > 1) {
      tokens += length == 3 ? kEllipsis : kArrow;
    } else if (c != ' ' && c != '\t' && c != '\r' && c != '\n') {
      tokens += std::isalpha(c) != 0 || c == ',' ? text[0] : '?';
    }
    text.remove_prefix(length);
  }
  return tokens;
}

// The dimensions of an ellipsis get labels that sort before the letters, and end with the same one.
std::string expanded(std::string labels, size_t ellipsis_rank) {
  const size_t at = labels.find(kEllipsis);
  return at == std::string::npos ? labels : labels.replace(at, 1, &"123"[3 - ellipsis_rank]);
}

bool are_labels(const std::string& labels) {
  return labels.size() <= kMostDimensions &&
         std::ranges::all_of(labels, [](unsigned char c) { return std::isalnum(c) != 0; });
}

struct Term {
  std::string labels;
  Shape shape;
  std::vector<double> values;
};

using PerLabel = std::array<int64_t, 128>;

int64_t offset_in(const Term& term, const PerLabel& index) {
  int64_t offset = 0;
  for (int64_t dim = 0; dim < std::ssize(term.shape); ++dim) {
    offset = offset * term.shape[dim] + index[term.labels[dim]] % term.shape[dim];
  }
  return offset;
}

// What an equation asks for, read without the library.
class Problem {
 public:
  Problem(const std::string& equation, std::string_view choices)
      : valid_(equation.size() <= kLongestEquation) {
    sizes_.fill(1);
    const std::string tokens = tokens_of(equation);
    std::string_view output = tokens;
    const std::string inputs = take_until(output, {&kArrow, 1}) + ",";
    std::string_view rest = inputs;
    while (!rest.empty() && terms_.size() < kMostOperands) add_term(take_until(rest, ","), choices);
    valid_ = valid_ && rest.empty();
    set_result(tokens.find(kArrow) == std::string::npos ? implicit_output() : std::string(output));
  }

  [[nodiscard]] bool is_small() const { return work_ <= kMostElements; }
  [[nodiscard]] bool is_valid() const { return valid_; }
  /// If not, a product on the way may pass the limit on dimensions.
  [[nodiscard]] bool has_few_labels() const { return labels_.size() <= kMostDimensions; }
  [[nodiscard]] const std::vector<Term>& terms() const { return terms_; }

  [[nodiscard]] Term solve() const {
    Term result = result_;
    int64_t count = 1;
    int64_t elements = 1;
    for (const char label : labels_) count *= sizes_[label];
    for (const int64_t size : result.shape) elements *= size;
    result.values.resize(elements);
    for (int64_t flat = 0; flat < count; ++flat) {
      PerLabel index{};
      int64_t rest = flat;
      for (const char label : labels_) {
        index[label] = rest % sizes_[label];
        rest /= sizes_[label];
      }
      double product = 1;
      for (const Term& term : terms_) product *= term.values[offset_in(term, index)];
      result.values[offset_in(result, index)] += product;
    }
    return result;
  }

 private:
  void add_term(const std::string& subscripts, std::string_view& choices) {
    const size_t room = kMostDimensions + 1 - std::min(subscripts.size(), kMostDimensions + 1);
    const size_t ellipsis_rank = std::min<size_t>((take_byte(choices) + 1) % 4, room);
    if (subscripts.find(kEllipsis) != std::string::npos) {
      ellipsis_rank_ = std::max(ellipsis_rank_, ellipsis_rank);
    }
    Term& term = terms_.emplace_back(Term{expanded(subscripts, ellipsis_rank)});
    valid_ = valid_ && are_labels(term.labels);
    term.labels.resize(std::min(term.labels.size(), kMostDimensions));
    int64_t elements = 1;
    for (const char label : term.labels) {
      const int choice = take_byte(choices) % 8;
      const int64_t size = choice >= 5                   ? choice - 5
                           : label < 'a' && label >= 'A' ? 1
                                                         : 2 + label % 2;
      term.shape.push_back(size);
      elements *= size;
      valid_ = valid_ && term.shape[static_cast<int64_t>(term.labels.find(label))] == size;
      add_label(label, size);
    }
    work_ = std::max(work_, static_cast<double>(elements));
    for (int64_t i = 0; i < elements && is_small(); ++i) {
      term.values.push_back(static_cast<double>((i * i + i / 3 + std::ssize(terms_)) % 7 - 3));
    }
  }

  void add_label(char label, int64_t size) {
    if (uses_[label]++ == 0) labels_ += label;
    if (size == 1 || size == sizes_[label]) return;
    valid_ = valid_ && sizes_[label] == 1;
    sizes_[label] = size;
    work_ *= static_cast<double>(std::max<int64_t>(size, 1));
  }

  [[nodiscard]] std::string implicit_output() const {
    std::string output{kEllipsis};
    for (char label = 'A'; label <= 'z'; ++label) {
      if (uses_[label] == 1) output += label;
    }
    return output;
  }

  void set_result(const std::string& output) {
    result_.labels = expanded(output, ellipsis_rank_);
    valid_ = valid_ && are_labels(result_.labels);
    for (const char label : result_.labels) {
      valid_ = valid_ && uses_[label] > 0 && std::ranges::count(result_.labels, label) == 1;
      result_.shape.push_back(sizes_[label]);
    }
  }

  bool valid_;
  double work_ = 1;
  size_t ellipsis_rank_ = 0;
  std::string labels_;  // Each once.
  PerLabel sizes_{}, uses_{};
  std::vector<Term> terms_;
  Term result_;
};

bool run_einsum(std::string_view input) {
  const std::string equation = take_until(input, ";");
  const int choice = take_byte(input);
  const DType dtype = std::array{DType::float32, DType::float64, DType::int64}[choice % 3];
  const bool sharded = choice >= 128;
  const Problem problem(equation, input);
  if (!problem.is_small()) return false;

  Tensors operands;
  for (const Term& term : problem.terms()) {
    const int64_t rank = std::ssize(term.shape);
    DeviceMapping on = cpu();
    if (sharded && rank > 0) on = {cpu_mesh({{"x", 2}}), {Sharded{choice % rank}}};
    operands.push_back(tensor(term.values, term.shape, {.dtype = dtype, .on = on}));
  }
  Tensor result;
  if (!accepts<ValueError>([&] { result = einsum(equation, operands); })) {
    require(!problem.is_valid() || !problem.has_few_labels(), "a valid equation is accepted");
    return false;
  }
  require(problem.is_valid(), "an invalid equation is refused");
  const Term wanted = problem.solve();
  require(result.spec() == TensorSpec{dtype, wanted.shape}, "the result has the loop's shape");
  require(result.to_vector<double>() == wanted.values, "the result has the loop's values");
  return true;
}

}  // namespace

Target einsum_target() {
  return {"einsum",
          run_einsum,
          {"ij,jk->ik", "ii", "bij, jk ,kb -> ib;\1", "...ij,...jk;\x80\1", "i...i,->...;\2",
           "ab,ba,c;\x81", "ABCDEFGHi,iJKLMNOP", "ij,ij->j;@@F@@@@", "ij,jk;@@@E@E@"},
          {"...", "->", ";", "ABCDEFGH", "QRSTUVWX"}};
}

}  // namespace fuzz
