#include <shardgrad/ops/indexing.h>
#include <shardgrad/ops/products.h>
#include <shardgrad/ops/reduction.h>

#include <algorithm>

#include "framework/primitives/creation.h"
#include "ops/contraction.h"

namespace shardgrad {

using namespace detail;

namespace {

// Labels 0 to 51 are A-Z and a-z. The dimensions of an ellipsis end at the last label.
constexpr int64_t kLetters = 52;
constexpr int64_t kLabels = kLetters + kMaxRank;
constexpr size_t kLongestEquation = 4096;

bool contains(const Shape& labels, int64_t label) { return find_label(labels, label) >= 0; }

Shape ellipsis_labels(int64_t count) {
  return sub_shape(identity_order(kLabels), kLabels - count, kLabels);
}

// The subscripts of one operand or of the result.
struct Subscripts {
  Shape before, after;  // The ellipsis.
  bool has_ellipsis = false;

  [[nodiscard]] int64_t letters() const { return rank(before) + rank(after); }
  [[nodiscard]] Shape labels(int64_t ellipsis_rank) const {
    return concat(concat(before, ellipsis_labels(has_ellipsis ? ellipsis_rank : 0)), after);
  }
};

struct Equation {
  std::vector<Subscripts> inputs;
  std::optional<Subscripts> output;
};

Equation parse(std::string_view text) {
  if (text.size() > kLongestEquation) {
    fail<ValueError>("an equation has at most {} characters, not {}", kLongestEquation,
                     text.size());
  }
  Equation equation;
  Subscripts* current = &equation.inputs.emplace_back();
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    Shape& letters = current->has_ellipsis ? current->after : current->before;
    if ((c >= 'A' && c <= 'Z') || (c >= 'a' && c <= 'z')) {
      letters.push_back(c <= 'Z' ? c - 'A' : c - 'a' + 26);
    } else if (text.substr(i).starts_with("...") && !current->has_ellipsis) {
      current->has_ellipsis = true;
      i += 2;
    } else if (c == ',' && !equation.output) {
      current = &equation.inputs.emplace_back();
    } else if (text.substr(i).starts_with("->") && !equation.output) {
      current = &equation.output.emplace();
      ++i;
    } else if (std::string_view(" \t\r\n").find(c) == std::string_view::npos) {
      fail<ValueError>("cannot read {} at character {}", in_quotes(text), i + 1);
    }
  }
  return equation;
}

struct Labelled {
  Tensor tensor;
  Shape labels;

  // Sums over the labels that `keep` rejects.
  template <class Keep>
  void sum_unless(const Keep& keep) {
    std::vector<int64_t> dims;
    Shape kept;
    for (int64_t dim = 0; dim < rank(labels); ++dim) {
      if (keep(labels[dim], dim)) {
        kept.push_back(labels[dim]);
      } else {
        dims.push_back(dim);
      }
    }
    if (!dims.empty()) tensor = sum(tensor, dims).to(tensor.dtype());
    labels = kept;
  }

  // A repeated label asks for the diagonal: pick it, which leaves the repeat with size 1.
  void take_diagonals() {
    for (int64_t dim = 0; dim < rank(labels); ++dim) {
      const int64_t first = find_label(labels, labels[dim]);
      if (first == dim) continue;
      if (tensor.size(first) != tensor.size(dim)) {
        fail<ValueError>("a repeated subscript has two sizes in shape {}", tensor.shape());
      }
      Shape along = filled(tensor.dim(), 1);
      along[first] = tensor.size(dim);
      Shape picked = tensor.shape();
      picked[dim] = 1;
      const Tensor index = arange(0, along[first], 1, replicated_like(tensor, DType::int64));
      tensor = gather(tensor, dim, expand(reshape(index, along), picked));
    }
    const Shape given = labels;
    sum_unless([&](int64_t label, int64_t dim) { return find_label(given, label) == dim; });
  }
};

std::vector<Labelled> label_operands(const Equation& equation, const Tensors& operands) {
  std::vector<Labelled> terms;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Subscripts& subscripts = equation.inputs[i];
    const int64_t unnamed = operands[i].dim() - subscripts.letters();
    if (unnamed < 0 || (unnamed > 0 && !subscripts.has_ellipsis)) {
      fail<ValueError>("operand {} has {} subscripts, but shape {}", i, subscripts.letters(),
                       operands[i].shape());
    }
    terms.push_back({operands[i], subscripts.labels(unnamed)});
  }
  return terms;
}

Shape result_labels(const Equation& equation, const std::vector<Labelled>& terms) {
  std::array<int64_t, kLabels> uses{};
  for (const Labelled& term : terms) {
    for (const int64_t label : term.labels) ++uses[label];
  }
  const int64_t ellipsis_rank =
      std::count_if(uses.begin() + kLetters, uses.end(), [](int64_t n) { return n > 0; });
  if (!equation.output) {
    Shape labels = ellipsis_labels(ellipsis_rank);
    for (int64_t label = 0; label < kLetters; ++label) {
      if (uses[label] == 1) labels.push_back(label);
    }
    return labels;
  }
  Shape labels = equation.output->labels(ellipsis_rank);
  for (const int64_t label : labels) {
    if (std::exchange(uses[label], 0) == 0) {
      fail<ValueError>("the result's subscript {} is repeated, or is in no operand",
                       static_cast<char>(label < 26 ? 'A' + label : 'a' + label - 26));
    }
  }
  return labels;
}

// Checks that each label has one size, and drops the dimensions that are only broadcast.
void drop_broadcast_dims(std::vector<Labelled>& terms) {
  std::array<const Labelled*, kLabels> owner{};
  std::array<int64_t, kLabels> sizes{};
  for (const Labelled& term : terms) {
    for (int64_t dim = 0; dim < rank(term.labels); ++dim) {
      const int64_t label = term.labels[dim];
      if (term.tensor.size(dim) == 1) continue;
      if (owner[label] != nullptr && sizes[label] != term.tensor.size(dim)) {
        fail<ValueError>("a subscript has two sizes in the shapes {} and {}",
                         owner[label]->tensor.shape(), term.tensor.shape());
      }
      owner[label] = &term;
      sizes[label] = term.tensor.size(dim);
    }
  }
  for (Labelled& term : terms) {
    const Shape shape = term.tensor.shape();
    term.sum_unless(
        [&](int64_t label, int64_t dim) { return shape[dim] != 1 || owner[label] == nullptr; });
  }
}

}  // namespace

Tensor einsum(std::string_view equation, const Tensors& operands) {
  const OpScope scope("einsum");
  const Equation parsed = parse(equation);
  if (parsed.inputs.size() != operands.size()) {
    fail<ValueError>("{} has {} operands, but got {}", in_quotes(equation), parsed.inputs.size(),
                     operands.size());
  }
  std::vector<Labelled> terms = label_operands(parsed, operands);
  const Shape result = result_labels(parsed, terms);
  for (Labelled& term : terms) term.take_diagonals();
  drop_broadcast_dims(terms);

  std::array<size_t, kLabels> last_use{};
  for (size_t i = 0; i < terms.size(); ++i) {
    for (const int64_t label : terms[i].labels) last_use[label] = i;
  }
  for (const int64_t label : result) last_use[label] = terms.size();

  Labelled product = terms[0];
  product.sum_unless([&](int64_t label, int64_t) { return last_use[label] > 0; });
  for (size_t i = 1; i < terms.size(); ++i) {
    Labelled& next = terms[i];
    next.sum_unless([&](int64_t label, int64_t) {
      return last_use[label] > i || contains(product.labels, label);
    });
    Shape kept;
    for (const int64_t label : concat(concat(result, product.labels), next.labels)) {
      const bool present = contains(product.labels, label) || contains(next.labels, label);
      if (present && last_use[label] > i && !contains(kept, label)) kept.push_back(label);
    }
    product = {contract({product.labels, next.labels, kept}, product.tensor, next.tensor), kept};
  }
  if (terms.size() > 1) return product.tensor;
  std::vector<int64_t> order;
  for (const int64_t label : result) order.push_back(find_label(product.labels, label));
  return permute(product.tensor, order);
}

}  // namespace shardgrad
