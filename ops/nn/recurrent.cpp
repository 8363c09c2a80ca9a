#include <shardgrad/ops/nn/init.h>
#include <shardgrad/ops/nn/recurrent.h>
#include <shardgrad/ops/products.h>
#include <shardgrad/ops/rearranging.h>
#include <shardgrad/ops/sampling.h>

#include <cmath>

#include "framework/primitives/creation.h"
#include "ops/common.h"
#include "ops/recurrence.h"

namespace shardgrad::nn {

using namespace detail;

Recurrent::Recurrent(Kind kind, int64_t in, int64_t hidden,
                     const std::optional<RecurrentOptions>& options)
    : kind_(kind), is_cell_(!options), options_(options.value_or(RecurrentOptions())) {
  const OpScope scope(name());
  constexpr int64_t kMostLayers = 1 << 16;
  if (in < 0 || hidden < 1 || options_.layers < 1 || options_.layers > kMostLayers) {
    fail<ValueError>("cannot have {} inputs, a hidden size of {} and {} layers", in, hidden,
                     options_.layers);
  }
  if (!(options_.dropout >= 0 && options_.dropout <= 1))
    fail<ValueError>("dropout must be from 0 to 1, not {}", options_.dropout);
  const int64_t rows = checked_mul(kind == Kind::lstm ? 4 : 3, hidden);
  const int64_t directions = options_.bidirectional ? 2 : 1;
  const double bound = 1 / std::sqrt(hidden);
  for (int64_t i = 0; i < options_.layers * directions; ++i) {
    const std::string suffix =
        is_cell_ ? "" : format("_l{}{}", i / directions, i % directions == 1 ? "_reverse" : "");
    const auto add = [&](const std::string& name, const Shape& shape) {
      return &add_parameter(name + suffix, init::uniform(zeros(shape), -bound, bound));
    };
    weights_.push_back({add("weight_ih", {rows, i < directions ? in : directions * hidden}),
                        add("weight_hh", {rows, hidden}), add("bias_ih", {rows}),
                        add("bias_hh", {rows})});
  }
}

std::string_view Recurrent::name() const {
  if (kind_ == Kind::lstm) return is_cell_ ? "LSTMCell" : "LSTM";
  return is_cell_ ? "GRUCell" : "GRU";
}

void Recurrent::check_inputs(const Tensor& x, const Tensor& h, const Tensor& c) const {
  const int64_t in = weights_[0].ih->size(1);
  if (x.dim() != (is_cell_ ? 2 : 3) || x.size(-1) != in) {
    fail<ValueError>("needs (batch, {}{}), not {}", is_cell_ ? "" : "sequence, ", in, x.shape());
  }
  const Shape shape = concat(is_cell_ ? Shape() : Shape{std::ssize(weights_)},
                             {x.size(0), weights_[0].hh->size(1)});
  for (const Tensor* state : {&h, &c}) {
    if (state->defined() && shape_of(*state) != shape) {
      fail<ValueError>("for an input of shape {} a state needs shape {}, but has {}", x.shape(),
                       shape, state->shape());
    }
  }
}

Recurrent::States Recurrent::run(const Tensor& x, const Tensor& h, const Tensor& c) const {
  const OpScope scope(name());
  check_inputs(x, h, c);
  if (!is_cell_) return run_layers(x, h, c);
  const auto stacked = [](const Tensor& state) {
    return state.defined() ? unsqueeze(state, 0) : state;
  };
  const States next = run_layers(unsqueeze(x, 1), stacked(h), stacked(c));
  return {{}, squeeze(next.h, 0), next.c.defined() ? squeeze(next.c, 0) : next.c};
}

Recurrent::States Recurrent::run_layers(const Tensor& x, const Tensor& h, const Tensor& c) const {
  const bool is_lstm = kind_ == Kind::lstm;
  const int64_t steps = x.size(1);
  const size_t directions = options_.bidirectional ? 2 : 1;
  Tensor sequence = transpose(x, 0, 1);
  Tensors outputs, last_h, last_c;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const Weights& w = weights_[i];
    const auto in_its_order = [&](const Tensor& values) {
      return i % directions == 1 ? flip(values, 0) : values;
    };
    const Tensor products =
        linear(in_its_order(sequence), *w.ih, is_lstm ? *w.ih_bias + *w.hh_bias : *w.ih_bias);
    // The loop runs in at least float32, since its rounding would add up over the steps.
    const Tensor gates = widened(products);
    const auto first = [&](const Tensor& state) {
      if (state.defined()) return select(state, 0, static_cast<int64_t>(i)).to(gates.dtype());
      return zeros({x.size(0), w.hh->size(1)}, replicated_like(gates, gates.dtype()));
    };
    const Tensor states =
        recur(gates, first(h), is_lstm ? first(c) : Tensor(), w.hh->to(gates.dtype()),
              is_lstm ? Tensor() : w.hh_bias->to(gates.dtype()))
            .to(w.hh->dtype());
    outputs.push_back(in_its_order(narrow(states, 0, 1, steps)));
    last_h.push_back(states(steps));
    if (is_lstm) last_c.push_back(states(steps + 1));
    if (outputs.size() < directions) continue;
    sequence = directions == 1 ? outputs[0] : cat(outputs, 2);
    outputs.clear();
    if (i + 1 < weights_.size()) sequence = dropout(sequence, options_.dropout, is_training());
  }
  return {transpose(sequence, 0, 1), stack(last_h), is_lstm ? stack(last_c) : Tensor()};
}

LSTM::LSTM(int64_t in, int64_t hidden, const RecurrentOptions& options)
    : Recurrent(Kind::lstm, in, hidden, options) {}

LSTM::Result LSTM::operator()(const Tensor& x, const Tensor& h, const Tensor& c) const {
  const States next = run(x, h, c);
  return {next.output, next.h, next.c};
}

GRU::GRU(int64_t in, int64_t hidden, const RecurrentOptions& options)
    : Recurrent(Kind::gru, in, hidden, options) {}

GRU::Result GRU::operator()(const Tensor& x, const Tensor& h) const {
  const States next = run(x, h, {});
  return {next.output, next.h};
}

LSTMCell::LSTMCell(int64_t in, int64_t hidden) : Recurrent(Kind::lstm, in, hidden, std::nullopt) {}

LSTMCell::Result LSTMCell::operator()(const Tensor& x, const Tensor& h, const Tensor& c) const {
  const States next = run(x, h, c);
  return {next.h, next.c};
}

GRUCell::GRUCell(int64_t in, int64_t hidden) : Recurrent(Kind::gru, in, hidden, std::nullopt) {}

Tensor GRUCell::operator()(const Tensor& x, const Tensor& h) const { return run(x, h, {}).h; }

}  // namespace shardgrad::nn
