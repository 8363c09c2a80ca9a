#include "framework/sharding/choice.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <unordered_map>

#include "backends/base/on_host.h"
#include "framework/sharding/reshard_plan.h"

namespace shardgrad::detail {
namespace {

// A candidate is a Mapping of the op's factors rather than of a tensor's dimensions. Each mesh axis
// splits a factor, or does nothing, or lets a Partial pass.
using Candidate = Mapping;

std::optional<int8_t> dim_of(const Factors& dims, Factor factor) {
  const Factor* found = std::ranges::find(dims, factor);
  if (found == dims.end()) return std::nullopt;
  return static_cast<int8_t>(found - dims.begin());
}

// A split along a dimension that the op needs whole comes out as a split of kWhole.
Candidate in_factors(Mapping mapping, const Factors& dims) {
  for (AxisUse& use : mapping.axes) {
    use = use.is_sharded() ? AxisUse{Use::sharded, dims[use.dim], use.depth} : AxisUse{};
  }
  return mapping;
}

// `is_part` says whether the operand is Partial on an axis that does not split it.
Mapping project(const Candidate& candidate, const Factors& dims, const auto& is_part) {
  Mapping mapping{candidate.mesh};
  for (size_t axis = 0; axis < kMaxMeshAxes; ++axis) {
    const AxisUse& use = candidate.axes[axis];
    if (use.is_replicated()) continue;
    if (const auto dim = use.is_sharded() ? dim_of(dims, use.dim) : std::nullopt) {
      mapping.axes[axis] = {Use::sharded, *dim, use.depth};
    } else if (candidate.mesh->axis_size(axis) > 1 && is_part(axis)) {
      mapping.axes[axis] = {Use::partial};
    }
  }
  return mapping;
}

// The layouts of the inputs and outputs under a candidate.
Choice spell_out(const Rule& rule, const Candidate& candidate) {
  Choice choice;
  for (const Rule::Output& output : rule.outputs) {
    choice.outputs.push_back(project(candidate, output.factors, [](size_t) { return true; }));
  }
  for (const Rule::Input& input : rule.inputs) {
    choice.inputs.push_back(project(candidate, input.factors, [&](size_t axis) {
      return (input.is_addend ? choice.outputs[0] : candidate).axes[axis].is_partial();
    }));
  }
  for (size_t axis = 0; axis < kMaxMeshAxes; ++axis) {
    const AxisUse& use = candidate.axes[axis];
    if (use.is_sharded()) choice.combine[axis] = rule.factors[use.dim].combine;
  }
  return choice;
}

double bytes_of(DType dtype, const Shape& shape) {
  return static_cast<double>(numel(shape)) * static_cast<double>(element_size(dtype));
}

// What a candidate costs, in order of importance.
struct Score {
  double parameter_bytes = 0;  // That each device sends.
  double bytes = 0;            // That it sends, and that the busiest reads and writes.
  int disagreements = 0, changes = 0;
  auto operator<=>(const Score&) const = default;
};

int differences(const Mapping& a, const Mapping& b) {
  int count = 0;
  for (size_t axis = 0; axis < kMaxMeshAxes; ++axis) count += a.axes[axis] != b.axes[axis] ? 1 : 0;
  return count;
}

class Chooser {
 public:
  // `ring_axes` must be the outermost that split the rows of the rule's ring.
  Chooser(const Rule& rule, const Mesh& mesh, std::span<const InputSharding> inputs,
          AxisList ring_axes = {})
      : rule_(rule), mesh_(mesh), inputs_(inputs), ring_axes_(std::move(ring_axes)) {}

  Choice choose() {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (rule_.has(i)) add_source(inputs_[i].mapping, rule_.inputs[i].factors);
    }
    if (rule_.preferred) add_source(*rule_.preferred, rule_.outputs[0].factors);
    for (size_t axis = 0; axis < mesh_.axis_count(); ++axis) list_options(axis);
    limit_options();
    Candidate candidate{&mesh_};
    search(candidate, 0);
    return best_;
  }

 private:
  void add_source(const Mapping& mapping, const Factors& dims) {
    const Candidate source = in_factors(mapping, dims);
    if (std::ranges::find(sources_, source) == sources_.end()) sources_.push_back(source);
  }

  [[nodiscard]] bool can_split(Factor factor, const AxisList& axes) const {
    // A split of a factor that no operand has would pass for a sum, and make the result Partial.
    const auto has_it = [&](const auto& each) { return dim_of(each.factors, factor).has_value(); };
    if (factor == kWhole || (std::ranges::none_of(rule_.inputs, has_it) &&
                             std::ranges::none_of(rule_.outputs, has_it))) {
      return false;
    }
    if (rule_.ring && factor == rule_.ring->rows) return true;  // Columns may be cut elsewhere.
    const auto fits = [&](const Factors& dims, const Shape& shape) {
      const std::optional<int8_t> dim = dim_of(dims, factor);
      return !dim || cuts_agree(rule_.factors[factor].size, shape[*dim], mesh_, axes);
    };
    const auto input_fits = [&](const Rule::Input& input) {
      return input.layout == nullptr || fits(input.factors, input.layout->shape);
    };
    const auto output_fits = [&](const Rule::Output& out) { return fits(out.factors, out.shape); };
    return std::ranges::all_of(rule_.inputs, input_fits) &&
           std::ranges::all_of(rule_.outputs, output_fits);
  }

  // Never invent a split: offer only those that an input has, unless one of them cannot stay.
  void list_options(size_t axis) {
    SmallVector<AxisUse, 8>& options = options_[axis];
    if (rule_.ring && std::ranges::count(ring_axes_, axis) > 0) {
      return options.push_back({Use::sharded, rule_.ring->rows});
    }
    options.push_back({});
    if (may_pass_partial(axis)) options.push_back({Use::partial});
    const bool displaced = std::ranges::any_of(sources_, [&](const Candidate& source) {
      const AxisUse& use = source.axes[axis];
      return use.is_sharded() &&
             (use.dim == kWhole || !can_split(use.dim, source.axes_of(use.dim)));
    });
    const auto factors = static_cast<Factor>(rule_.factors.size());
    for (Factor factor = 0; factor < factors; ++factor) {
      const auto splits = [&](const Candidate& source) { return source.axes[axis].splits(factor); };
      if (std::ranges::any_of(sources_, splits)) options.push_back({Use::sharded, factor});
    }
    for (Factor factor = 0; displaced && factor < factors; ++factor) {
      const AxisUse option{Use::sharded, factor};
      if (rule_.factors[factor].size > 1 && std::ranges::find(options, option) == options.end()) {
        options.push_back(option);
      }
    }
  }

  // Candidates multiply with each mesh axis. Any that remain are valid, if not the very cheapest.
  void limit_options() {
    constexpr double kMostCandidates = 4096;
    const auto count = [](const auto& options) { return std::max<size_t>(options.size(), 1); };
    while (true) {
      double candidates = 1;
      for (const auto& options : options_) candidates *= static_cast<double>(count(options));
      if (candidates <= kMostCandidates) return;
      std::ranges::max_element(options_, {}, count)->pop_back();
    }
  }

  // Not to a larger output, which would cost more to reduce.
  [[nodiscard]] bool may_pass_partial(size_t axis) const {
    for (size_t i = 0; rule_.keeps_partial && i < inputs_.size(); ++i) {
      if (inputs_[i].mapping.axes[axis].is_partial()) {
        return numel(rule_.outputs[0].shape) <= numel(rule_.shape(i));
      }
    }
    return false;
  }

  void search(Candidate& candidate, size_t axis) {
    if (axis < mesh_.axis_count()) {
      for (const AxisUse& option : options_[axis]) {
        candidate.axes[axis] = option;
        search(candidate, axis + 1);
      }
      return;
    }
    // Where several axes split one factor, try them in each source's order.
    SmallVector<Candidate, 4> tried;
    for (const Candidate& source : sources_) {
      const Candidate ordered = in_order_of(source, candidate);
      if (std::ranges::find(tried, ordered) != tried.end()) continue;
      tried.push_back(ordered);
      consider(ordered);
    }
  }

  [[nodiscard]] Candidate in_order_of(const Candidate& source, const Candidate& unordered) const {
    const auto place = [&](size_t axis) {
      const AxisUse& use = source.axes[axis];
      return use.splits(unordered.axes[axis].dim) ? use.depth : kMaxMeshAxes + axis;
    };
    Candidate ordered = unordered;
    for (size_t axis = 0; axis < mesh_.axis_count(); ++axis) {
      AxisUse& use = ordered.axes[axis];
      for (size_t other = 0; use.is_sharded() && other < mesh_.axis_count(); ++other) {
        if (unordered.axes[other].splits(use.dim) && place(other) < place(axis)) ++use.depth;
      }
    }
    return ordered;
  }

  void consider(const Candidate& candidate) {
    for (size_t depth = 0; depth < ring_axes_.size(); ++depth) {
      if (candidate.axes[ring_axes_[depth]].depth != depth) return;
    }
    for (const AxisUse& use : candidate.axes) {
      if (use.is_sharded() && !can_split(use.dim, candidate.axes_of(use.dim))) return;
    }
    Choice choice = spell_out(rule_, candidate);
    Score score;
    double work = 0;
    for (const Rule::Output& output : rule_.outputs) work += bytes_of(output.dtype, output.shape);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (!rule_.has(i)) continue;
      const ReshardPlan plan =
          plan_reshard(rule_.layout(i).on(inputs_[i].mapping), choice.inputs[i]);
      // If data must move anyway, the Partial may as well be summed.
      if (candidate.has(Use::partial) && plan.communicates()) return;
      score.bytes += plan.cost();
      work += bytes_of(rule_.dtype(i), rule_.shape(i));
      if (inputs_[i].is_parameter) score.parameter_bytes += plan.cost();
      score.changes += differences(inputs_[i].mapping, choice.inputs[i]);
    }
    score.bytes += work * busiest_share(candidate);
    if (rule_.preferred) score.disagreements = differences(*rule_.preferred, choice.outputs[0]);
    if (!best_score_ || score < *best_score_) {
      best_score_ = score;
      best_ = std::move(choice);
    }
  }

  // The part of the op's work that falls to the first position, whose shards are the largest.
  [[nodiscard]] double busiest_share(const Candidate& candidate) const {
    double share = 1;
    const auto factors = static_cast<Factor>(rule_.factors.size());
    for (Factor factor = 0; factor < factors; ++factor) {
      const int64_t whole = rule_.factors[factor].size;
      int64_t held = whole;
      for (const size_t axis : candidate.axes_of(factor))
        held = ceil_div(held, mesh_.axis_size(axis));
      if (held < whole) share *= static_cast<double>(held) / static_cast<double>(whole);
    }
    return share;
  }

  const Rule& rule_;
  const Mesh& mesh_;
  std::span<const InputSharding> inputs_;
  AxisList ring_axes_;
  SmallVector<Candidate, 4> sources_;  // The distinct splits that the inputs have now.
  std::array<SmallVector<AxisUse, 8>, kMaxMeshAxes> options_;
  std::optional<Score> best_score_;
  Choice best_;
};

// A ring's two factors are split alike, so here they are one. Columns that are split stay so,
// whatever else must move: to gather them is what the ring is there to avoid.
Choice choose_anew(const Rule& rule, const Mesh& mesh, std::span<const InputSharding> inputs) {
  if (!rule.ring) return Chooser(rule, mesh, inputs).choose();
  const Ring& ring = *rule.ring;
  Rule joined = rule;
  const auto join_factors = [&](Factors& dims) {
    std::ranges::replace(dims, ring.columns, dim_of(dims, ring.rows) ? kWhole : ring.rows);
  };
  AxisList ring_axes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Factors& dims = joined.inputs[i].factors;
    const std::optional<int8_t> dim = dim_of(dims, ring.columns);
    if (dim && !dim_of(dims, ring.rows) && ring_axes.empty()) {
      ring_axes = inputs[i].mapping.axes_of(*dim);
    }
    join_factors(dims);
  }
  for (Rule::Output& output : joined.outputs) join_factors(output.factors);
  return Chooser(joined, mesh, inputs, ring_axes).choose();
}

// Everything that a choice depends on, as bytes.
class Key {
 public:
  Key(std::string& room, const Rule& rule, std::span<const InputSharding> inputs) : room_(room) {
    add(std::array{rule.factors.size(), inputs.size(), rule.outputs.size(),
                   size_t{rule.keeps_partial}});
    add(rule.preferred.value_or(Mapping{}));
    add(rule.ring ? std::array{rule.ring->rows, rule.ring->columns} : std::array{kWhole, kWhole});
    for (const Rule::FactorInfo& factor : rule.factors) {
      add(factor.size * 4 + static_cast<int64_t>(factor.combine));
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      add(inputs[i].mapping);
      add(std::array{static_cast<uint8_t>(rule.has(i) ? element_size(rule.dtype(i)) : 0),
                     static_cast<uint8_t>(rule.inputs[i].is_addend),
                     static_cast<uint8_t>(inputs[i].is_parameter)});
      if (rule.has(i)) add_dims(rule.inputs[i].factors, rule.shape(i));
    }
    for (const Rule::Output& output : rule.outputs) {
      add(output.dtype);
      add_dims(output.factors, output.shape);
    }
  }

  [[nodiscard]] std::string_view bytes() const { return {room_.data(), size_}; }

 private:
  template <class T>
  void add(const T& value) {
    static_assert(std::has_unique_object_representations_v<T>);
    if (size_ + sizeof(value) > room_.size()) [[unlikely]]
      room_.resize(2 * (size_ + sizeof(value)));
    std::memcpy(room_.data() + size_, &value, sizeof(value));
    size_ += sizeof(value);
  }

  void add_dims(const Factors& dims, const Shape& shape) {
    add(static_cast<uint8_t>(dims.size()));
    for (const Factor dim : dims) add(dim);
    for (const int64_t size : shape) add(size);
  }

  std::string& room_;  // Only its first `size_` bytes are the key: appending would be slower.
  size_t size_ = 0;
};

// A thread's cache is destroyed before the program's statics, whose destructors may still run ops.
constinit thread_local enum class Life : uint8_t { unborn, alive, gone } cache_life = Life::unborn;

struct Cache {
  Cache() { cache_life = Life::alive; }
  ~Cache() { cache_life = Life::gone; }

  static constexpr size_t kMaxBytes = size_t{1} << 20;  // Of keys.
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  std::string room_for_key;
  std::unordered_map<std::string, Choice, Hash, std::equal_to<>> choices;
  size_t bytes = 0;
};

}  // namespace

Choice follow_first_input(const Rule& rule, const Mapping& first) {
  return spell_out(rule, in_factors(first, rule.inputs[0].factors));
}

Choice choose(const Rule& rule, const Mesh& mesh, std::span<const InputSharding> inputs) {
  if (cache_life == Life::gone) return choose_anew(rule, mesh, inputs);
  if (cache_life == Life::unborn) check_room_for_thread_local();
  thread_local Cache cache;
  const std::string_view key = Key(cache.room_for_key, rule, inputs).bytes();
  if (const auto found = cache.choices.find(key); found != cache.choices.end()) {
    return found->second;
  }
  if (cache.bytes > Cache::kMaxBytes) {
    cache.choices.clear();
    cache.bytes = 0;
  }
  cache.bytes += key.size();
  return cache.choices.emplace(key, choose_anew(rule, mesh, inputs)).first->second;
}

}  // namespace shardgrad::detail
