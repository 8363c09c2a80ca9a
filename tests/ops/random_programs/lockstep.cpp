#include "tests/ops/random_programs/lockstep.h"

#include <algorithm>
#include <typeinfo>

#include "backends/base/format.h"
#include "framework/tensor/tensor_impl.h"

namespace testing {
namespace {

using detail::format;

struct Outcome {
  Tensors results = {};
  const std::type_info* error = &typeid(void);
  std::string message = "no error";
};

template <class Call>
Outcome outcome_of(const Call& call) {
  try {
    return {.results = call()};
  } catch (const Error& error) {
    return {.error = &typeid(error), .message = error.what()};
  }
}

// They decide whether a later reshape is a view. A stride that is never taken does not count.
Shape strides_of(const Tensor& x) {
  Shape strides = detail::TensorImpl::of(x)->value->strides;
  for (int64_t dim = 0; dim < x.dim(); ++dim) {
    if (x.size(dim) == 1 || x.numel() == 0) strides[dim] = 0;
  }
  return strides;
}

void compare_kinds(const std::string& name, const Tensor& got, const Tensor& wanted) {
  if (got.spec() == wanted.spec() && got.requires_grad() == wanted.requires_grad() &&
      strides_of(got) == strides_of(wanted)) {
    return;
  }
  const auto kind = [](const Tensor& x) {
    return format("{} with strides {} and {} gradient", x.spec(), strides_of(x),
                  x.requires_grad() ? "a" : "no");
  };
  throw std::logic_error(format("{} is {}, not {}", name, kind(got), kind(wanted)));
}

bool is_close(double got, double wanted, Tolerance tolerance) {
  if (got == wanted || (std::isnan(got) && std::isnan(wanted))) return true;
  return std::isfinite(got) && std::isfinite(wanted) && std::abs(wanted) >= tolerance.exact_below &&
         std::abs(got - wanted) <= tolerance.relative * (1 + std::abs(wanted));
}

void compare_elements(std::string_view name, size_t index, const Tensor& got, const Tensor& wanted,
                      Tolerance tolerance) {
  const std::string fault =
      disagreement(got.to_vector<double>(), wanted.to_vector<double>(), tolerance);
  if (!fault.empty()) throw std::logic_error(format("in {}{}, {}", name, index, fault));
}

}  // namespace

std::string disagreement(const Numbers& got, const Numbers& wanted, Tolerance tolerance) {
  if (got.size() != wanted.size()) return format("{} values, not {}", got.size(), wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (is_close(got[i], wanted[i], tolerance)) continue;
    return format("element {} is {}, not {}", i, got[i], wanted[i]);
  }
  return "";
}

Tensors Lockstep::call(const StepFunction& function, const Indices& operands, const Tensors& all,
                       size_t step) const {
  Tensors arguments;
  for (const size_t i : operands) arguments.push_back(all[i]);
  manual_seed(seed_ + step);
  return function(arguments);
}

void Lockstep::write_down(const Step& step) {
  text_ += '\n' + step.text;
  if (!step.operands.empty()) text_ += " of v" + detail::join(step.operands, ", v");
}

bool Lockstep::run(Step step) {
  write_down(step);
  const StepFunction& on_mesh = step.on_mesh ? step.on_mesh : step.function;
  const Outcome wanted =
      outcome_of([&] { return call(step.function, step.operands, plain_, steps_.size()); });
  const Outcome got =
      outcome_of([&] { return call(on_mesh, step.operands, sharded_, steps_.size()); });
  const bool failed = *wanted.error != typeid(void);
  if (*got.error != *wanted.error || (failed && !step.may_fail)) {
    throw std::logic_error(format("one device: {}\nthe mesh: {}", wanted.message, got.message));
  }
  script_.push_back({step, seed_ + steps_.size(), wanted.results.size(), {}});
  if (failed) {
    text_ += " fails";
    return false;
  }
  for (size_t i = 0; i < wanted.results.size(); ++i) {
    const std::string name = format("v{}", size());
    text_ += format(" -> {}: {}", name, detail::describe(detail::layout_of(got.results[i])));
    compare_kinds(name, got.results[i], wanted.results[i]);
    plain_.push_back(wanted.results[i]);
    sharded_.push_back(got.results[i]);
  }
  step.on_mesh = {};
  steps_.push_back(std::move(step));
  return true;
}

void Lockstep::probe(const Step& step, Tolerance tolerance) {
  write_down(step);
  script_.push_back({step, seed_ + steps_.size(), 0, tolerance});
  const Tensors wanted = call(step.function, step.operands, plain_, steps_.size());
  const Tensors got = call(step.function, step.operands, sharded_, steps_.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    compare_kinds(format("result {}", i), got[i], wanted[i]);
    compare_elements("result ", i, got[i], wanted[i], tolerance);
  }
}

void Lockstep::keep_only(const Indices& kept) {
  text_ += "\nfree all but v" + detail::join(kept, ", v");
  for (size_t i = 0; i < size(); ++i) {
    if (std::ranges::count(kept, i) == 0) plain_[i] = sharded_[i] = Tensor();
  }
}

void Lockstep::compare_values(Tolerance tolerance) const {
  for (size_t i = 0; i < size(); ++i) {
    if (plain_[i].defined()) compare_elements("v", i, sharded_[i], plain_[i], tolerance);
  }
}

void Lockstep::compare_gradients(const Indices& leaves, Tolerance tolerance) const {
  for (const size_t i : leaves) {
    const Tensor got = sharded_[i].grad();
    const Tensor wanted = plain_[i].grad();
    if (got.defined() != wanted.defined()) {
      throw std::logic_error(format("v{} has a gradient on one side only", i));
    }
    if (!wanted.defined()) continue;
    compare_kinds(format("the gradient of v{}", i), got, wanted);
    compare_elements("the gradient of v", i, got, wanted, tolerance);
  }
}

double Lockstep::replay(size_t loss, const Indices& leaves, const Tensors& directions,
                        double distance) const {
  Tensors all;
  for (size_t step = 0, moved = 0; all.size() <= loss; ++step) {
    const Tensors results = call(steps_[step].function, steps_[step].operands, all, step);
    all.insert(all.end(), results.begin(), results.end());
    if (moved < leaves.size() && leaves[moved] < all.size()) {
      all.back().detach() += directions[moved++] * distance;
    }
  }
  return all[loss].item<double>();
}

}  // namespace testing
