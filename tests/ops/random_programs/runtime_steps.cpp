// The steps that try the runtime rather than one op: recompute, writes, moves and gradients.
#include <algorithm>

#include "tests/ops/random_programs/steps.h"

namespace testing {
namespace {

using detail::format;

// The gradient of v[0], weighted by v[1], with respect to the rest.
Tensors recorded_gradient(const Tensors& v) {
  return grad({v[0]}, {v.begin() + 2, v.end()}, {v[1]}, {.create_graph = true});
}

Tensors with_writes(const Tensors& in) {
  const Tensor h = in[0] + 1;
  const Tensor part = h.dim() == 0 ? h : stepped(h, 0, 0, 2);
  part *= part + 1;
  h += in[1];
  return {h * in[0], part};
}

Tensors with_dropout(const Tensors& in) { return {dropout(in[0], 0.5) * in[1]}; }
Tensors with_sum(const Tensors& in) { return {sum(in[0] * in[1], -1, true) * in[0]}; }
Tensors with_product(const Tensors& in) {
  const Tensor x = reshape(in[0], in_rows(in[0], 2));
  return {linear(x + 1, x)};
}
Tensors with_written_input(const Tensors& in) {
  in[0] += in[1];
  return {in[0] * in[1]};
}
Tensors with_views(const Tensors& in) {
  const Tensor product = flatten(in[0] * in[1]);
  return {stepped(product, 0, 1, 2), transpose(in[0], 0, -1), flatten(in[0]) * product};
}
Tensors nested(const Tensors& in) { return {recompute(with_dropout, in)[0] * in[0]}; }

Tensors custom_product(const Tensors& v) {
  return custom_op(
      "product", v, [](const Tensors& in) { return Tensors{in[0] * in[1]}; },
      [](const Tensors& in, const Tensors& /*out*/, const Tensors& g) {
        return Tensors{g[0] * in[1], g[0] * in[0]};
      });
}

Tensors custom_transpose(const Tensors& v) {
  const auto swap = [](const Tensors& in) { return Tensors{transpose(in[0], 0, -1)}; };
  return custom_op(
      "swap", v, swap,
      [=](const Tensors& /*in*/, const Tensors& /*out*/, const Tensors& g) { return swap(g); });
}

struct Holder : nn::Module {
  explicit Holder(const Tensor& x) {
    if (x.requires_grad()) {
      add_parameter("x", x);
    } else {
      add_buffer("x", x);
    }
  }
};

}  // namespace

// clang-format off
// A step whose graph is not the ordinary one.
void Program::add_custom_graph(size_t i) {
  const int64_t dim = 0;
  // The last is a view that autograd does not follow.
  const int64_t n = dice_.below(kind_ == ProgramKind::smooth ? 8 : 9);
  switch (n) {
    case 0: STEP(recompute(with_dropout, v), i, partner(i));
    case 1: STEP(recompute(with_writes, v), i, partner(i));
    case 2: STEP(recompute(with_sum, v), i, partner(i));
    case 3: STEP(recompute(with_product, v), i);
    case 4: may_have_written_to_saved_ = true;
            MAY_FAIL(recompute(with_written_input, v), i, partner(i));
    case 5: STEP(recompute(with_views, v), i, partner(i));
    case 6: STEP(recompute(nested, v), i, partner(i));
    case 7: STEP(custom_product(v), i, partner(i));
    default: STEP(custom_transpose(v), i);
  }
}

void Program::add_write(size_t target, size_t source) {
  const int64_t n = dice_.below(3);
  const bool is_whole = kind_ == ProgramKind::whole;
#define WRITE(call, ...) return Step{format("{} with n = {}", #call, n), {__VA_ARGS__}, [=](const Tensors& v) { call; return Tensors(); }, {}, true}
  Step step = [&] {
    switch (dice_.below(is_whole ? 7 : 9)) {
      case 0: WRITE(v[0].copy_(v[1]), target, source);
      case 1: WRITE(v[0].fill_(n), target);
      case 2: WRITE(v[0] += v[1], target, source);
      case 3: WRITE(v[0] *= v[1], target, source);
      case 4: WRITE(v[0] += n, target);
      case 5: WRITE(v[0] *= n, target);
      case 6: WRITE(v[0] /= 0.5, target);
      case 7: WRITE(v[0] -= v[1], target, source);
      default: WRITE(v[0] /= sin(v[1].clone()) + 2, target, source);  // sin saves its input.
    }
  }();
  // clang-format on
  if (kind_ != ProgramKind::smooth && dice_.below(4) == 0) {
    step.text += " under NoGradGuard";
    step.function = [write = step.function](const Tensors& v) {
      const NoGradGuard unrecorded;
      return write(v);
    };
  }
  coverage_.writes += add(std::move(step)) ? 1 : 0;
  if (reads_after_writes_) both_.compare_values(tolerance());  // Also if it was refused.
}

// Mostly to views of a new tensor, since backward refuses once a saved one has been written to.
void Program::add_write(size_t i) {
  if (dice_.below(4) > 0) {
    add({"clone", {i}, FUNCTION(v[0].clone())});
    i = both_.last();
  } else {
    may_have_written_to_saved_ = true;
  }
  Indices family{i};
  for (int64_t views = dice_.below(4); views > 0; --views) {
    add_view(dice_.below(3) > 0 ? family.back() : i);
    family.push_back(both_.last());
  }
  size_t target = family.back();
  for (int64_t writes = 1 + dice_.below(2); writes > 0 && !is_large(target); --writes) {
    const Tensor x = both_.plain(target);
    if (x.dim() > 0 && x.size(0) > 1 && dice_.below(8) == 0) {
      add({"two overlapping slices",
           {target},
           FUNCTION((Tensors{v[0](Slice{1}), v[0](Slice{0, -1})}))});
      const size_t which = dice_.below(2);
      add_write(both_.last() - which, both_.last() - 1 + which);
    } else {
      const size_t source = partner(target);
      // A reshape may have copied, and then this write can save what the next one changes.
      may_have_written_to_saved_ |= writes > 1 && std::ranges::count(family, source) > 0;
      add_write(target, source);
    }
    target = family[dice_.below(std::ssize(family))];
  }
  // So that the program goes on from what was written.
  add({"the same", {target}, FUNCTION(v[0])});
}

// A `to` that moves gives a new row-major tensor, as clone() does on one device.
void Program::add_move(size_t i) {
  const int64_t rank = both_.plain(i).dim();
  const DeviceMapping mapping = draw_mapping(rank);
  const DeviceMapping detour =
      dice_.below(6) == 0 ? dice_.mapping(dice_.mesh(), rank, true) : mapping;
  const bool moves = detour != mapping || both_.sharded(i).mapping() != mapping;
  both_.run({format("to, by way of {},", detour),
             {i},
             FUNCTION(moves ? v[0].clone() : v[0]),
             FUNCTION(v[0].to(detour).to(mapping))});
}

// A module moves an input that views may have been taken of, and graphs may have saved.
void Program::add_move_in_place() {
  const size_t i = inputs_[dice_.below(std::ssize(inputs_))];
  // A recorded write may have given a constant a history, and then no module takes it.
  if (both_.plain(i).requires_grad() && std::ranges::count(leaves_, i) == 0) return;
  const DeviceMapping mapping = dice_.mapping(mesh_, both_.plain(i).dim(), false);
  const bool is_fully_sharded = dice_.below(2) == 0;
  const auto on_mesh = [=](const Tensors& v) {
    Holder module(v[0]);
    module.to(mapping);
    if (is_fully_sharded) nn::fully_shard(module, "x");
    return Tensors();
  };
  both_.run({format("Module::to({}){}", mapping, is_fully_sharded ? " and fully_shard" : ""),
             {i},
             [](const Tensors&) { return Tensors(); },
             on_mesh});
}

// The program goes on from a gradient, so that backward takes second derivatives.
void Program::add_gradient(size_t i) {
  if (leaves_.empty()) return;
  const size_t some = leaves_[dice_.below(std::ssize(leaves_))];
  const size_t latest = leaves_.back();
  const Tensor values = draw_values(both_.plain(i).shape());
  const size_t weights = input(values, dice_.below(2) == 0);
  const bool ran =
      add({"grad", {i, weights, some, latest}, recorded_gradient, {}, may_refuse_backward(i)});
  coverage_.recorded_gradients += ran ? 1 : 0;
}

// The program goes on from a leaf's grad(), which a later backward adds to.
void Program::add_backward(size_t i) {
  const size_t weights = input(draw_values(both_.plain(i).shape()), false);
  const auto backward = [](const Tensors& v) {
    v[0].backward(v[1], {.retain_graph = true});
    return Tensors();
  };
  if (!add({"backward", {i, weights}, backward, {}, may_refuse_backward(i)})) return;
  const size_t some = leaves_[dice_.below(std::ssize(leaves_))];
  if (!both_.plain(some).grad().defined()) return;
  // Detached, since a module that moves keeps its gradients' values but not their histories.
  add({"grad().detach()", {some}, FUNCTION(v[0].grad().detach())});
  may_have_written_to_saved_ = true;
}

// The total stays small. The parts of a Partial one would grow until rounding had lost it.
void Program::add_running_total(size_t i) {
  const int64_t steps = 200 + dice_.below(100);
  const size_t start = dice_.below(2);
  const bool in_place = dice_.below(2) == 0;
  const bool is_whole = kind_ == ProgramKind::whole;
  const Tensor x = both_.plain(i);
  const Tensor values = draw_values(x.shape()).to(x.dtype());
  const DeviceMapping partial(mesh_, std::vector<Placement>(mesh_.shape().size(), Partial{}));
  const auto function = [=](const Tensors& v) {
    Tensor total = v[start].clone();
    for (int64_t step = 0; step < steps; ++step) {
      const Tensor less = is_whole ? v[2] : clamp(total * 0.25, -1e6);
      if (!is_whole) total = in_place ? total *= 1.125 : total * 1.125;
      total = in_place ? (total += v[1]) -= less : total + v[1] - less;
    }
    return Tensors{total};
  };
  add({format("running total from v[{}] of {} steps{}", start, steps, in_place ? " in place" : ""),
       {i, input(values, !is_whole, partial), input(values, false)},
       function});
  ++coverage_.running_totals;
}

}  // namespace testing
