// check_op takes the op on one device as the answer. It checks that answer's gradient, and then
// splits each label that the rule lets it, alone and in pairs.
#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/creation.h>

#include <algorithm>
#include <cmath>

#include "backends/base/hash.h"
#include "framework/context/thread_state.h"
#include "framework/sharding/mesh.h"
#include "framework/user_ops/defined_op.h"
#include "framework/user_ops/finite_differences.h"

namespace shardgrad {
namespace detail {
namespace {

using Numbers = std::vector<double>;

// The same on every run, so the program's generator is left alone. Each is 0.5 to 1.5 from zero.
Numbers arbitrary_numbers(int64_t count, uint64_t seed) {
  Numbers numbers;
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t bits = hash_next(hash_next(seed, i), 0);
    numbers.push_back((0.5 + static_cast<double>(bits % 64) / 64) * (bits >> 63U != 0 ? 1 : -1));
  }
  return numbers;
}

double largest(const Numbers& values) {
  double result = 0;
  for (const double value : values) {
    if (std::isfinite(value)) result = std::max(result, std::abs(value));
  }
  return result;
}

Shape index_of(int64_t element, const Shape& shape) {
  Shape index = shape;
  for (int64_t dim = rank(shape); dim-- > 0; element /= shape[dim]) {
    index[dim] = element % shape[dim];
  }
  return index;
}

struct Tolerance {
  double absolute = 0, relative = 0;
};

// Where two tensors of one shape are further apart than this, in words.
std::optional<std::string> difference(const Tensor& got, const Tensor& wanted,
                                      Tolerance tolerance = {}) {
  const Numbers a = got.to_vector<double>();
  const Numbers b = wanted.to_vector<double>();
  for (size_t i = 0; i < a.size(); ++i) {
    const double size = std::isfinite(b[i]) ? std::abs(b[i]) : 0;
    if (a[i] == b[i] || std::abs(a[i] - b[i]) <= tolerance.absolute + tolerance.relative * size)
      continue;
    if (std::isnan(a[i]) && std::isnan(b[i])) continue;
    return format("is {:.7g} at {}, not {:.7g}", a[i],
                  index_of(static_cast<int64_t>(i), got.shape()), b[i]);
  }
  return std::nullopt;
}

// The first GPU that holds an input, or else the CPU.
Device device_for(const Tensors& inputs) {
  for (const Tensor& input : inputs) {
    const Mesh& mesh = *Plain::of(input.mapping()).mesh;
    if (mesh.is_meta()) fail<ValueError>("check_op: the inputs need values, and meta has none");
    if (!mesh.local_positions.empty() && !mesh.devices[0].is_cpu()) {
      return mesh.device_of(0).handle();
    }
  }
  return cpu();
}

class OpCheck {
 public:
  OpCheck(std::shared_ptr<const DefinedOp> op, const Tensors& inputs)
      : op_(std::move(op)), labels_(op_->label(inputs)), device_(device_for(inputs)) {
    const bool is_choosy = std::ranges::any_of(inputs, &Tensor::requires_grad);
    for (const Tensor& input : inputs) {
      if (is_floating_point(input.dtype()) && (!is_choosy || input.requires_grad()) &&
          op_->definition.backward && is_floating_point(inputs[0].dtype())) {
        differentiated_.push_back(inputs_.size());
      }
      inputs_.push_back(input.detach().to(device_).contiguous());
      epsilon_ = std::max(epsilon_, epsilon_of(input.dtype()));
    }
  }

  void run() {
    check_writes();
    for (const Tensor& output : wanted_.outputs) {
      const Numbers weights = arbitrary_numbers(output.numel(), seeds_.size());
      weights_.insert(weights_.end(), weights.begin(), weights.end());
      if (differentiated_.empty()) continue;
      seeds_.push_back(tensor(weights, output.shape(), {.dtype = output.dtype(), .on = device_}));
    }
    wanted_ = evaluate(inputs_);
    if (!device_.is_cpu() && op_->definition.cpu) check_cpu_kernel();
    for (size_t i = 0; i < differentiated_.size(); ++i) check_gradient(i);

    Shape splits;
    for (size_t label = 0; label < kLabelCount; ++label) {
      if (labels_.may_split[label] && labels_.sizes[label] > 1) {
        splits.push_back(static_cast<int64_t>(label));
      }
    }
    for (const int64_t label : splits) {
      for (const int64_t parts : {2, 3, 5}) check_split({label}, {parts});
    }
    for (const int64_t outer : splits) {
      for (const int64_t inner : splits) {
        if (outer <= inner) check_split({outer, inner}, {2, 2});
      }
    }
  }

 private:
  struct Answer {
    Tensors outputs, gradients;
  };

  [[noreturn]] void reject(const std::string& problem) const {
    throw ValueError(format("check_op: {}: {}", escaped(op_->definition.name), problem));
  }

  [[nodiscard]] Answer evaluate(Tensors inputs) const {
    Tensors leaves;
    for (const size_t i : differentiated_) {
      inputs[i] = leaves.emplace_back(inputs[i].detach().set_requires_grad());
    }
    Answer answer{call_defined(op_, inputs), {}};
    if (leaves.empty()) return answer;
    Tensors seeds;
    for (size_t i = 0; i < seeds_.size(); ++i) {
      seeds.push_back(seeds_[i].to(answer.outputs[i].mapping().mesh()));
    }
    try {
      answer.gradients = grad(answer.outputs, leaves, seeds);
    } catch (const AutogradError& error) {
      reject(error.what());
    }
    return answer;
  }

  // Runs the kernel on copies of the inputs, with different backgrounds in its outputs. A running
  // maximum or minimum shows only the extreme ones.
  void check_writes() {
    const auto run_over = [&](double background) {
      Tensors copies;
      for (const Tensor& input : inputs_) copies.push_back(input.clone());
      Tensors outputs = call_defined(
          std::make_shared<DefinedOp>(DefinedOp{op_->definition, op_->signature, background}),
          copies);
      for (size_t i = 0; i < copies.size(); ++i) {
        if (const auto where = difference(copies[i], inputs_[i])) {
          reject(format("the kernel writes to input {}, which afterwards {}", i, *where));
        }
      }
      return outputs;
    };
    wanted_.outputs = run_over(0);
    const bool is_real = is_floating_point(inputs_[0].dtype());
    const double extreme = is_real ? HUGE_VAL : INT32_MAX;
    for (const double background : {is_real ? std::nan("") : 1, extreme, -extreme}) {
      const Tensors again = run_over(background);
      for (size_t i = 0; i < again.size(); ++i) {
        if (const auto where = mismatch(i, again[i], wanted_.outputs[i], false)) {
          reject(
              format("on a second run, output {} {}; the kernel must write every element, and "
                     "its outputs start uninitialised",
                     i, *where));
        }
      }
    }
  }

  // A different order of the same arithmetic may lose half of the digits, and more where terms
  // cancel. Unless sums are known to be `reordered`, a huge value such as a mask excuses no other.
  [[nodiscard]] std::optional<std::string> mismatch(size_t output, const Tensor& got,
                                                    const Tensor& wanted, bool reordered) const {
    if (!is_floating_point(wanted.dtype())) return difference(got, wanted);
    const double relative = std::sqrt(epsilon_), scale = largest(wanted.to_vector<double>());
    const double absolute = relative * (reordered ? scale : std::min(scale, 1.0));
    if (!difference(got, wanted, {absolute, relative})) return std::nullopt;
    const double most = reordered ? HUGE_VAL : relative * scale;
    return difference(got, wanted, {absolute + std::min(4 * rounding_of(output), most), relative});
  }

  // The terms of a sum may cancel, and leave a result far smaller than their rounding. Moving each
  // input by about its own rounding shows how large that is, beyond the result's own.
  [[nodiscard]] double rounding_of(size_t output) const {
    Tensors shaken = inputs_;
    for (size_t i = 0; i < shaken.size(); ++i) {
      Tensor& input = shaken[i];
      if (!is_floating_point(input.dtype())) continue;
      Numbers values = input.to_vector<double>();
      const Numbers noise = arbitrary_numbers(input.numel(), i);
      for (size_t j = 0; j < values.size(); ++j) values[j] *= 1 + 2 * epsilon_ * noise[j];
      input = tensor(values, input.shape(), {.dtype = input.dtype(), .on = device_});
    }
    Numbers changes = call_defined(op_, shaken)[output].to_vector<double>();
    std::ranges::transform(changes, wanted_.outputs[output].to_vector<double>(), changes.begin(),
                           [&](double after, double before) {
                             const double own = 16 * epsilon_ * std::abs(before);
                             return std::max(std::abs(after - before) - own, 0.0);
                           });
    return largest(changes);
  }

  void check_cpu_kernel() const {
    Tensors inputs;
    for (const Tensor& input : inputs_) inputs.push_back(input.to(cpu()));
    const Tensors outputs = call_defined(op_, inputs);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (const auto where = mismatch(i, wanted_.outputs[i], outputs[i], true)) {
        reject(format("from the cuda kernel, output {} {} as from the cpu kernel", i, *where));
      }
    }
  }

  void check_gradient(size_t which) const {
    const size_t input = differentiated_[which];
    const auto function = [&](const Tensor& x) {
      Tensors inputs = inputs_;
      inputs[input] = x;
      Numbers all;
      for (const Tensor& output : call_defined(op_, inputs)) {
        const Numbers values = output.to_vector<double>();
        all.insert(all.end(), values.begin(), values.end());
      }
      return all;
    };
    const Tensor& x = inputs_[input];
    const double epsilon = std::max(epsilon_of(x.dtype()), epsilon_of(inputs_[0].dtype()));
    const Numbers gradient = wanted_.gradients[which].to_vector<double>();
    if (const auto wrong = find_wrong_slope(function, x, weights_, gradient, epsilon)) {
      reject(format("the gradient of input {} is {:.7g} at {}, but finite differences give {:.7g}",
                    input, wrong->claimed, index_of(wrong->element, x.shape()), wrong->measured));
    }
  }

  // Mesh axis i cuts labels[i] into parts[i] shards. No input then has to move, so dispatch keeps
  // that split.
  [[nodiscard]] Tensors split_inputs(const Shape& labels, const Shape& parts) const {
    std::vector<std::string> names{"x", "y"};
    names.resize(parts.size());
    const DeviceMesh mesh(std::vector(numel(parts), device_), parts, names);
    Tensors inputs;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Shape& dims = labels_.inputs[i];
      std::vector<Placement> placements;
      for (const int64_t label : labels) {
        // An input that "..." broadcasts may lack the dimension, or have size 1 there.
        int64_t dim = std::ranges::find(dims, label) - dims.begin();
        if (dim >= std::ranges::find(dims, 0) - dims.begin()) dim -= rank(dims) - inputs_[i].dim();
        const bool has_it =
            dim >= 0 && dim < inputs_[i].dim() && inputs_[i].size(dim) == labels_.sizes[label];
        placements.push_back(has_it ? Placement(Sharded{dim}) : Replicated{});
      }
      inputs.push_back(inputs_[i].to(DeviceMapping(mesh, placements)));
    }
    return inputs;
  }

  void check_split(const Shape& labels, const Shape& parts) const {
    std::vector<std::string> cuts;
    bool has_sum = false;
    for (int64_t axis = 0; axis < rank(labels); ++axis) {
      cuts.push_back(format("{} split in {}", label_name(labels[axis]), parts[axis]));
      has_sum = has_sum || labels_.is_summed[labels[axis]];
    }
    const std::string when = "with " + join(cuts, " and ");
    const std::string blame =
        format("the rule {} allows that split, but {}", in_quotes(op_->definition.rule),
               has_sum ? "the results of the parts do not add up to that of the whole"
                       : "the kernel does not: say 'whole', or use offset()");
    Answer got;
    try {
      got = evaluate(split_inputs(labels, parts));
    } catch (const DeviceError&) {
      throw;
    } catch (const std::exception& error) {
      reject(format("{}, it fails: {}", when, error.what()));
    }
    for (size_t i = 0; i < got.outputs.size(); ++i) {
      if (const auto where = mismatch(i, got.outputs[i], wanted_.outputs[i], has_sum)) {
        reject(format("{}, output {} {} as on one device; {}", when, i, *where, blame));
      }
    }
    double scale = 0;  // Of all the gradients, since one may be nothing but rounding.
    for (const Tensor& each : wanted_.gradients) {
      scale = std::max(scale, largest(each.to_vector<double>()));
    }
    for (size_t i = 0; i < got.gradients.size(); ++i) {
      const Tensor& wanted = wanted_.gradients[i];
      const double tolerance =
          std::sqrt(epsilon_) * largest(wanted.to_vector<double>()) + 8 * epsilon_ * scale;
      if (const auto where = difference(got.gradients[i], wanted, {tolerance})) {
        reject(
            format("{}, the gradient of input {} {} as on one device; check the ops that "
                   "backward calls",
                   when, differentiated_[i], *where));
      }
    }
  }

  std::shared_ptr<const DefinedOp> op_;
  Labelling labels_;
  Device device_;
  Tensors inputs_;
  std::vector<size_t> differentiated_;  // The inputs whose gradients are checked.
  double epsilon_ = 0;                  // Of the coarsest input.
  Tensors seeds_;                       // The outputs' gradients...
  Numbers weights_;                     // ...and the same in one list.
  Answer wanted_;
};

}  // namespace
}  // namespace detail

void check_op(const Op& op, const Tensors& inputs) {
  using namespace detail;
  // The caller's guards have no say, and the observers see none of it.
  const Scoped modes(thread_state.modes, Modes{.dry_run = thread_state.modes.dry_run});
  const Scoped<Observer*> observers(thread_state.observers, nullptr);
  OpCheck(op.defined(), inputs).run();
}

}  // namespace shardgrad
