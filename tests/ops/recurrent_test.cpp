// LSTMs and GRUs, against their equations.
#include "tests/ops/sweep.h"
#include "tests/support/running.h"

using namespace testing;

namespace {

// One direction of one layer: the h of each step.
Tensor by_equations(const Tensor& x, std::span<const Tensor> w, bool backwards) {
  const int64_t hidden = w[1].size(1);
  Tensor h = zeros({x.size(0), hidden}, {.dtype = x.dtype()}), c = h;
  Tensors steps(x.size(1));
  for (int64_t i = 0; i < x.size(1); ++i) {
    const int64_t t = backwards ? x.size(1) - 1 - i : i;
    const Tensors a = chunk(linear(x(Slice{}, t), w[0], w[2]), w[0].size(0) / hidden, 1);
    const Tensors b = chunk(linear(h, w[1], w[3]), w[0].size(0) / hidden, 1);
    const Tensor second = sigmoid(a[1] + b[1]);
    if (a.size() == 4) {
      c = second * c + sigmoid(a[0] + b[0]) * tanh(a[2] + b[2]);
      h = sigmoid(a[3] + b[3]) * tanh(c);
    } else {
      h = (1 - second) * tanh(a[2] + sigmoid(a[0] + b[0]) * b[2]) + second * h;
    }
    steps[t] = h;
  }
  return stack(steps, 1);
}

// With first and second derivatives.
Tensors results_of(const Tensor& y, const Tensors& leaves) {
  const Tensor loss = sum(y * weights_for(y));
  Tensors results = grad({loss}, leaves, {}, {.retain_graph = true});
  const Tensor slope = grad({loss}, leaves, {}, {.create_graph = true}).back();
  results.push_back(grad({sum(square(slope))}, leaves)[1]);
  results.push_back(y);
  return results;
}

}  // namespace

TEST_CASE_TEMPLATE("a recurrent layer follows its equations on any layout", Layer, nn::LSTM,
                   nn::GRU) {
  const Threads threads(2);
  Layer layer(5, 40, {.layers = 2, .bidirectional = true});
  layer.to(DType::float64);
  const Tensor x = randn({13, 6, 5}, {.dtype = DType::float64, .requires_grad = true});
  Tensors leaves = layer.parameters();
  CHECK(leaves[13].name() == "weight_hh_l1_reverse");
  Tensor y = x;
  for (const size_t first : {0, 8}) {
    y = cat({by_equations(y, std::span(leaves).subspan(first), false),
             by_equations(y, std::span(leaves).subspan(first + 4), true)},
            2);
  }
  leaves.push_back(x);
  const Tensors wanted = results_of(y, leaves);
  check_same(results_of(layer(x).output, leaves), wanted, 1e-10);
  CHECK_VALUES(layer(x).h(3), y(Slice{}, 0, Slice{40}), 1e-10);

  nn::shard(layer, line(3), {{"weight_*", {Sharded{0}}}});
  check_same(results_of(layer(x.to(split_on(line(3), 0))).output, leaves), wanted, 1e-10);
  const NoGradGuard no_grad;
  CHECK_VALUES(layer(x).output, y, 1e-10);
  CHECK_ERROR(ValueError, layer(x, zeros({4, 40})), "[4, 13, 40]");
}

TEST_CASE("a cell takes one step of its layer") {
  const nn::LSTM layer(3, 4);
  nn::LSTMCell cell(3, 4);
  StateDict state;
  for (const auto& [name, value] : layer.state_dict())
    state[name.substr(0, name.size() - 3)] = value;
  cell.load_state_dict(state);
  const Tensor x = randn({2, 2, 3});
  const auto first = cell(x(Slice{}, 0));
  const auto second = cell(x(Slice{}, 1), first.h, first.c);
  CHECK_VALUES(second.h, layer(x).h(0));
  CHECK_VALUES(second.c, layer(x).c(0));
}
