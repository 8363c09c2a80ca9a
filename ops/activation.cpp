// Each activation that training meets often has a one-pass gradient, which is an op of its own
// with the second derivative as its gradient.
#include <shardgrad/ops/activation.h>

#include "framework/primitives/elementwise.h"
#include "ops/common.h"

namespace shardgrad {

using namespace detail;

namespace {

// The gradient of a one-pass gradient with respect to the output's gradient is itself.
template <Tensor (*self)(const Tensor&, const Tensor&)>
constexpr Derivative kSelf{kReadsB, [](const Terms& t) { return self(t.g, t.b.tensor()); }};

Tensor relu_backward(const Tensor& g, const Tensor& y) {
  static constexpr Elementwise op{"relu_backward", Formula::relu_backward, Typing::floats_only,
                                  kSelf<relu_backward>};
  return map(op, g, y);
}

Tensor sigmoid_backward(const Tensor& g, const Tensor& y) {
  static constexpr Elementwise op{
      "sigmoid_backward",
      Formula::sigmoid_backward,
      Typing::floats_only,
      kSelf<sigmoid_backward>,
      {kReadsA | kReadsB, [](const Terms& t) { return t.g * t.a * (1 - t.b * 2); }}};
  return map(op, g, y);
}

Tensor silu_backward(const Tensor& g, const Tensor& input) {
  static constexpr Elementwise op{"silu_backward",
                                  Formula::silu_backward,
                                  Typing::floats_only,
                                  kSelf<silu_backward>,
                                  {kReadsA | kReadsB, [](const Terms& t) {
                                     const Tensor x = widened(t.b.tensor());
                                     const Tensor s = sigmoid(x);
                                     return s * (1 - s) * (2 + x * (1 - s * 2)) * t.g * t.a;
                                   }}};
  return map(op, g, input);
}

Tensor gelu_backward(const Tensor& g, const Tensor& input) {
  static constexpr Elementwise op{"gelu_backward",
                                  Formula::gelu_backward,
                                  Typing::floats_only,
                                  kSelf<gelu_backward>,
                                  {kReadsA | kReadsB, [](const Terms& t) {
                                     const Tensor x2 = square(widened(t.b.tensor()));
                                     return exp(x2 * -0.5) * kNormalDensity * (2 - x2) * t.g * t.a;
                                   }}};
  return map(op, g, input);
}

Tensor gelu_tanh_backward(const Tensor& g, const Tensor& input) {
  static constexpr Elementwise op{
      "gelu_backward",
      Formula::gelu_tanh_backward,
      Typing::floats_only,
      kSelf<gelu_tanh_backward>,
      {kReadsA | kReadsB, [](const Terms& t) {
         const Tensor x = widened(t.b.tensor());
         const Tensor cubic = square(x) * kGeluCubic;
         const Tensor s = sigmoid(x * (cubic + kGeluLinear));
         const Tensor slope = cubic * 3 + kGeluLinear;
         return s * (1 - s) * (slope * 2 + x * square(slope) * (1 - s * 2) + cubic * 6) * t.g * t.a;
       }}};
  return map(op, g, input);
}

Tensor leaky_relu_backward(const Tensor& g, const Tensor& input, const Operand& slope) {
  static constexpr Elementwise op{
      "leaky_relu_backward",
      Formula::leaky_relu_backward,
      Typing::floats_only,
      {kReadsB, [](const Terms& t) { return leaky_relu_backward(t.g, t.b.tensor(), t.c); }}};
  return map(op, g, input, slope);
}

template <int kLow, int kHigh>
Tensor clamp_backward(const Tensor& g, const Tensor& input) {
  static constexpr Elementwise op{"clamp_backward", Formula::clamp_backward, Typing::floats_only,
                                  kSelf<clamp_backward<kLow, kHigh>>};
  return map(op, g, input, kLow, kHigh);
}

Tensor hardswish_backward(const Tensor& g, const Tensor& input) {
  constexpr auto second = [](const Terms& t) {
    return clamp_backward<-3, 3>(t.g * t.a / 3, t.b.tensor());
  };
  static constexpr Elementwise op{"hardswish_backward",
                                  Formula::hardswish_backward,
                                  Typing::floats_only,
                                  kSelf<hardswish_backward>,
                                  {kReadsA | kReadsB, second}};
  return map(op, g, input);
}

Tensor mish_backward(const Tensor& g, const Tensor& input) {
  constexpr auto second = [](const Terms& t) {
    const Tensor x = clamp(widened(t.b.tensor()), -1000, 1000);
    const Tensor s = sigmoid(x);
    const Tensor soft = softplus(x, 1, kInfinity);
    return s * square(1 / cosh(clamp(soft, 0, 40))) * (2 + x * (1 - s - 2 * s * tanh(soft))) * t.g *
           t.a;
  };
  static constexpr Elementwise op{"mish_backward",
                                  Formula::mish_backward,
                                  Typing::floats_only,
                                  kSelf<mish_backward>,
                                  {kReadsA | kReadsB, second}};
  return map(op, g, input);
}

}  // namespace

Tensor relu(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return relu_backward(t.g, t.y); };
  static constexpr Elementwise op{"relu", Formula::relu, Typing::numeric, {kReadsY, dx}};
  return map(op, x);
}

Tensor sigmoid(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return sigmoid_backward(t.g, t.y); };
  static constexpr Elementwise op{"sigmoid", Formula::sigmoid, Typing::to_float, {kReadsY, dx}};
  return map(op, x);
}

Tensor silu(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return silu_backward(t.g, t.x); };
  static constexpr Elementwise op{"silu", Formula::silu, Typing::floats_only, {kReadsX, dx}};
  return map(op, x);
}

Tensor relu6(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return clamp_backward<0, 6>(t.g, t.x); };
  static constexpr Elementwise op{"relu6", Formula::clamp, Typing::numeric, {kReadsX, dx}};
  return map(op, x, 0, 6);
}

Tensor hardsigmoid(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return clamp_backward<-3, 3>(t.g / 6, t.x); };
  static constexpr Elementwise op{
      "hardsigmoid", Formula::hardsigmoid, Typing::floats_only, {kReadsX, dx}};
  return map(op, x);
}

Tensor hardswish(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return hardswish_backward(t.g, t.x); };
  static constexpr Elementwise op{
      "hardswish", Formula::hardswish, Typing::floats_only, {kReadsX, dx}};
  return map(op, x);
}

Tensor mish(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return mish_backward(t.g, t.x); };
  static constexpr Elementwise op{"mish", Formula::mish, Typing::floats_only, {kReadsX, dx}};
  return map(op, x);
}

Tensor log_sigmoid(const Tensor& x) {
  constexpr auto dx = [](const Terms& t) { return t.g * sigmoid(-t.x); };
  static constexpr Elementwise op{
      "log_sigmoid", Formula::log_sigmoid, Typing::floats_only, {kReadsX, dx}};
  return map(op, x);
}

Tensor gelu(const Tensor& x, Gelu form) {
  constexpr auto dx = [](const Terms& t) { return gelu_backward(t.g, t.x); };
  constexpr auto tanh_dx = [](const Terms& t) { return gelu_tanh_backward(t.g, t.x); };
  static constexpr Elementwise exact{"gelu", Formula::gelu, Typing::floats_only, {kReadsX, dx}};
  static constexpr Elementwise approximate{
      "gelu", Formula::gelu_tanh, Typing::floats_only, {kReadsX, tanh_dx}};
  return map(form == Gelu::tanh ? approximate : exact, x);
}

Tensor leaky_relu(const Tensor& x, double negative_slope) {
  constexpr auto dx = [](const Terms& t) { return leaky_relu_backward(t.g, t.x, t.b); };
  static constexpr Elementwise op{
      "leaky_relu", Formula::leaky_relu, Typing::floats_only, {kReadsX, dx}};
  const OpScope scope(op.name);
  require_floats(x);
  return map(op, x, negative_slope);
}

Tensor elu(const Tensor& x, double alpha) {
  constexpr auto dx = [](const Terms& t) {
    const Tensor positive = t.x > 0;
    return where(positive, t.g, t.g * (exp(where(positive, 0, t.x)) * t.b));
  };
  static constexpr Elementwise op{"elu", Formula::elu, Typing::floats_only, {kReadsX, dx}};
  const OpScope scope(op.name);
  require_floats(x);
  return map(op, x, alpha);
}

Tensor softplus(const Tensor& x, double beta, double threshold) {
  constexpr auto dx = [](const Terms& t) {
    const Tensor scaled = widened(t.x) * t.b;
    return t.g * where(scaled > t.c, 1, sigmoid(scaled));
  };
  static constexpr Elementwise op{
      "softplus", Formula::softplus, Typing::floats_only, {kReadsX, dx}};
  const OpScope scope(op.name);
  require_floats(x);
  return map(op, autocast_wide(x), beta, threshold);
}

std::string to_string(const Gelu& form) { return form == Gelu::tanh ? "tanh" : "exact"; }

}  // namespace shardgrad
