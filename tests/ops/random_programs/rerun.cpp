#include "tests/ops/random_programs/rerun.h"

#include <algorithm>
#include <typeinfo>

#include "backends/base/format.h"

namespace testing {
namespace {

using detail::format;

struct Interruption {};

class Rerun {
 public:
  Rerun(const Program& program, uint64_t course, uint64_t numbers, const Caller& caller)
      : script_(program.script()),
        caller_(caller),
        course_(course),
        numbers_(numbers),
        seed_(numbers),
        is_whole_(program.kind() == ProgramKind::whole),
        is_narrowed_(!is_whole_ && course_.below(2) == 0),
        is_on_mesh_(course_.below(3) > 0),
        tolerance_(is_narrowed_ ? Tolerance{1e-4} : program.tolerance()) {
    for (size_t at = 0; at < script_.size(); ++at) {
      for (const size_t i : script_[at].step.operands) last_use_[i] = std::max(last_use_[i], at);
      for (size_t i = 0; i < script_[at].results; ++i) {
        const bool escapes = script_[at].step.text == "leaf" || course_.below(5) == 0;
        last_use_.push_back(escapes ? script_.size() : at);
      }
    }
  }

  std::vector<Sight> run() && {
    std::optional<CollectiveLog> log;
    if (course_.below(3) == 0) log.emplace();
    while (next_ < script_.size()) run_stretch();
    for (const auto& [tensor, tolerance] : probes_) look_at("a probe", tensor, tolerance);
    for (size_t i = 0; i < all_.size(); ++i) {
      if (!all_[i].defined()) continue;
      look_at(format("v{}", i), all_[i], tolerance_);
      look_at(format("the gradient of v{}", i), all_[i].grad(), tolerance_);
    }
    for (size_t i = 0; log && i < log->records().size(); ++i) {
      // A step's own constants are uploaded only in the first run that uses them.
      const CollectiveRecord& record = log->records()[i];
      if (record.kind != Collective::transfer) sights_.push_back({to_string(record)});
    }
    return std::move(sights_);
  }

 private:
  void run_stretch() {
    const size_t stop =
        course_.below(3) > 0 ? script_.size() : next_ + 1 + course_.below(std::ssize(script_));
    const int64_t manner = course_.below(16);
    // The latest tensor goes in as an argument, and comes out as a result. The rest are captured.
    const StepFunction stretch = [&](const Tensors& inputs) {
      if (!all_.empty()) all_.back() = inputs[0];
      while (next_ < std::min(stop, script_.size())) run_line(script_[next_++]);
      if (manner == 0) throw Interruption();
      if (manner == 1) {
        static_cast<void>(index_select(arange(3), 0, integers({3})));  // It fails, though unused.
        return Tensors(1);
      }
      return Tensors{all_.back().take()};
    };
    const StepFunction nested = [&](const Tensors& inputs) { return caller_(stretch, inputs); };
    sights_.push_back({format("a stretch of manner {} from line {}", manner, next_)});
    attempt([&] {
      const Tensors inputs{all_.empty() ? Tensor() : all_.back().take()};
      const Tensors results = manner < 4 && manner > 1
                                  ? stretch(inputs)
                                  : caller_(manner == 4 ? nested : stretch, inputs);
      all_.back() = results[0];
    });
  }

  void run_line(const Line& line) {
    const Step& step = line.step;
    sights_.push_back({step.text});
    Tensors results;
    attempt([&] {
      Tensors operands;
      for (const size_t i : step.operands) operands.push_back(all_[i]);
      manual_seed(line.seed + seed_);
      results = (is_on_mesh_ && step.on_mesh ? step.on_mesh : step.function)(operands);
    });
    if (line.probe) {
      for (const Tensor& result : results) probes_.emplace_back(result, *line.probe);
    }
    results.resize(line.results);
    for (Tensor& result : results) {
      if (result.defined()) attempt([&] { result = varied(result, step.operands.empty()); });
      all_.push_back(result.take());
    }
    for (size_t i = 0; i < all_.size(); ++i) {
      if (last_use_[i] < next_) all_[i] = Tensor();
    }
  }

  // Inputs stay leaves, and whole values stay whole.
  Tensor varied(const Tensor& x, bool is_input) {
    const int64_t roll = course_.below(24);
    if (is_input) {
      const Tensor values = x.detach().to(is_narrowed_ ? DType::float32 : x.dtype());
      return (roll < 4 ? values * number() : values).detach().set_requires_grad(x.requires_grad());
    }
    if (roll < 3) return x * number() + number();
    if (roll < 4) return number() * x;
    if (roll < 5 && x.numel() > 0) {
      const auto value = flatten(x)(0).item<double>();
      const bool is_taken = value > (is_whole_ ? 1.5 : 0.123456789);
      sights_.push_back({is_taken ? "a branch" : "no branch", {value}, tolerance_});
      if (is_taken) return x + number();
    }
    if (roll == 5) look_at("a tensor on the way", x, tolerance_);
    if (roll == 6) peek_at(x);
    return x;
  }

  // Often 0, 1 or the last one again, since a plan may rely on none of that.
  double number() {
    const int64_t roll = numbers_.below(is_whole_ ? 4 : 8);
    return roll < 4 ? std::array{1.0, 1.0, 2.0, 0.0}[roll] : numbers_.between(-1, 1);
  }

  void look_at(const std::string& name, const Tensor& x, Tolerance tolerance) {
    if (!x.defined()) return sights_.push_back({name + " is undefined"});
    sights_.push_back({format("{}: {}", name, x.layout()), x.to_vector<double>(), tolerance});
  }

  // Through a raw pointer.
  void peek_at(const Tensor& x) {
    const Tensor shard = x.local(x.mapping().mesh().local_positions()[0]).to(DType::float64);
    if (shard.numel() == 0) return;
    sights_.push_back({"a peek", {*shard.unsafe_ptr<const double>()}, tolerance_});
  }

  template <class Action>
  void attempt(const Action& action) {
    try {
      action();
    } catch (const Error& error) {
      sights_.push_back({format("{}: {}", typeid(error).name(), error.what())});
    } catch (const Interruption&) {
      sights_.push_back({"an interruption"});
    }
  }

  const std::vector<Line>& script_;
  const Caller& caller_;
  Dice course_, numbers_;
  uint64_t seed_;
  bool is_whole_;
  bool is_narrowed_;  // From float64 to float32.
  bool is_on_mesh_;
  Tolerance tolerance_;
  std::vector<size_t> last_use_;  // The line after which each tensor is dropped.

  size_t next_ = 0;
  Tensors all_;
  std::vector<std::pair<Tensor, Tolerance>> probes_;
  std::vector<Sight> sights_;
};

}  // namespace

std::vector<Sight> rerun(const Program& program, uint64_t course, uint64_t numbers,
                         const Caller& caller) {
  return Rerun(program, course, numbers, caller).run();
}

std::string first_difference(const std::vector<Sight>& got, const std::vector<Sight>& wanted) {
  std::string story;
  for (size_t i = 0; i < std::min(got.size(), wanted.size()); ++i) {
    story += '\n' + got[i].text;
    if (got[i].text != wanted[i].text) return story + "\nand not\n" + wanted[i].text;
    const std::string fault = disagreement(got[i].values, wanted[i].values, wanted[i].tolerance);
    if (!fault.empty()) return format("{}: {}", story, fault);
  }
  return got.size() == wanted.size() ? "" : story + "\nand then only one run ends";
}

}  // namespace testing
