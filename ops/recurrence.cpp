#include "ops/recurrence.h"

#include <shardgrad/ops/activation.h>
#include <shardgrad/ops/products.h>
#include <shardgrad/ops/rearranging.h>

#include "backends/queue/scheduler.h"
#include "ops/common.h"
#include "ops/step_weights.h"

namespace shardgrad::detail {

namespace {

constexpr size_t kGates = 0, kH = 1, kC = 2, kWeight = 3, kBias = 4;

// Element `index` of the first dimension.
Strided row_of(const Strided& array, int64_t index) {
  Strided row{array.device, array.at(index * array.strides[0]), array.dtype};
  for (int64_t dim = 1; dim < array.rank(); ++dim) {
    row.shape.push_back(array.shape[dim]);
    row.strides.push_back(array.strides[dim]);
  }
  return row;
}

// (..., batch, count * hidden) as (..., count, batch, hidden).
Strided by_gate(const Strided& array, int64_t count) {
  const int64_t hidden = array.shape[-1] / count;
  const int64_t lead = array.rank() - 2;
  return {array.device, array.data, array.dtype,
          concat(sub_shape(array.shape, 0, lead), {count, array.shape[-2], hidden}),
          concat(sub_shape(array.strides, 0, lead),
                 {hidden * array.strides[-1], array.strides[-2], array.strides[-1]})};
}

template <class... Operands>
void set(const Strided& out, Formula formula, const Operands&... operands) {
  out.backend().map(out, {formula, out.dtype, {operands...}});
}

// A batch's rows are independent, so each thread can take some through all the steps with no
// waiting.
void for_each_share(const KernelCall& call, const Strided& states, FunctionRef<void(Range)> work) {
  constexpr int64_t kFewestRows = 6;
  const int64_t batch = states.shape[1];
  const int64_t shares =
      call.backend().is_host() && batch >= kFewestRows * num_threads() ? num_threads() : 1;
  if (states.numel() == 0) return;
  if (shares == 1) return work({0, batch});
  // A plan would run the shares one after another.
  run_as_one_kernel(call.device(), [&] {
    call.backend().launch_each(shares, 16 * states.numel(), [&](int64_t i) {
      work({batch * i / shares, batch * (i + 1) / shares});
    });
  });
}

// A step keeps each of these as a (batch, hidden) array of its own, so that formulas run along it.
struct LstmStep {
  explicit LstmStep(const Strided& kept)
      : in(row_of(kept, 0)),
        forget(row_of(kept, 1)),
        fresh(row_of(kept, 2)),
        out(row_of(kept, 3)) {}
  Strided in, forget, fresh, out;
  static constexpr int64_t kCell = 4;  // Where the c that it started from is.
};

struct GruStep {
  explicit GruStep(const Strided& kept)
      : reset(row_of(kept, 0)),
        update(row_of(kept, 1)),
        hidden(row_of(kept, 2)),
        fresh(row_of(kept, 3)) {}
  Strided reset, update, hidden, fresh;  // `hidden` is what h adds to `fresh`.
};

// Inputs: the states' gradient, the states, what the steps kept, and the weight. Outputs: the
// gradients of the gates, of the hidden product (an LSTM's is the same), of h and of c.
struct RecurBackward {
  static constexpr std::string_view name = "recurrence_backward";
  bool is_lstm;

  [[nodiscard]] auto attributes() const { return std::tie(is_lstm); }
  void rule(Rule& rule) const {
    const Shape& kept = rule.shape(2);
    const Factor batch = rule.factor(kept[2]);
    for (size_t i = 0; i < 2; ++i) rule.input(i, {kWhole, batch, kWhole});
    rule.input(2, {kWhole, kWhole, batch, kWhole});
    rule.input(3, {kWhole, kWhole});
    for (const int64_t steps : {kept[0], is_lstm ? 0 : kept[0]})
      rule.output(rule.dtype(0), {kWhole, batch, kWhole}, {steps, kept[2], rule.shape(3)[0]});
    for (int i = 0; i < 2; ++i) rule.output(rule.dtype(0), {batch, kWhole}, {kept[2], kept[3]});
  }
  void kernel(const KernelCall& call) const {
    const StepWeights weights(call.in(3), call.in(2).shape[0], call.in(2).shape[2]);
    for_each_share(call, call.in(0), [&](Range rows) {
      is_lstm ? run_lstm(call, weights, rows) : run_gru(call, weights, rows);
    });
  }

  static void run_lstm(const KernelCall& call, const StepWeights& weights, Range rows) {
    const Strided arriving = call.in(0).sliced(1, rows);
    const Strided kept = call.in(2).sliced(2, rows);
    const Strided of_gates = call.out(0).sliced(1, rows);
    const Strided dh = call.out(2).sliced(0, rows);
    const Strided dc = call.out(3).sliced(0, rows);
    const int64_t steps = kept.shape[0];
    const Scratch memory(call.device(), dh.dtype, concat({5}, dh.shape));
    const Strided all_gates = memory->sliced(0, 0, 4);
    const LstmStep d(*memory);
    const Strided squashed = row_of(*memory, 4);
    copy(dh, row_of(arriving, steps));
    copy(dc, row_of(arriving, steps + 1));
    Strided c = row_of(call.in(1).sliced(1, rows), steps + 1);
    for (int64_t t = steps - 1; t >= 0; --t) {
      const Strided saved = row_of(kept, t);
      const LstmStep step(saved);
      set(squashed, Formula::tanh, c);
      c = row_of(saved, LstmStep::kCell);
      set(d.out, Formula::gate_backward, dh, squashed, step.out);
      set(squashed, Formula::gated_tanh_backward, dh, step.out, squashed);
      set(dc, Formula::add, dc, squashed);
      set(d.in, Formula::gate_backward, dc, step.fresh, step.in);
      set(d.forget, Formula::gate_backward, dc, c, step.forget);
      set(d.fresh, Formula::gated_tanh_backward, dc, step.in, step.fresh);
      set(dc, Formula::mul, dc, step.forget);
      const Strided gates = row_of(of_gates, t);
      copy(by_gate(gates, 4), all_gates);
      copy(dh, row_of(arriving, t));
      weights.add_product(dh, gates);
    }
  }

  static void run_gru(const KernelCall& call, const StepWeights& weights, Range rows) {
    const Strided arriving = call.in(0).sliced(1, rows);
    const Strided states = call.in(1).sliced(1, rows);
    const Strided kept = call.in(2).sliced(2, rows);
    const Strided of_gates = by_gate(call.out(0).sliced(1, rows), 3);
    const Strided of_product = call.out(1).sliced(1, rows);
    const Strided dh = call.out(2).sliced(0, rows);
    const Scratch memory(call.device(), dh.dtype, concat({4}, dh.shape));
    const Strided all_gates = memory->sliced(0, 0, 3);
    const GruStep d(*memory);
    fill(call.out(3).sliced(0, rows), 0);
    copy(dh, row_of(arriving, kept.shape[0]));
    for (int64_t t = kept.shape[0] - 1; t >= 0; --t) {
      const GruStep step(row_of(kept, t));
      set(d.update, Formula::sub, row_of(states, t), step.fresh);
      set(d.update, Formula::gate_backward, dh, d.update, step.update);
      set(d.fresh, Formula::sub, Scalar(1), step.update);
      set(d.hidden, Formula::gated_tanh_backward, dh, d.fresh, step.fresh);
      set(d.reset, Formula::gate_backward, d.hidden, step.hidden, step.reset);
      copy(row_of(of_gates, t), all_gates);
      set(d.hidden, Formula::mul, d.hidden, step.reset);
      const Strided product = row_of(of_product, t);
      copy(by_gate(product, 3), all_gates);
      set(dh, Formula::multiply_add, dh, step.update, row_of(arriving, t));
      weights.add_product(dh, product);
    }
  }
};

// The op as ordinary ones, for second derivatives.
Tensor recur_by_steps(const Tensors& in) {
  Tensors states{in[kH]};
  Tensor c = in[kC];
  for (const Tensor& given : unbind(in[kGates])) {
    const Tensor h = states.back();
    const Tensor product = linear(h, in[kWeight], in[kBias]);
    if (c.defined()) {
      const Tensors gates = chunk(given + product, 4, 1);
      c = sigmoid(gates[1]) * c + sigmoid(gates[0]) * tanh(gates[2]);
      states.push_back(sigmoid(gates[3]) * tanh(c));
    } else {
      const Tensors of_x = chunk(given, 3, 1);
      const Tensors of_h = chunk(product, 3, 1);
      states.push_back(lerp(tanh(of_x[2] + sigmoid(of_x[0] + of_h[0]) * of_h[2]), h,
                            sigmoid(of_x[1] + of_h[1])));
    }
  }
  if (c.defined()) states.push_back(c);
  return stack(states);
}

// Outputs: the states, and what the steps keep.
struct Recur {
  static constexpr std::string_view name = "recurrence";
  bool is_lstm;
  bool keeps_steps;  // For backward. If not, they all use one place.

  [[nodiscard]] auto attributes() const { return std::tie(is_lstm); }
  void rule(Rule& rule) const {
    const Shape& state = rule.shape(kH);
    const int64_t steps = rule.shape(kGates)[0];
    const Factor batch = rule.factor(state[0]);
    rule.input(kGates, {kWhole, batch, kWhole});
    for (const size_t i : {kH, kC}) rule.input(i, {batch, kWhole});
    rule.input(kWeight, {kWhole, kWhole});
    rule.input(kBias, {kWhole});
    rule.output(rule.dtype(kH), {kWhole, batch, kWhole},
                concat({steps + (is_lstm ? 2 : 1)}, state));
    rule.output(rule.dtype(kH), {kWhole, kWhole, batch, kWhole},
                concat({keeps_steps ? steps : 1, is_lstm ? 5 : 4}, state))
        .differentiable = false;
  }
  void kernel(const KernelCall& call) const {
    const Strided turned = by_gate(call.in(kWeight).permuted({1, 0}), is_lstm ? 4 : 3);
    const StepWeights weights(turned, call.in(kGates).shape[0], call.in(kGates).shape[1]);
    for_each_share(call, call.out(0), [&](Range rows) {
      const Strided states = call.out(0).sliced(1, rows);
      copy(row_of(states, 0), call.in(kH).sliced(0, rows));
      is_lstm ? run_lstm(call, weights, states, rows) : run_gru(call, weights, states, rows);
    });
  }

  void run_lstm(const KernelCall& call, const StepWeights& weights, const Strided& states,
                Range rows) const {
    const Strided given = by_gate(call.in(kGates).sliced(1, rows), 4);
    const Strided kept = call.out(1).sliced(2, rows);
    const Strided c = row_of(states, given.shape[0] + 1);
    copy(c, call.in(kC).sliced(0, rows));
    for (int64_t t = 0; t < given.shape[0]; ++t) {
      const Strided saved = row_of(kept, keeps_steps ? t : 0);
      const Strided gates = saved.sliced(0, 0, 4);
      const LstmStep step(saved);
      const Strided h = row_of(states, t + 1);
      if (keeps_steps) copy(row_of(saved, LstmStep::kCell), c);
      copy(gates, row_of(given, t));
      weights.add_product(gates, row_of(states, t));
      const Strided in_and_forget = saved.sliced(0, 0, 2);
      for (const Strided* gate : {&in_and_forget, &step.out}) set(*gate, Formula::sigmoid, *gate);
      set(step.fresh, Formula::tanh, step.fresh);
      set(c, Formula::sum_of_products, step.forget, c, step.in, step.fresh);
      set(h, Formula::tanh, c);
      set(h, Formula::mul, h, step.out);
    }
  }

  void run_gru(const KernelCall& call, const StepWeights& weights, const Strided& states,
               Range rows) const {
    const Strided given = by_gate(call.in(kGates).sliced(1, rows), 3);
    const Strided kept = call.out(1).sliced(2, rows);
    const Strided bias = by_gate(call.in(kBias).viewed({1, call.in(kBias).shape[0]}), 3);
    for (int64_t t = 0; t < given.shape[0]; ++t) {
      const Strided saved = row_of(kept, keeps_steps ? t : 0);
      const Strided gates = saved.sliced(0, 0, 3);
      const GruStep step(saved);
      const Strided of_x = row_of(given, t);
      const Strided h = row_of(states, t);
      copy(gates, bias);
      weights.add_product(gates, h);
      const Strided both = saved.sliced(0, 0, 2);
      set(both, Formula::add, both, of_x.sliced(0, 0, 2));
      set(both, Formula::sigmoid, both);
      set(step.fresh, Formula::multiply_add, step.reset, step.hidden, row_of(of_x, 2));
      set(step.fresh, Formula::tanh, step.fresh);
      set(row_of(states, t + 1), Formula::lerp, step.fresh, h, step.update);
    }
  }

  static Saves saves(const Needs& /*needs*/) { return {Saves::kAll, Saves::kAll}; }
  void gradient(Backward& backward) const {
    if (Backward::is_recorded())
      return backward.through([](const Tensors& in) { return recur_by_steps(in); });
    const Tensor states = backward.output(0);
    const Outputs grads = compute_all(RecurBackward{is_lstm}, backward.grad(), states,
                                      backward.output(1), backward.input(kWeight));
    const Tensor& of_product = grads[is_lstm ? 0 : 1];
    backward.set(kGates, grads[0]);
    backward.set(kH, grads[2]);
    backward.set(kC, grads[3]);
    backward.set(kBias, of_product);
    if (backward.needs(kWeight))
      backward.set(kWeight,
                   einsum("tbg,tbh->gh", {of_product, narrow(states, 0, 0, of_product.size(0))}));
  }
};

}  // namespace

Tensor recur(const Tensor& gates, const Tensor& h, const Tensor& c, const Tensor& weight,
             const Tensor& bias) {
  const std::array inputs{&gates, &h, &c, &weight, &bias};
  return compute(Recur{c.defined(), needs_graph(inputs)}, Inputs(inputs));
}

}  // namespace shardgrad::detail
