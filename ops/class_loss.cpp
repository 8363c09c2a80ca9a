// cross_entropy and nll_loss. Logits that are split by class never move: each row's maximum, sum
// and picked value do.
#include <shardgrad/ops/activation.h>
#include <shardgrad/ops/loss.h>
#include <shardgrad/ops/reduction.h>

#include "framework/primitives/elementwise.h"
#include "ops/fused_sums.h"
#include "ops/lookup.h"

namespace shardgrad {

using namespace detail;

namespace {

// softmax * g - one_hot * g, in one pass over the logits. Inputs: the logits, and for each row its
// target, its maximum, g / its sum of exponentials, and -g.
struct CrossEntropyBackward {
  static constexpr std::string_view name = "cross_entropy_backward";
  Lookup lookup;

  [[nodiscard]] auto attributes() const { return std::tie(lookup); }
  static void rule(Rule& rule) {
    const Factors dims = rule.factors_of(rule.shape(0));
    for (size_t i = 0; i < rule.inputs.size(); ++i) rule.broadcast_input(i, dims);
    rule.output(rule.dtype(0), dims).laid_like = 0;
  }
  void kernel(const KernelCall& call) const {
    const Strided& out = call.out();
    const Strided& index = call.in(1);
    const DType wide = wide_type(out.dtype);
    Backend& backend = call.backend();
    const auto scaled_softmax = [&](const Strided& to, const Strided& logits) {
      backend.map(to, {Formula::scaled_exp, wide, {logits, call.in(2), call.in(3)}});
    };
    const IndexedTable targets = lookup.table_for(call, out, call.out_layout(), index.shape);
    if (out.dtype == wide) {
      scaled_softmax(out, call.in(0));
      return backend.scatter(targets, index, call.in(4), Combine::sum);
    }

    // At the target the two terms may nearly cancel, so what rounding took from the first is added
    // back with the second.
    const Scratch addend(call.device(), wide, index.shape);
    const Scratch rounded(call.device(), wide, index.shape);
    backend.gather(*addend, lookup.table_for(call, call.in(0), call.in_layout(0), index.shape),
                   index);
    scaled_softmax(out, call.in(0));  // Their last use, so under `compile` it overwrites them.
    backend.gather(*rounded, targets, index);
    scaled_softmax(*addend, *addend);
    backend.map(*addend, {Formula::sub, wide, {*addend, *rounded}});
    backend.map(*addend, {Formula::add, wide, {*addend, call.in(4)}});
    backend.scatter(targets, index, *addend, Combine::sum);
  }
};

// Each row's maximum and its sum of exponentials, in one pass over logits whose rows are whole.
struct SoftmaxStatistics {
  static constexpr std::string_view name = "softmax_statistics";
  int64_t dim;

  [[nodiscard]] auto attributes() const { return std::tie(dim); }
  void rule(Rule& rule) const {
    const Shape& shape = rule.shape(0);
    const Factors dims = factors_except(rule, shape, {dim, shape});
    rule.input(0, dims);
    for (int i = 0; i < 2; ++i) rule.output(wide_type(rule.dtype(0)), dims);
  }
  void kernel(const KernelCall& call) const {
    call.backend().softmax_statistics(with_dim_last(call.out(0), dim),
                                      with_dim_last(call.out(1), dim),
                                      with_dim_last(call.in(0), dim));
  }
};

// The logits, with zeros in the ignored rows, so that no NaN comes back from those.
Tensor without_ignored(const Tensor& logits, const Tensor& index, const Lookup& lookup) {
  return lookup.skipped ? where(ne(index, *lookup.skipped), logits, 0) : logits;
}

// -log_softmax at the target. Inputs: the logits, the target, the rows' maxima, and the logarithms
// of their sums.
struct CrossEntropy {
  Lookup lookup;

  void gradient(Backward& backward) const {
    if (Backward::is_recorded()) {
      return backward.through([&](const Tensors& in) {
        const Tensor logits = without_ignored(widened(in[0]), in[1], lookup);
        return -lookup.pick(log_softmax(logits, lookup.dim), in[1]);
      });
    }
    const Tensor& g = backward.grad();
    // g / the sum, but 0 where g is, even if an ignored row's sum is NaN.
    static constexpr Elementwise share{"div", Formula::scaled_exp, Typing::floats_only};
    backward.set(0, compute(CrossEntropyBackward{lookup}, backward.input(0), backward.input(1),
                            backward.input(2), map(share, 0, backward.input(3), g), -g));
  }
};

// Both losses keep the class dimension, with size 1, until their end.
class ClassLoss {
 public:
  ClassLoss(const Tensor& scores, const Tensor& target, const ClassLossOptions& options)
      : options_(options),
        shape_(scores.shape()),
        dim_(scores.dim() > 1 ? 1 : 0),
        result_(reduced_type(scores.dtype())),
        target_(is_floating_point(target.dtype()) ? target : uploaded_for(scores, target)) {
    require_floats(scores);
    if (shape_.empty()) fail<ValueError>("needs a dimension of classes, but got shape []");
    if (!(options.label_smoothing >= 0 && options.label_smoothing <= 1)) {
      fail<ValueError>("the label smoothing must be from 0 to 1, not {}", options.label_smoothing);
    }
    if (!options.weight.defined()) return;
    if (options.weight.shape() != Shape{classes()}) {
      fail<ValueError>("shape {} has {} classes, but the weight has shape {}", shape_, classes(),
                       options.weight.shape());
    }
    weight_ = uploaded_for(scores, options.weight).to(wide_type(scores.dtype()));
  }

  [[nodiscard]] Tensor of_logits(const Tensor& logits) const {
    const Tensor index = class_index();
    const Tensor x = logits.detach();
    const Outputs statistics = softmax_statistics(x);
    const Tensor& top = statistics[0];
    const Tensor log_total = log(statistics[1]);
    const Tensor losses = (top - lookup().pick(x, index)) + log_total;
    record_as_one(CrossEntropy{lookup()}, {Saves::kAll}, {logits, index, top, log_total}, {losses});
    if (options_.label_smoothing == 0) return finish(losses, index, {});
    return finish(losses, index, log_softmax(without_ignored(logits, index, lookup()), dim_));
  }

  [[nodiscard]] Tensor of_log_probabilities(const Tensor& log_p) const {
    const Tensor index = class_index();
    return finish(-lookup().pick(log_p, index), index, log_p);
  }

  [[nodiscard]] Tensor of_soft_target(const Tensor& logits) const {
    if (shape_of(target_) != shape_) {
      fail<ValueError>("a target of probabilities needs the logits' shape {}, but has {}", shape_,
                       target_.shape());
    }
    const double smoothing = options_.label_smoothing;
    Tensor wanted = widened(target_);
    if (smoothing > 0)
      wanted = multiply_add(wanted, 1 - smoothing, smoothing / static_cast<double>(classes()));
    const Tensor losses = -weighted_sum(weighted(log_softmax(logits, dim_), wanted), weight_);
    return reduce(losses, [&] { return mean(losses); });
  }

 private:
  [[nodiscard]] int64_t classes() const { return shape_[dim_]; }
  [[nodiscard]] DimSet class_dims() const { return {dim_, shape_}; }
  [[nodiscard]] Lookup lookup() const { return Lookup::elements(dim_, options_.ignore_index); }

  [[nodiscard]] Outputs softmax_statistics(const Tensor& x) const {
    if (!is_split(x, class_dims())) return compute_all(SoftmaxStatistics{dim_}, x);
    const Tensor top = peak(x, class_dims());
    return {top, sum_of_exps(x, top, class_dims())};
  }

  [[nodiscard]] Tensor class_index() const {
    const Shape rows = class_dims().reduce(shape_, false);
    if (shape_of(target_) != rows) {
      fail<ValueError>("scores of shape {} need a target of shape {}, but got {}", shape_, rows,
                       target_.shape());
    }
    return unsqueeze(target_.dtype() == DType::uint8 ? target_.to(DType::int64) : target_, dim_);
  }

  [[nodiscard]] Tensor weighted_sum(const Tensor& x, const Tensor& weight) const {
    if (!weight.defined()) return sum(x, dim_, true);
    const Shape along_classes = concat({classes()}, filled(rank(shape_) - dim_ - 1, 1));
    return sum(weighted(x, reshape(weight, along_classes)), dim_, true);
  }

  // `log_p` is read only for label smoothing.
  [[nodiscard]] Tensor finish(Tensor losses, const Tensor& index, const Tensor& log_p) const {
    const Tensor counted = ne(index, options_.ignore_index);
    Tensor weights = counted;
    Tensor by_class = weight_;
    if (weight_.defined()) {
      weights = Lookup::slices(0, index, options_.ignore_index).pick(weight_, index);
      if (options_.reduction == Reduction::mean) {
        // A mean needs only the ratios. Measured in the largest weight that is used, their sum and
        // their products with the losses are in range.
        const Tensor largest = peak(abs(weights.detach()), DimSet({}, shape_of(weights)));
        const Tensor unit = positive_or_one(squeeze(largest));
        weights = weights / unit;
        if (options_.label_smoothing > 0) by_class = weight_ / unit;
      }
      losses = weighted(losses, weights);
    }
    if (const double smoothing = options_.label_smoothing; smoothing > 0) {
      losses = losses * (1 - smoothing) -
               weighted_sum(log_p * (smoothing / static_cast<double>(classes())), by_class);
    }
    losses = where(counted, losses, 0);
    // Each loss is divided first, since their sum may overflow. The mean of none is NaN.
    return reduce(losses, [&] {
      return losses.numel() == 0 ? mean(losses) : sum_of_quotients(losses, sum(weights));
    });
  }

  template <class Average>
  [[nodiscard]] Tensor reduce(const Tensor& losses, const Average& average) const {
    if (options_.reduction == Reduction::none) return squeeze(losses, dim_).to(result_);
    return (options_.reduction == Reduction::mean ? average() : sum(losses)).to(result_);
  }

  const ClassLossOptions& options_;
  Shape shape_;
  int64_t dim_;
  DType result_;
  Tensor target_;
  Tensor weight_;
};

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& target, const ClassLossOptions& options) {
  const OpScope scope("cross_entropy");
  const ClassLoss loss(logits, target, options);
  if (is_floating_point(target.dtype())) return loss.of_soft_target(widened(logits));
  // Smoothing gives the logits a second gradient, and the two must be added before they are
  // rounded.
  return loss.of_logits(options.label_smoothing > 0 ? widened(logits) : logits);
}

Tensor nll_loss(const Tensor& log_probabilities, const Tensor& target,
                const ClassLossOptions& options) {
  const OpScope scope("nll_loss");
  return ClassLoss(log_probabilities, target, options)
      .of_log_probabilities(widened(log_probabilities));
}

}  // namespace shardgrad
