// Our side of sweep.py: times each row of the file that it is given, and prints a line of JSON.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <sstream>

#include "common/resnet.h"

using namespace examples;

namespace {

using Arguments = std::vector<int64_t>;

// The same numbers as peers/torch_sweep.py makes: from -1 to 1, or integers below `high`.
Tensor pattern(const Shape& shape, int64_t salt, int64_t high = 0) {
  constexpr int64_t kPrime = 1000003;
  const Tensor i = arange(zeros(shape, {.dtype = DType::boolean}).numel()) + salt * 1009;
  const Tensor mixed =
      reshape(remainder(remainder(i * i, kPrime) * 7919 + i * 104729, kPrime), shape);
  return high > 0 ? remainder(mixed, high) : mixed.to(DType::float64) * 2 / kPrime - 1;
}

Arguments read_list(std::istream& words) {
  size_t count = 0;
  words >> count;
  Arguments list(count);
  for (int64_t& value : list) words >> value;
  return list;
}

// Its dtype, `high`, its shape, and the order of its dimensions in memory.
Tensor read_input(std::istream& words, int64_t salt) {
  const std::map<std::string, DType> dtypes{{"float32", DType::float32},
                                            {"float64", DType::float64},
                                            {"int64", DType::int64},
                                            {"uint8", DType::uint8},
                                            {"bool", DType::boolean}};
  std::string dtype;
  int64_t high = 0;
  words >> dtype >> high;
  const Tensor values = pattern(read_list(words), salt, high).to(dtypes.at(dtype));
  const Arguments order = read_list(words);
  Arguments back(order.size());
  for (size_t i = 0; i < order.size(); ++i) back[order[i]] = static_cast<int64_t>(i);
  return permute(permute(values, order).clone(), back).detach();
}

ConvOptions conv_options(const Arguments& a) {
  return {.stride = a[0], .padding = a[1], .dilation = a[2], .groups = a[3]};
}

Tensor sum_of_slices(const Tensor& x) {
  Tensor total = x(Slice{}, 0);
  for (int64_t i = 1; i < x.size(1); ++i) total = total + x(Slice{}, i);
  return total;
}

Tensor resized(const Tensor& x, const Arguments& a) {
  return interpolate(x, {a[0], a[1]},
                     {.mode = static_cast<Interpolation>(a[2]), .antialias = a[3] != 0});
}

using Operation = Tensor (*)(const Tensors& x, const Arguments& a);
#define OP(name, ...)                                                                            \
  {#name, []([[maybe_unused]] const Tensors& x, [[maybe_unused]] const Arguments& a) -> Tensor { \
     return __VA_ARGS__;                                                                         \
   }}
#define UNARY(name) OP(name, name(x[0]))

Operation op_named(const std::string& name) {
  static const std::map<std::string, Operation> ops{
      OP(conv1d, conv1d(x[0], x[1], x[2], conv_options(a))),
      OP(conv2d, conv2d(x[0], x[1], x[2], conv_options(a))),
      OP(conv3d, conv3d(x[0], x[1], x[2], conv_options(a))),
      OP(conv_transpose2d, conv_transpose2d(x[0], x[1], x[2], conv_options(a))),
      OP(max_pool1d, max_pool1d(x[0], a[0], {.stride = a[1], .padding = a[2]})),
      OP(max_pool2d, max_pool2d(x[0], a[0], {.stride = a[1], .padding = a[2]})),
      OP(avg_pool2d, avg_pool2d(x[0], a[0], {.stride = a[1], .padding = a[2]})),
      OP(adaptive_avg_pool2d, adaptive_avg_pool2d(x[0], a[0])),
      OP(batch_norm, batch_norm(x[0], {}, {}, x[1], x[2], true)),
      OP(frozen_batch_norm, batch_norm(x[0], x[2].detach(), abs(x[1].detach()), x[1], x[2])),
      OP(group_norm, group_norm(x[0], a[0], x[1], x[2])),
      OP(instance_norm, instance_norm(x[0], x[1], x[2])),
      OP(layer_norm, layer_norm(x[0], x[1].shape(), x[1], x[2])),
      OP(rms_norm, rms_norm(x[0], x[1].shape(), x[1])),
      OP(softmax, softmax(x[0], a[0])),
      OP(log_softmax, log_softmax(x[0], a[0])),
      OP(argmax, argmax(x[0], a[0])),
      OP(max_along, max_along(x[0], a[0]).values),
      OP(cross_entropy, cross_entropy(x[0], x[1])),
      OP(interpolate, resized(x[0], a)),
      OP(pad_reflect, pad(x[0], a, Padding::reflect)),
      OP(pixel_shuffle, pixel_shuffle(x[0], a[0])),
      OP(cat, cat(x, a[0])),
      UNARY(exp),
      UNARY(tanh),
      UNARY(sin),
      UNARY(sigmoid),
      UNARY(gelu),
      UNARY(atan),
      UNARY(relu6),
      UNARY(hardswish),
      UNARY(mish),
      UNARY(leaky_relu),
      OP(log, log(abs(x[0]))),
      OP(pow, pow(abs(x[0]), 2.2)),
      OP(add, x[0] + x[1]),
      OP(mul, x[0] * x[1]),
      OP(sum, sum(x[0], a)),
      OP(norm, vector_norm(x[0], 2, a)),
      OP(normalize, normalize(x[0], a[0])),
      OP(cross, linalg::cross(x[0], x[1])),
      OP(cumsum, cumsum(x[0], a[0])),
      OP(matmul, matmul(x[0], x[1])),
      OP(gather, gather(x[0], a[0], x[1])),
      OP(index_select, index_select(x[0], a[0], x[1])),
      OP(index_add, index_add(x[0], a[0], x[1], x[2])),
      OP(take_at, x[0](x[1])),
      OP(topk, topk(x[0], a[0], a[1]).values),
      OP(sort, sort(x[0], a[0]).values),
      OP(multinomial, multinomial(abs(x[0]), a[0], a[1] != 0)),
      OP(randn, randn_like(x[0])),
      OP(from_bytes, (permute(x[0], {0, 3, 1, 2}).to(DType::float32) / 255).contiguous()),
      OP(standardize_bytes, (x[0].to(DType::float32) - x[1]) * x[2]),
      OP(slices, sum_of_slices(x[0])),
  };
  return ops.at(name);
}

using Function = std::function<Tensor(const Tensors&)>;

// Adds the module's parameters to the inputs, after giving them values that both sides can make.
template <class M, class Call>
Function of_module(M made, Tensors& inputs, const Call& call) {
  const auto module = std::make_shared<M>(std::move(made));
  for (const Tensor& parameter : module->parameters()) {
    const double fan = static_cast<double>(parameter.numel()) / parameter.size(0);
    parameter.detach().copy_(pattern(parameter.shape(), parameter.numel() % 97) / std::sqrt(fan));
    inputs.push_back(parameter);
  }
  return [module, call](const Tensors& x) { return call(*module, x[0]); };
}

Function function_of(const std::string& op, const Arguments& a, Tensors& inputs, bool trains) {
  const auto outputs = [](const auto& layer, const Tensor& x) { return layer(x).output; };
  if (op == "lstm") return of_module(nn::LSTM(a[0], a[1], {.layers = a[2]}), inputs, outputs);
  if (op == "gru") return of_module(nn::GRU(a[0], a[1], {.layers = a[2]}), inputs, outputs);
  if (op == "resnet18") {
    ResNet model;
    model.train(trains);
    return of_module(std::move(model), inputs,
                     [](const ResNet& net, const Tensor& x) { return net(x); });
  }
  if (op.starts_with("conv+")) {
    return [a, rest = op_named(op.substr(5))](const Tensors& x) {
      Tensors operands{conv2d(x[0], x.back())};
      operands.insert(operands.end(), x.begin() + 1, x.end() - 1);
      return rest(operands, a);
    };
  }
  return [a, run = op_named(op)](const Tensors& x) { return run(x, a); };
}

// The least time of a call, in milliseconds, over at least three.
double time_of(const std::function<void()>& call, double seconds) {
  using Clock = std::chrono::steady_clock;
  std::chrono::duration<double> least(1e9);
  std::chrono::duration<double> total(0);
  for (int calls = 0; calls < 3 || total.count() < seconds; ++calls) {
    const Clock::time_point start = Clock::now();
    call();
    const std::chrono::duration<double> taken = Clock::now() - start;
    least = std::min(least, taken);
    total += taken;
  }
  return 1e3 * least.count();
}

// A row is its op, whether it has a backward, how many inputs need no gradient, its arguments and
// its inputs.
void run_row(const std::string& line, double seconds) {
  std::istringstream words(line);
  std::string op;
  bool trains = false;
  size_t constants = 0, count = 0;
  words >> op >> trains >> constants;
  const Arguments arguments = read_list(words);
  Tensors inputs;
  for (words >> count; inputs.size() < count;)
    inputs.push_back(read_input(words, std::ssize(inputs)));
  const Function function = function_of(op, arguments, inputs, trains);
  Tensors leaves;
  for (Tensor& input : std::span(inputs).subspan(constants)) {
    if (is_floating_point(input.dtype())) input.set_requires_grad(trains);
    if (input.requires_grad()) leaves.push_back(input);
  }
  Tensor weights;
  if (trains) {
    const Tensor output = function(inputs).detach();
    weights =
        output * 0 + pattern(output.shape(), 99).to(output.dtype());  // It lies as the output does.
  }
  const auto call = [&] {
    const Tensor output = function(inputs);
    return trains ? grad({output}, leaves, {weights}) : Tensors{output};
  };
  double checksum = 0;
  for (const Tensor& result : call())
    checksum += sum(abs(result.to(DType::float64))).item<double>();
  std::printf("{\"ms\": %.6g, \"checksum\": %.12g}\n", time_of(call, seconds), checksum);
  std::fflush(stdout);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw ValueError("usage: sweep ROWS SECONDS THREADS; benchmarks/sweep.py runs it");
  set_num_threads(std::stoi(argv[3]));
  std::ifstream rows(argv[1]);
  for (std::string line; std::getline(rows, line);) run_row(line, std::stod(argv[2]));
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
