// What the kernels that visit each element a few times would do.
#include <cmath>

#include "backends/api/dtypes.h"
#include "backends/api/fusion.h"
#include "backends/api/workspace.h"
#include "backends/meta/meta_backend.h"
#include "backends/meta/tally.h"

namespace shardgrad::detail {
namespace {

using Kind = KernelWork::Kind;

// For each element.
constexpr double kNormOperations = 12, kNormBackwardOperations = 24, kAdamOperations = 24;
constexpr double kTransposeOperations = 8, kPoolingOperations = 12, kSumOperations = 6;

Tally& evaluates(Tally&& tally, const Expression& expression) {
  for (const Term& term : std::span(expression.terms).first(arity(expression.formula))) {
    tally.reads(term.array);
  }
  return tally.computes(operations_of(expression.formula));
}

// The dimension along which neighbours in memory lie, counted from the end. 0 if there is none.
int64_t inner_dim(const Strided& array) {
  for (int64_t dim = -1; dim >= -array.rank(); --dim) {
    if (array.shape[dim] > 1 && array.strides[dim] == 1) return dim;
  }
  return 0;
}

// Whether each element has an index of its own, so that no rows can move together.
bool moves_singly(const Strided& values, const Strided& index) {
  const int64_t dim = inner_dim(values);
  return dim == 0 || (-dim <= index.rank() && index.shape[dim] > 1 && index.strides[dim] != 0);
}

double bytes_of(int64_t elements, DType dtype) {
  return static_cast<double>(elements) * static_cast<double>(element_size(dtype));
}

void pool(const Strided& out, const Strided* places, const Strided& in, int64_t visits) {
  const Staged result = widened_output(out);
  Tally(Kind::pooling, out, visits)
      .reads(in)
      .writes(*result)
      .writes(places)
      .computes(kPoolingOperations)
      .run();
  result.write_back();
}

}  // namespace

void MetaBackend::copy(Array out, Array in) {
  if (!is_simulated(out)) return;
  const bool turns = inner_dim(in) != 0 && inner_dim(in) != inner_dim(out);
  Tally(Kind::copy, out, out.numel())
      .reads(in)
      .writes(out)
      .computes(turns ? kTransposeOperations : 1)
      .run();
}

void MetaBackend::map(Array out, const Expression& expression) {
  if (!is_simulated(out)) return;
  evaluates({Kind::elementwise, out, out.numel()}, expression).writes(out).run();
}

void MetaBackend::iota(Array out, Scalar /*start*/, Scalar /*step*/, int64_t /*first*/) {
  if (is_simulated(out)) Tally(Kind::elementwise, out, out.numel()).writes(out).computes(2).run();
}

void MetaBackend::random(Array out, const Distribution& distribution,
                         const GlobalIndex& /*index*/) {
  if (!is_simulated(out)) return;
  Tally tally(Kind::random, out, out.numel());
  if (distribution.kind == Distribution::Kind::normal) {
    tally.computes(operations_of(Formula::log) + operations_of(Formula::cos));
  }
  tally.writes(out).computes(kPhiloxOperations).run();
}

void MetaBackend::reduce(Array out, Combine /*combine*/, const Expression& expression,
                         const Shape& shape) {
  if (!is_simulated(out)) return;
  evaluates({Kind::reduction, out, numel(shape)}, expression)
      .writes(out)
      .computes(kSumOperations)
      .run();
}

void MetaBackend::find_first(Array out, Array in, Array /*wanted*/, const GlobalIndex& /*index*/) {
  if (!is_simulated(out)) return;
  Tally(Kind::reduction, out, in.numel()).reads(in).writes(out).computes(3).run();
}

void MetaBackend::scan(Array out, Array in, Combine /*combine*/) {
  if (!is_simulated(out)) return;
  const Staged result = widened_output(out), values = widened_input(in);
  Tally(Kind::reduction, out, in.numel()).reads(*values).writes(*result).computes_singly(1).run();
  result.write_back();
}

void MetaBackend::argsort(Array out, Array in, bool /*descending*/) {
  if (!is_simulated(out)) return;
  // A GPU sorts whole rows, by merging from one array of indices into another.
  const Shape spare = simulates_cpu() ? Shape{0} : in.shape;
  const Scratch merged(*out.device, DType::int64, spare);
  const Scratch whole(*out.device, DType::int64, out.shape == in.shape ? Shape{0} : spare);
  const Strided& sorted = simulates_cpu() ? out : in;
  const double rounds = sorted.rank() == 0 ? 1 : std::log2(sorted.shape[-1] + 1);
  Tally(Kind::other, out, in.numel()).reads(in).writes(out).computes_singly(rounds).run();
}

void MetaBackend::softmax(Array out, Array in, bool /*logarithm*/) {
  if (!is_simulated(out)) return;
  Tally(Kind::softmax, out, in.numel()).reads(in).writes(out).computes(kSoftmaxOperations).run();
}

void MetaBackend::resample(Array out, Array in, Array index, Array /*weights*/) {
  if (!is_simulated(out)) return;
  const Staged result = widened_output(out), values = widened_input(in);
  Tally(Kind::other, out, out.numel() * index.shape[-1])
      .reads(*values)
      .writes(*result)
      .computes(4)
      .run();
  result.write_back();
}

void MetaBackend::softmax_statistics(Array peak, Array sum, Array in) {
  if (!is_simulated(peak)) return;
  Tally tally(Kind::softmax, peak, in.numel());
  tally.reads(in).writes(peak).writes(sum).computes(kSoftmaxOperations).run();
}

void MetaBackend::gather(Array out, const IndexedTable& table, Array index) {
  if (!is_simulated(out)) return;
  Tally tally(Kind::lookup, out, out.numel());
  tally.reads(index).moves(table.first, bytes_of(out.numel(), table.first.dtype), false);
  tally.writes(out).computes_singly(moves_singly(out, index) ? 1 : 0).run();
}

void MetaBackend::scatter(const IndexedTable& table, Array index, Array in,
                          std::optional<Combine> combine) {
  if (!is_simulated(in)) return;
  const int64_t elements = numel(broadcast_shapes(table.first.shape, in.shape));
  Strided entries = table.first;
  entries.shape.push_back(table.held.stop - table.held.start);
  entries.strides.push_back(table.stride);
  // A CPU adds 16-bit terms in a float32 copy of the table. A GPU sorts the indices first.
  const Staged values = combine ? widened_input(in) : Staged(in);
  const Staged target = combine && elements > 0 ? widened_input(entries) : Staged(entries);
  const Scratch order(*in.device, DType::int64, {simulates_cpu() ? 0 : 3 * index.numel()});

  Tally tally(Kind::lookup, in, elements);
  // Single elements bring their neighbours in a line of the cache with them.
  const bool is_single = moves_singly(in, index);
  const int64_t touched =
      is_single ? std::min(16 * elements, entries.without_repeats().numel()) : elements;
  const double bytes = bytes_of(touched, target->dtype);
  if (combine) tally.moves(*target, bytes, false);
  tally.reads(index).reads(*values).moves(*target, bytes, true);
  tally.computes_singly(is_single ? 1 : 0).run();
  target.write_back();
}

void MetaBackend::max_pool(Array out, Array index, Array in, const Window& window) {
  if (is_simulated(out)) pool(out, &index, in, out.numel() * window.kernel[0] * window.kernel[1]);
}

void MetaBackend::average_pool(Array pooled, Array image, const std::optional<Window>& /*window*/,
                               bool backward) {
  if (!is_simulated(pooled)) return;
  pool(backward ? image : pooled, nullptr, backward ? pooled : image, image.numel());
}

void MetaBackend::normalize(Array out, const Strided* narrow, const Normalization& norm,
                            const Strided* /*bias*/, double /*eps*/) {
  if (!is_simulated(out)) return;
  const Staged x = widened_input(norm.x), y = widened_output(out);
  Tally tally(Kind::normalization, out, out.numel());
  tally.reads(*x).writes(*y).writes(narrow).computes(kNormOperations).run();
  y.write_back();
}

void MetaBackend::normalize_backward(Array x_grad, Array /*weight_grad*/, Array /*bias_grad*/,
                                     const Normalization& norm, Array out_grad) {
  if (!is_simulated(x_grad)) return;
  const Staged x = widened_input(norm.x), dy = widened_input(out_grad), dx = widened_output(x_grad);
  Tally tally(Kind::normalization, x_grad, x_grad.numel());
  tally.work.launches = 3;  // Two more add up the gradients of the weight and the bias.
  tally.reads(*x).reads(*dy).writes(*dx).computes(kNormBackwardOperations).run();
  dx.write_back();
}

void MetaBackend::adam(Array parameter, Array mean, Array variance, Array grad,
                       const Strided* narrow, const AdamStep& /*step*/) {
  if (!is_simulated(parameter)) return;
  Tally tally(Kind::optimizer, parameter, parameter.numel());
  if (!simulates_cpu()) tally.work.launches = 0;  // Dozens of tensors share one.
  tally.reads(grad).reads(parameter).reads(mean).reads(variance);
  tally.writes(parameter).writes(mean).writes(variance).writes(narrow);
  tally.computes(kAdamOperations).run();
}

// Only its arrays are known.
void MetaBackend::call_user(UserKernel /*kernel*/, std::span<const Strided> outputs,
                            std::span<const Strided> inputs) {
  if (!is_simulated(outputs[0])) return;
  Tally tally(Kind::other, outputs[0], 1);
  for (const Strided& in : inputs) tally.reads(in);
  for (const Strided& out : outputs) tally.writes(out);
  tally.run();
}

void MetaBackend::run_fused(const Fused& kernel) {
  using Line = Instruction::Kind;
  if (!is_simulated(kernel.arrays[0])) return;
  Tally tally(Kind::elementwise, kernel.arrays[0], numel(kernel.shape));
  KernelWork& work = tally.work;
  std::optional<Staged> left;
  std::optional<Scratch> parts;
  for (const Instruction& line : kernel.program) {
    const auto array = [&](size_t i) {
      return line.arrays[i] == Instruction::kNone ? nullptr : &kernel.arrays[line.arrays[i]];
    };
    if (line.kind == Line::load) tally.reads(array(0));
    if (line.kind == Line::store) tally.writes(array(0));
    if (line.kind == Line::formula) tally.computes(operations_of(line.formula));
    if (line.kind == Line::reduce)
      tally.writes(array(0)).computes(operations_of(line.formula) + kSumOperations);
    if (line.kind == Line::normalize || line.kind == Line::normalize_backward) {
      work.kind = Kind::normalization;
      tally.computes(line.kind == Line::normalize ? kNormOperations : kNormBackwardOperations);
    }
    if (line.kind == Line::product) {
      work.kind = Kind::product;
      work.products = {array(0)->dtype, 1, kernel.shape[0], kernel.shape[1],
                       static_cast<double>(array(0)->shape[1])};
      work.flops = 2 * static_cast<double>(work.elements) * work.products.k;
      tally.reads(*left.emplace(widened_input(*array(0)))).reads(array(1)).reads(array(2));
      Simulation& simulation = *Simulation::current();
      if (simulation.target.is_gpu) continue;
      LocalDevice& device = *array(0)->device;
      parts.emplace(device, DType::uint8,
                    Shape{cpu_fused_product_needs(kernel, simulation.threads_of(device))});
    }
  }
  tally.run();
}

}  // namespace shardgrad::detail
