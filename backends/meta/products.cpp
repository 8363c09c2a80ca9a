// What the kernels that multiply matrices would do.
#include <shardgrad/backends/gpu.h>

#include "backends/api/dtypes.h"
#include "backends/api/gpu_kernels.h"
#include "backends/api/workspace.h"
#include "backends/meta/meta_backend.h"
#include "backends/meta/tally.h"

namespace shardgrad::detail {
namespace {

using Kind = KernelWork::Kind;

double real(int64_t count) { return static_cast<double>(count); }

// How many keys a query sees, on average.
double visible_keys(const Attention& attention) {
  const double queries = real(attention.q.shape[2]), keys = real(attention.k.shape[2]);
  if (!attention.first_query) return keys;
  // The sum of min(i, keys) for i from 1 to `last`.
  const auto sum_to = [&](double last) {
    const double rising = std::clamp(last, 0.0, keys);
    return rising * (rising + 1) / 2 + std::max(last - keys, 0.0) * keys;
  };
  const auto up_to_each = [&](int64_t first) {
    return sum_to(real(first) + queries) - sum_to(real(first));
  };
  const int64_t first = *attention.first_query;
  return (up_to_each(first) - (attention.window > 0 ? up_to_each(first - attention.window) : 0)) /
         queries;
}

// Forward has two products for each score. Backward repeats one, and has four more.
void attend_with(const Attention& attention, std::span<const Strided* const> grads) {
  const Shape& q = attention.q.shape;
  const int64_t keys = attention.k.shape[2], value_depth = attention.v.shape[3];
  if (attention.out.numel() == 0 || attention.v.numel() == 0) return;
  const Simulation::Target& target = Simulation::current()->target;
  const bool backward = !grads.empty();
  const double depth = real(backward ? 3 * q[3] + 2 * value_depth : q[3] + value_depth);
  const double rows = real(q[0] * q[1] * q[2]), visible = visible_keys(attention);

  // A block of queries works on every key that any of them sees.
  const int64_t widest =
      attention.window > 0 ? std::min(keys, attention.window + kCpuBlockQueries) : keys;
  const Shape block = target.is_gpu ? gpu_score_block(attention)
                                    : Shape{std::min(q[2], kCpuBlockQueries), round_up(widest, 16)};
  const double edges = !attention.first_query ? 0 : attention.window > 0 ? 2 : 1;
  const double worked = std::min(real(keys), visible + edges * real(block[-2] - 1) / 2);
  Tally tally(Kind::attention, attention.q, static_cast<int64_t>(rows * worked) + 1);
  tally.work.flops = 2 * rows * visible * depth;
  tally.work.products = {attention.q.dtype, q[0] * q[1], q[2], value_depth,
                         worked * depth / real(value_depth)};
  tally.computes(kSoftmaxOperations * (backward ? 1.5 : 1));
  if (attention.keep.probability < 1) tally.computes(kPhiloxOperations * (backward ? 2 : 1));

  const Staged queries = widened_input(attention.q);
  tally.reads(*queries).reads(attention.k).reads(attention.v).reads(attention.mask);
  SmallVector<Staged, 4> staged;
  if (backward) {
    for (const Strided* grad : grads.first(3)) staged.push_back(widened_output(*grad));
    for (const Staged& grad : staged) tally.writes(*grad);
    tally.reads(*staged.emplace_back(widened_input(*grads[3])));
  } else {
    tally.writes(*staged.emplace_back(widened_output(attention.out)));
  }

  const int64_t wide = element_size(compute_type(attention.q.dtype)), passes = backward ? 2 : 1;
  int64_t workspace =
      passes * numel(block) * wide * Simulation::current()->threads_of(*attention.q.device);
  double spilled = 0;  // The bytes of each score that are written, and read again.
  if (target.is_gpu) {
    const bool keeps_scores = backward && gpu_deterministic();
    const auto slice = keeps_scores ? deterministic_slice(attention) : AttentionSlice{};
    if (suits_cudnn(attention) && slice) {
      workspace = keeps_scores ? 2 * slice->scores : backward ? attention.q.numel() * wide : 0;
      spilled = keeps_scores ? 2 : 0;
    } else {
      spilled = real(passes * (wide + element_size(attention.q.dtype)));
      workspace = static_cast<int64_t>(spilled) * numel(block);
      tally.work.launches = 3 * passes * ceil_div(q[2], block[-2]);
    }
  }
  const Scratch scores(*attention.q.device, DType::uint8, {workspace});
  tally.moves(*scores, spilled * rows * worked, true)
      .moves(*scores, spilled * rows * worked, false);
  tally.run();
  for (size_t i = 0; i < std::min<size_t>(staged.size(), 3); ++i) staged[i].write_back();
}

}  // namespace

void MetaBackend::gemm(Array out, Array a, Array b, const Strided* addend) {
  if (!is_simulated(out) || out.numel() == 0) return;
  const Staged result = addend == &out ? widened_input(out) : widened_output(out);
  const bool has_bias = addend != nullptr && addend != &out;
  const GemmNeeds needs =
      Simulation::current()->target.is_gpu ? GemmNeeds{} : cpu_gemm_needs(out, a, b, has_bias);
  const Staged left = widened_input(needs.transposes ? b : a);
  const Scratch sums(*out.device, DType::uint8, {needs.bytes});
  const int64_t m = out.shape[-2], n = out.shape[-1];
  Tally tally(Kind::product, out, out.numel());
  tally.work.products = {a.dtype, out.numel() / (m * n), m, n, real(a.shape[-1])};
  tally.work.flops = 2 * real(out.numel()) * real(a.shape[-1]);
  tally.reads(*left).reads(needs.transposes ? a : b);
  tally.reads(addend == &out ? &*result : addend).writes(*result).run();
  result.write_back();
}

// A few times the cube of a matrix's side, by vectors.
void MetaBackend::factorize(Factorization /*kind*/, std::span<const Strided> outputs,
                            std::span<const Strided> inputs) {
  if (!is_simulated(outputs[0])) return;
  const Strided& a = inputs[0];
  Tally tally(Kind::other, outputs[0], a.numel());
  tally.reads(a).writes(outputs[0]).computes(4 * real(std::min(a.shape[1], a.shape[2]))).run();
}

void MetaBackend::convolve(const Convolution& convolution) {
  using Result = Convolution::Result;
  const auto& [result, x, weight, y, bias, window, groups] = convolution;
  if (!is_simulated(y) || x.numel() == 0 || weight.numel() == 0 || y.numel() == 0) return;
  const int64_t pixels = y.numel() / y.shape[1], taps = weight.shape[2] * weight.shape[3];
  const int64_t channels = weight.shape[1], filters = weight.shape[0] / groups;

  Tally tally(Kind::convolution, y, y.numel());
  KernelWork::Products& products = tally.work.products;
  if (result == Result::y) products = {x.dtype, groups, pixels, filters, real(channels * taps)};
  if (result == Result::x) products = {x.dtype, groups, pixels, channels, real(filters * taps)};
  if (result == Result::weight)
    products = {x.dtype, groups, channels * taps, filters, real(pixels)};
  if (channels == 1 && filters == 1) std::swap(products.count, products.n);  // Depthwise.
  tally.work.flops = 2 * real(y.numel()) * real(channels * taps);

  const Strided& out = result == Result::x ? x : result == Result::y ? y : weight;
  for (const Strided* array : {&x, &weight, &y}) {
    array == &out ? tally.writes(array) : tally.reads(array);
  }
  ConvolutionNeeds needs{0, false};
  if (simulates_cpu()) {
    // For each element of the three arrays: to pack it, and for Winograd to transform it too.
    constexpr double kPacking = 6, kTransforming = 30;
    needs = cpu_convolution_needs(convolution, Simulation::current()->threads_of(*y.device));
    if (needs.by_winograd) products.k *= 4.0 / 9;
    tally.work.vector_operations = (needs.by_winograd ? kTransforming : kPacking) *
                                   real(x.numel() + y.numel() + weight.numel());
  }
  // Most of it is a padded copy of the images.
  const Scratch workspace(*y.device, DType::uint8, {needs.bytes});
  tally.writes(*workspace).reads(*workspace).run();
}

void MetaBackend::attend(const Attention& attention) {
  if (is_simulated(attention.q)) attend_with(attention, {});
}

void MetaBackend::attend_backward(Array q_grad, Array k_grad, Array v_grad,
                                  const Attention& attention, Array out_grad) {
  if (!is_simulated(attention.q)) return;
  attend_with(attention, std::array{&q_grad, &k_grad, &v_grad, &out_grad});
}

}  // namespace shardgrad::detail
