// reduce and find_first. A long reduction is cut into parts, whose results a second launch
// combines, so there are no atomics, and every run gives the same bits.
#include "backends/api/reduction.h"
#include "backends/cuda/common_case.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/evaluator.h"
#include "backends/cuda/gemm.h"

namespace shardgrad::detail::cuda {
namespace {

constexpr int64_t kEnoughThreads = int64_t{1} << 17;
// Steps for one thread: enough to be worth a partial result, and few enough to keep a sum's digits.
constexpr int64_t kFewestSteps = 16, kMostSteps = 512;

// A team has one place of `kept`, and one of `parts` interleaved shares of `folded`.
struct Folding {
  Walk kept, folded;
  int64_t parts, part_stride;
  int team;
  bool by_columns;  // Whether packs run along the outputs, rather than along what is combined.
  Padding<3> padding{};

  [[nodiscard]] __host__ __device__ int64_t tasks() const { return kept.count() * parts; }
};

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    reduce_packs(Array out, Combine combine, Evaluator<T> evaluate, Folding plan) {
  const Team team(plan.team, plan.tasks());
  int64_t part = team.task;
  const Walk::Place output = plan.kept.place(take_digit(part, plan.kept.count()));
  Pack<T> totals = pack_of(identity_of<T>(combine));
  for (int64_t step = part * team.size + team.member; team.active && step < plan.folded.count();
       step += plan.parts * team.size) {
    Walk::Place input = plan.folded.place(step);
    for (size_t a = 0; a < Loop::kMaxArrays; ++a) input.offsets[a] += output.offsets[a];
    const int count = plan.by_columns ? output.count : input.count;
    const Pack<T> values =
        evaluate(input.offsets, plan.by_columns ? plan.kept : plan.folded, count);
    for_each_lane<T>([&](int i) {
      if (i < count) totals[i] = combined(combine, totals[i], values[i]);
    });
  }
  if (!plan.by_columns) {
    for_each_lane<T, 1>([&](int i) { totals[0] = combined(combine, totals[0], totals[i]); });
    totals[0] = team.combine(combine, totals[0]);
  }
  if (!team.active || team.member != 0) return;
  out.store<T>(Run{output.offsets[0] + part * plan.part_stride, plan.kept.step(0), output.count},
               totals);
}

// The walks are over the output, the input, what is wanted, and the numbering.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    find_lowest(Array out, Array in, Array wanted, int64_t first, Folding plan) {
  const Team team(plan.team, plan.tasks());
  int64_t part = team.task;
  const Loop::Offsets output = plan.kept.offsets(take_digit(part, plan.kept.count()));
  const T target = wanted.load<T>(output[2]);
  int64_t lowest = INT64_MAX;
  for (int64_t step = part * team.size + team.member; team.active && step < plan.folded.count();
       step += plan.parts * team.size) {
    const Loop::Offsets input = plan.folded.offsets(step);
    const Lane<T> value = in.load<T>(output[1] + input[1]);
    const int64_t number = first + output[3] + input[3];
    if ((value == target || value.is_nan()) && number < lowest) lowest = number;
  }
  lowest = team.combine(Combine::min, lowest);
  if (team.active && team.member == 0) out.store(output[0] + part * plan.part_stride, lowest);
}

Folding plan_folding(const Shape& shape, const Loop::Arrays& arrays, size_t leader, int width,
                     int64_t parts = 0) {
  const auto [kept, folded] = split_walk(shape, arrays, leader);
  const int64_t across = std::abs(kept.inner().strides[leader]);
  const bool by_columns =
      folded.count() == 1 ||
      (kept.count() > 1 && across != 0 && across < std::abs(folded.inner().strides[leader]));
  Folding plan{Walk(kept, by_columns ? width : 1),
               Walk(folded, by_columns ? 1 : width),
               parts,
               arrays[0]->numel(),
               1,
               by_columns};
  if (!by_columns) plan.team = Team::size_for(plan.folded.count());
  if (parts > 0) return plan;
  const int64_t steps = ceil_div(plan.folded.count(), plan.team);
  plan.parts = std::clamp(ceil_div(kEnoughThreads, plan.kept.count() * plan.team),
                          ceil_div(steps, kMostSteps), ceil_div(steps, kFewestSteps));
  return plan;
}

// Has `fold(results, plan)` fill the output, which is arrays[0], or else the parts' results.
void fold_in_parts(const Shape& shape, Loop::Arrays arrays, size_t leader, int width,
                   Combine combine, DType compute,
                   FunctionRef<void(const Strided&, const Folding&)> fold) {
  const Strided& out = *arrays[0];
  const Folding plan = plan_folding(shape, arrays, leader, width);
  if (plan.parts == 1) return fold(out, plan);
  const Scratch parts(*out.device, compute, concat({plan.parts}, out.shape));
  const Strided first = parts->sliced(0, 0, 1).viewed(out.shape);
  arrays[0] = &first;
  fold(first, plan_folding(shape, arrays, leader, width, plan.parts));
  out.backend().reduce(out.broadcast_to(concat({1}, out.shape)), combine,
                       {Formula::identity, compute, {*parts}}, parts->shape);
}

// False, with nothing done, unless the sum is of the aligned rows of a matrix.
bool sum_as_rows(const Strided& out, const Strided& in, const Shape& shape) {
  const auto [kept, folded] = split_walk(shape, {&out, &in}, 1);
  if (kept.dims().size() > 1 || folded.dims().size() > 1) return false;
  const Loop::Dim& columns = kept.inner();
  const Loop::Dim& rows = folded.inner();
  const Strided sums{out.device, out.data, out.dtype, {columns.size}, {columns.strides[0]}};
  const Strided matrix{in.device,
                       in.data,
                       in.dtype,
                       {rows.size, columns.size},
                       {rows.strides[1], columns.strides[1]}};
  return sum_rows_in_last_product(sums, matrix) || sum_aligned_rows(sums, matrix);
}

}  // namespace

void CudaBackend::reduce(const Strided& out, Combine combine, const Expression& expression,
                         const Shape& shape) {
  if (numel(shape) == 0) return fill(out, empty_result(combine, out.dtype));
  const Loop::Arrays arrays = arrays_of(out, expression);
  const DType compute =
      needs_float64_range(out, combine, expression) ? DType::float64 : expression.compute;
  if (combine == Combine::sum && expression.formula == Formula::identity &&
      compute == DType::float32 && arrays[1] != nullptr && sum_as_rows(out, *arrays[1], shape)) {
    return;
  }
  with_compute_type(compute, [&]<class T>(T) {
    const Evaluator<T> evaluator(expression, Context::of(out));
    fold_in_parts(shape, arrays, leader_of(arrays), kPackSize<T>, combine, dtype_of<T>(),
                  [&](const Strided& results, const Folding& plan) {
                    run_threads(out, plan.tasks() * plan.team, reduce_packs<T>, results, combine,
                                evaluator, plan);
                  });
  });
}

void CudaBackend::find_first(const Strided& out, const Strided& in, const Strided& wanted,
                             const GlobalIndex& index) {
  if (in.numel() == 0) return fill(out, INT64_MAX);
  const Strided numbering{.shape = in.shape, .strides = index.strides};
  with_compute_type(in.dtype, [&]<class T>(T) {
    fold_in_parts(in.shape, {&out, &in, &wanted, &numbering}, 1, 1, Combine::min, DType::int64,
                  [&](const Strided& results, const Folding& plan) {
                    run_threads(out, plan.tasks() * plan.team, find_lowest<T>, results, in, wanted,
                                index.first, plan);
                  });
  });
}

}  // namespace shardgrad::detail::cuda
