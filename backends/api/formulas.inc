// Every element-wise formula, written once for all back ends. There is no include guard: whoever
// includes this defines FORMULA(name, arity, domain, body).
//
// The operands a, b, c and d have a type V, which is one number (lane.h) or a SIMD vector
// (cpu/simd/lanes.h). The domain is `any`, or `real` for floats alone. A formula may call those
// above it. A truth value is 1 or 0. Activations cut off far tails, to avoid inf * 0.
// clang-format off

FORMULA(identity, 1, any, return a;)
FORMULA(add, 2, any, return a + b;)
FORMULA(sub, 2, any, return a - b;)
FORMULA(mul, 2, any, return a * b;)
FORMULA(div, 2, real, return a / b;)
FORMULA(multiply_add, 3, any, return a * b + c;)
FORMULA(sum_of_products, 4, real, return a * b + c * d;)
FORMULA(difference_of_products, 4, real, return a * b - c * d;)
FORMULA(scaled_product, 3, real, return a * b * c;)
FORMULA(scaled_difference, 3, real, return (a - b) * c;)
FORMULA(standardize, 4, real, return (a - b) * c + d;)
FORMULA(neg, 1, any, return -a;)
FORMULA(abs, 1, any, return a.abs();)
FORMULA(sign, 1, any, return select(a > 0, V(1), select(a < 0, V(-1), V(0)));)
FORMULA(square, 1, any, return a * a;)
FORMULA(squared_difference, 2, real, return square(a - b);)
FORMULA(reciprocal, 1, real, return 1 / a;)
FORMULA(floor, 1, real, return a.floor();)
FORMULA(ceil, 1, real, return -floor(-a);)
FORMULA(round, 1, real, return a.round();)
FORMULA(remainder, 2, any,
  const V rest = a.fmod(b);
  return select(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest);)

FORMULA(floor_divide, 2, any,
  const V rest = a.fmod(b);
  const V whole = (a - rest).whole_quotient(b);
  const V floored = select(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), whole - 1, whole);
  return select(b == 0, a.whole_quotient(b), floored);)
// A negative index counts from the end, b. One that is out of range stays as it is.
FORMULA(wrap_index, 2, any, return select((a < 0) & (-b <= a), a + b, a);)
// From the nearer end, so that both ends are exact.
FORMULA(lerp, 3, real, return select(abs(c) < 0.5, a + c * (b - a), b - (b - a) * (1 - c));)
// NaN wins.
FORMULA(maximum, 2, any, return select((a > b) | a.is_nan(), a, b);)
FORMULA(minimum, 2, any, return select((a < b) | a.is_nan(), a, b);)
FORMULA(clamp, 3, any, const V raised = select(a < b, b, a); return select(raised > c, c, raised);)

FORMULA(where, 3, any, return select(a == 0, c, b);)
FORMULA(eq, 2, any, return select(a == b, V(1), V(0));)
FORMULA(ne, 2, any, return select(a == b, V(0), V(1));)
FORMULA(lt, 2, any, return select(a < b, V(1), V(0));)
FORMULA(le, 2, any, return select(a <= b, V(1), V(0));)
FORMULA(gt, 2, any, return lt(b, a);)
FORMULA(ge, 2, any, return le(b, a);)
FORMULA(logical_not, 1, any, return eq(a, V(0));)
FORMULA(logical_and, 2, any, return select((a == 0) | (b == 0), V(0), V(1));)
FORMULA(logical_or, 2, any, return select((a == 0) & (b == 0), V(0), V(1));)
FORMULA(isnan, 1, any, return ne(a, a);)
FORMULA(isinf, 1, real, return eq(abs(a), V(kInfinity));)

FORMULA(sqrt, 1, real, return a.sqrt();)
FORMULA(rsqrt, 1, real, return 1 / sqrt(a);)
FORMULA(exp, 1, real, return a.exp();)
FORMULA(expm1, 1, real, return a.expm1();)
FORMULA(log, 1, real, return a.log();)
FORMULA(log1p, 1, real, return a.log1p();)
FORMULA(log2, 1, real, return a.log2();)
FORMULA(log10, 1, real, return a.log10();)
FORMULA(pow, 2, any, return a.pow(b);)
FORMULA(sin, 1, real, return a.sin();)
FORMULA(cos, 1, real, return a.cos();)
FORMULA(atan2, 2, real, return a.atan2(b);)
FORMULA(tanh, 1, real, return a.tanh();)
FORMULA(tan, 1, real, return sin(a) / cos(a);)
FORMULA(atan, 1, real, return atan2(a, V(1));)
FORMULA(asin, 1, real, return atan2(a, sqrt((1 - a) * (1 + a)));)
FORMULA(acos, 1, real, return atan2(sqrt((1 - a) * (1 + a)), a);)
// exp(a) in two factors, since it overflows before half of it does.
FORMULA(cosh, 1, real, const V root = exp(abs(a) * 0.5); return 0.5 * root * root + 0.5 / root / root;)
FORMULA(sinh, 1, real, return cosh(a) * tanh(a);)
FORMULA(atanh, 1, real, const V size = 0.5 * log1p(2 * abs(a) / (1 - abs(a)));
  return select(a < 0, -size, select(a == 0, a, size));)
FORMULA(logaddexp, 2, real, return maximum(a, b) + log1p(exp(select(a == b, V(0), -abs(a - b))));)
FORMULA(erf, 1, real, return a.erf();)
FORMULA(scaled_exp, 3, real, return select(c == 0, V(0), exp(a - b) * c);)

FORMULA(relu, 1, any, return select(a < 0, V(0), a);)
FORMULA(leaky_relu, 2, real, return select(a > 0, a, a * b);)
FORMULA(elu, 2, real, return select(a > 0, a, expm1(a) * b);)
FORMULA(sigmoid, 1, real, return 1 / (1 + exp(-a));)
FORMULA(silu, 1, real, return select(a < -1000, V(0), a) / (1 + exp(-a));)
FORMULA(softplus, 3, real,
  const V x = a * b;
  return select(x > c, a, (relu(x) + log1p(exp(-abs(x)))) / b);)
FORMULA(log_sigmoid, 1, real, return minimum(a, V(0)) - log1p(exp(-abs(a)));)
FORMULA(hardsigmoid, 1, real, return clamp(a + 3, V(0), V(6)) * (1.0 / 6);)
FORMULA(hardswish, 1, real, return select(a < -3, V(0), a) * hardsigmoid(a);)
// tanh(softplus(a)) is n / (n + 2).
FORMULA(mish, 1, real, const V e = exp(minimum(a, V(20))); const V n = e * (e + 2);
  return select(a < -1000, V(0), a) * (n / (n + 2));)
FORMULA(gelu, 1, real, return select(a < -1000, V(0), a) * 0.5 * (1 + erf(a * kSqrtHalf));)
// (1 + tanh(u)) / 2 is sigmoid(2u), which costs less and keeps its precision in the left tail.
FORMULA(gelu_tanh, 1, real,
  return select(a < -1000, V(0), a) / (1 + exp(a * (-kGeluLinear - kGeluCubic * a * a)));)

// One-pass gradients: a is the output's gradient, b the output (relu, tanh, sigmoid) or the input.
FORMULA(relu_backward, 2, real, return select(b <= 0, V(0), a);)
FORMULA(tanh_backward, 2, real, return a * (1 - b * b);)
FORMULA(sigmoid_backward, 2, real, return a * b * (1 - b);)
FORMULA(leaky_relu_backward, 3, real, return select(b > 0, a, a * c);)
// c and d are the bounds.
FORMULA(clamp_backward, 4, real, return select((b <= c) | (d <= b), V(0), a);)
FORMULA(hardswish_backward, 2, real, return select(b <= -3, V(0), select(b < 3, a * (b / 3 + 0.5), a));)
FORMULA(mish_backward, 2, real, const V e = exp(minimum(b, V(20))); const V n = e * (e + 2);
  return a * (n + select(abs(b) > 1000, V(0), b) * (4 * e * (e + 1) / (n + 2))) / (n + 2);)
FORMULA(silu_backward, 2, real,
  const V s = sigmoid(b);
  return a * s * (1 + select(abs(b) > 1000, V(0), b) * (1 - s));)
FORMULA(gelu_backward, 2, real, const V x = select(abs(b) > 1000, V(0), b);
  return a * (0.5 * (1 + erf(b * kSqrtHalf)) + x * exp(x * x * -0.5) * kNormalDensity);)
FORMULA(gelu_tanh_backward, 2, real, const V x = select(abs(b) > 1000, V(0), b);
  const V s = sigmoid(b * (kGeluLinear + kGeluCubic * b * b));
  return a * (s + s * (1 - s) * x * (kGeluLinear + 3 * kGeluCubic * x * x));)
// -a * b / c^2, from whichever of a / c and b / c are in range.
FORMULA(divisor_backward, 3, real, const V x = a / c; const V y = b / c;
  constexpr auto kLeast = std::numeric_limits<typename V::Element>::min();
  const V from_one = select((abs(x) == kInfinity) | ((abs(x) < kLeast) & (abs(y) < kInfinity)),
                            y * a, x * b) / c;
  return -select((abs(x) < kLeast) | (abs(y) < kLeast) | (abs(x * y) == kInfinity),
                 from_one, x * y);)
// a: the probabilities' gradient; b: the probabilities; c: the sum of a * b; d: a scale.
FORMULA(softmax_backward, 4, real, return (a - c) * b * d;)

// a: the logarithms' gradient; b: the logarithms; c: the sum of a.
FORMULA(log_softmax_backward, 3, real, return a - exp(b) * c;)
// For b * c, where c is a result of sigmoid or tanh: the gradient of that function's input.
FORMULA(gate_backward, 3, real, return sigmoid_backward(a * b, c);)
FORMULA(gated_tanh_backward, 3, real, return tanh_backward(a * b, c);)
// clang-format on
