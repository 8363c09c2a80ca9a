// map and iota.
#include "backends/cuda/common_case.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/evaluator.h"

namespace shardgrad::detail::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    map_packs(Array out, Evaluator<T> evaluate, Walk walk) {
  if (thread_number() >= walk.count()) return;
  const Walk::Place place = walk.place(thread_number());
  out.store<T>(walk.run(place, 0), evaluate(place.offsets, walk, place.count));
}

template <class T>
__global__ void count_up(Array out, int64_t length, int64_t stride, T start, T step,
                         int64_t first) {
  const int64_t i = thread_number();
  if (i < length) out.store(i * stride, (start + Lane<T>(step) * (first + i)).value);
}

}  // namespace

void CudaBackend::map(const Strided& out, const Expression& expression) {
  if (out.numel() == 0) return;
  for (size_t i = 0; i < arity(expression.formula); ++i) {
    // Collectives without NCCL combine arrays from several GPUs.
    const Strided* array = expression.terms[i].array;
    if (array == nullptr || array->device == out.device) continue;
    const Scratch here(*out.device, array->dtype, array->shape);
    copy(*here, *array);
    Expression local = expression;
    local.terms[i] = *here;
    return map(out, local);
  }
  const Loop loop(out.shape, arrays_of(out, expression), 0);
  if (map_aligned(out, expression, loop)) return;
  with_compute_type(expression.compute, [&]<class T>(T) {
    const Walk walk(loop, kPackSize<T>);
    run_threads(out, walk.count(), map_packs<T>, out, Evaluator<T>(expression, Context::of(out)),
                walk);
  });
}

void CudaBackend::iota(const Strided& out, Scalar start, Scalar step, int64_t first) {
  const auto count_as = [&]<class T>(T) {
    run_threads(out, out.shape[0], count_up<T>, out, out.shape[0], out.strides[0], start.as<T>(),
                step.as<T>(), first);
  };
  const bool real = start.dtype() == DType::float64 || step.dtype() == DType::float64;
  return real ? count_as(double{}) : count_as(int64_t{});
}

}  // namespace shardgrad::detail::cuda
