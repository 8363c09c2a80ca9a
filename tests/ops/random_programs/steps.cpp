// The steps that programs are drawn from.
#include <algorithm>

#include "backends/base/format.h"
#include "tests/ops/random_programs/program.h"

namespace testing {
namespace {

using detail::format;

Tensors as_list(const Tensor& x) { return {x}; }
Tensors as_list(Tensors all) { return all; }

Tensor unrecorded_view(const Tensor& x) {
  const NoGradGuard unrecorded;
  return transpose(x, 0, -1);
}

Tensor stepped(const Tensor& x, int64_t dim, int64_t start, int64_t step) {
  std::vector<TensorIndex> indices(dim, Slice{});
  indices.emplace_back(Slice{start, {}, step});
  return x.slice(indices);
}

Tensor rotated(const Tensor& x, int64_t by) {
  std::vector<int64_t> order;
  for (int64_t dim = 0; dim < x.dim(); ++dim) order.push_back((dim + by) % x.dim());
  return permute(x, order);
}

Tensor repeated(const Tensor& x, int64_t dim, int64_t times) {
  const Tensor one = unsqueeze(x, dim);
  Shape shape = one.shape();
  shape[dim] = times;
  return expand(one, shape);
}

Shape in_rows(const Tensor& x, int64_t wish) {
  const int64_t rows = x.numel() % wish == 0 ? wish : 1;
  return {rows, x.numel() / rows};
}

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
Tensors nested(const Tensors& in) { return {recompute(with_dropout, in)[0] * in[0]}; }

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

// A step from its code, which may use `v` for the operands, and the numbers `dim` and `n`.
#define TEXT(code) format("{} with dim = {}, n = {}", code, dim, n)
#define FUNCTION(call) [=](const Tensors& v) { return as_list(call); }
#define STEP(call, ...) return static_cast<void>(add({TEXT(#call), {__VA_ARGS__}, FUNCTION(call)}))
#define MAY_FAIL(call, ...) \
  return static_cast<void>(add({TEXT(#call), {__VA_ARGS__}, FUNCTION(call), {}, true}))

// clang-format off
void Program::add_real_arithmetic(size_t i) {
  const int64_t dim = 0;
  const int64_t n = dice_.below(3);
  // A new one for each step, so that no value lands on a kink, where rounding would pick the side.
  const double kink = dice_.between(-0.5, 0.5);
  switch (dice_.below(kind_ == ProgramKind::smooth ? 7 : 9)) {
    case 0: STEP(v[0] + v[1], i, partner(i));
    case 1: STEP(v[1] - v[0], i, partner(i));
    case 2: STEP(v[0] * tanh(v[1]), i, partner(i));
    case 3: STEP(v[0] / (square(v[1]) + 1), i, partner(i));
    case 4: STEP(-v[0] * 0.5 + n, i);
    case 5: STEP(sin(v[0]), i);
    case 6: STEP(dropout(v[0], 0.3), i);
    case 7: STEP(where(v[1] > kink, v[0], 0), i, partner(i));
    default: STEP(relu(v[0] - kink), i);
  }
}

void Program::add_whole_arithmetic(size_t i) {
  const int64_t dim = 0;
  const int64_t n = dice_.below(3);
  const DType other = std::array{DType::float16, DType::bfloat16, DType::float32}[n];
  switch (dice_.below(dtype_ == DType::float64 ? 7 : 8)) {
    case 0: STEP(v[0] + v[1], i, partner(i));
    case 1: STEP(v[0] * v[1], i, partner(i));
    case 2: STEP(v[0] * n + 1, i);
    case 3: STEP(v[0] / 0.5, i);
    case 4: STEP(where(v[1] > 0.5, v[0], n), i, partner(i));
    case 5: STEP(relu(v[0]), i);
    case 6: STEP(dropout(v[0], 0.5), i);
    default: STEP(v[0].to(other), i);
  }
}

void Program::add_view(size_t i) {
  const Tensor x = both_.plain(i);
  const int64_t dim = dice_.below(std::max<int64_t>(x.dim(), 1));
  const int64_t length = x.dim() == 0 ? 0 : x.size(dim);
  const int64_t n = dice_.below(length + 1);
  if (kind_ != ProgramKind::smooth && dice_.below(12) == 0) {
    if (dice_.below(3) > 0) STEP(v[0].detach(), i);
    STEP(unrecorded_view(v[0]), i);
  }
  if (x.numel() < 100 && x.dim() < 4 && dice_.below(8) == 0) STEP(repeated(v[0], dim, 1 + n % 3), i);
  switch (dice_.below(x.dim() == 0 ? 2 : length == 0 ? 9 : 11)) {
    case 0: STEP(reshape(v[0], in_rows(v[0], 2 + n % 2)), i);
    case 1: STEP(v[0].contiguous(), i);
    case 2: STEP(transpose(v[0], dim, -1), i);
    case 3: STEP(rotated(v[0], n), i);
    case 4: STEP(flatten(v[0], dim), i);
    case 5: STEP(squeeze(v[0]), i);
    case 6: STEP(split(v[0], {n / 2, length - n / 2}, dim), i);
    case 7: STEP(stepped(v[0], dim, n / 3, 2 + n % 2), i);
    case 8: STEP(narrow(v[0], dim, n / 3, length - n / 3 - n / 4), i);
    default: STEP(select(v[0], dim, n - 1), i);
  }
}

void Program::add_rearrangement(size_t i) {
  const Tensor x = both_.plain(i);
  const int64_t dim = dice_.below(x.dim());
  const int64_t length = x.size(dim);
  const int64_t n = dice_.below(std::min<int64_t>(length, 8) + 1);
  switch (dice_.below(x.numel() < 100 && x.dim() < 4 ? 6 : 3)) {
    case 0: STEP(flip(v[0], dim), i);
    case 1: STEP(roll(v[0], n, dim), i);
    case 2: STEP(index_select(v[0], dim, remainder(arange(n) * 5, std::max<int64_t>(length, 1))), i);
    case 3: STEP(cat(v, dim), i, partner(i, false));
    case 4: STEP(stack(v, dim), i, partner(i, false));
    default: STEP(pad(v[0], {n % 2, 1}), i);
  }
}

void Program::add_sum(size_t i) {
  const Tensor x = both_.plain(i);
  const int64_t dim = dice_.below(x.dim());
  const int64_t n = draw_size();
  const int64_t width = x.size(-1);
  switch (dice_.below(4)) {
    case 0: STEP(sum(v[0], dim, n % 2 == 0), i);
    case 1: STEP(cumsum(v[0], dim), i);
    case 2: STEP(linear(v[0], v[1], v[2]), i, input({n, width}, x.dtype()), input({n}, x.dtype()));
    default: STEP(matmul(v[0], v[1]), i, input({width, n}, x.dtype()));
  }
}

void Program::add_normalization(size_t i) {
  const Tensor x = both_.plain(i);
  const int64_t dim = dice_.below(x.dim());
  const int64_t n = dice_.below(2);
  const int64_t width = x.size(-1);
  // Values that differ everywhere, so that no maximum is a tie for rounding to break.
  const Tensor ramp = dice_.uniform(x.shape());
  const Tensor classes = dice_.uniform({x.size(0)}, 0, static_cast<double>(width)).to(DType::int64);
#define DRAWN(call, ...) return Step{TEXT(#call), {__VA_ARGS__}, FUNCTION(call)}
  Step step = [&] {
    switch (dice_.below(x.dim() == 2 ? 8 : 6)) {
      case 0: if (kind_ == ProgramKind::whole) DRAWN(amax(v[0], dim), i);
              if (kind_ == ProgramKind::real) DRAWN(amax(v[0] + ramp, dim, true), i);
              [[fallthrough]];
      case 1: DRAWN(mean(v[0], dim), i);
      case 2: DRAWN(softmax(v[0], dim), i);
      case 3: DRAWN(log_softmax(v[0], dim), i);
      case 4: DRAWN(logsumexp(v[0], dim), i);
      case 5: DRAWN(layer_norm(v[0], {width}, v[1], {}, 0.1), i, input({width}, x.dtype()));
      case 6: DRAWN(cross_entropy(v[0], classes), i);
      default: DRAWN(scaled_dot_product_attention(v[0], v[1], v[0], {.causal = n == 0}), i, input(x.shape(), x.dtype()));
    }
  }();
  if (kind_ != ProgramKind::whole) return static_cast<void>(add(std::move(step)));
  // The result is not whole, so the program cannot go on from it. But its inputs are equal on both
  // sides, so it may differ by only a rounding or two.
  step.function = maybe_autocast(step.text, std::move(step.function));
  const bool is_wide = !autocast_ && (x.dtype() == DType::float32 || x.dtype() == DType::float64);
  both_.probe(step, {is_wide ? 1e-5 : 1.0 / 128});
}

void Program::add_recompute(size_t i) {
  const int64_t dim = 0;
  const int64_t n = dice_.below(6);
  switch (n) {
    case 0: STEP(recompute(with_dropout, v), i, partner(i));
    case 1: STEP(recompute(with_writes, v), i, partner(i));
    case 2: STEP(recompute(with_sum, v), i, partner(i));
    case 3: STEP(recompute(with_product, v), i);
    case 4: MAY_FAIL(recompute(with_written_input, v), i, partner(i));
    default: STEP(recompute(nested, v), i, partner(i));
  }
}

void Program::add_mistake(size_t i) {
  const int64_t dim = -1;
  const int64_t n = both_.plain(i).numel() + 2;
  switch (dice_.below(4)) {
    case 0: MAY_FAIL(select(v[0], dim, n + 6), i);
    case 1: MAY_FAIL(reshape(v[0], {n}), i);
    case 2: MAY_FAIL(matmul(v[0], v[1]), i, input({n + 6}, dtype_));
    default: MAY_FAIL(v[0] += v[1], i, input({2, 1, 1, 1, 7}, dtype_));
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
      default: WRITE(v[0] /= sin(v[1] * 1) + 2, target, source);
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
      add_write(target, partner(target));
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
  const Indices& inputs = dice_.below(3) > 0 ? leaves_ : constants_;
  if (inputs.empty()) return;
  const size_t i = inputs[dice_.below(std::ssize(inputs))];
  if (&inputs == &constants_ && both_.plain(i).requires_grad()) return;  // It has a history now.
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
  const bool ran = add({"grad", {i, weights, some, latest}, recorded_gradient, {}, true});
  coverage_.recorded_gradients += ran ? 1 : 0;
}

// The total stays small. The parts of a Partial one would grow until rounding had lost it.
void Program::add_running_total(size_t i) {
  const int64_t steps = 200 + dice_.below(200);
  const bool in_place = dice_.below(2) == 0;
  const bool is_whole = kind_ == ProgramKind::whole;
  const Tensor x = both_.plain(i);
  const Tensor values = draw_values(x.shape()).to(x.dtype());
  const auto function = [=](const Tensors& v) {
    Tensor total = v[0].clone();
    for (int64_t step = 0; step < steps; ++step) {
      const Tensor less = is_whole ? v[2] : clamp(total * 0.25, -1e6);
      if (!is_whole) total = in_place ? total *= 1.125 : total * 1.125;
      total = in_place ? (total += v[1]) -= less : total + v[1] - less;
    }
    return Tensors{total};
  };
  add({format("running total of {} steps{}", steps, in_place ? " in place" : ""),
       {i, input(values, !is_whole), input(values, false)},
       function});
  ++coverage_.running_totals;
}

}  // namespace testing
