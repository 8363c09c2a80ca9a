// Adam. Updates that follow each other with the same settings share one launch.
#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/threads.h"

namespace shardgrad::detail::cuda {
namespace {

// As many as fit in the 4 KiB of a kernel's arguments.
constexpr int kBatchSize = 48;

template <class T>
struct Factors {
  explicit Factors(const AdamStep& step)
      : shrink(1 - step.lr * step.decay),
        l2(step.l2),
        mean_rate(1 - step.beta1),
        beta2(step.beta2),
        variance_rate(1 - step.beta2),
        step_size(step.lr / (1 - std::pow(step.beta1, step.step))),
        root_correction(1 / std::sqrt(1 - std::pow(step.beta2, step.step))),
        eps(step.eps) {}
  bool operator==(const Factors&) const = default;

  T shrink, l2, mean_rate, beta2, variance_rate, step_size, root_correction, eps;
};

struct Operands {
  Operands() = default;
  explicit Operands(const Loop::Arrays& arrays)
      : parameter(*arrays[0]), mean(*arrays[1]), variance(*arrays[2]), grad(*arrays[3]) {
    for (size_t i = 0; i < 3; ++i) note_operand(arrays[i]->bytes());  // Read, and written too.
  }

  Floats parameter, mean, variance, grad;
};

// `run_of(i)` says where the pack lies in operand i.
template <class T, class RunOf>
__device__ void update(const Operands& arrays, const Factors<T>& by, const RunOf& run_of) {
  Pack<T> p = arrays.parameter.load<T>(run_of(0));
  Pack<T> m = arrays.mean.load<T>(run_of(1));
  Pack<T> v = arrays.variance.load<T>(run_of(2));
  const Pack<T> grad = arrays.grad.load<T>(run_of(3));
  for_each_lane<T>([&](int i) {
    p[i] *= by.shrink;
    const T g = by.l2 == 0 ? grad[i] : grad[i] + p[i] * by.l2;
    m[i] += (g - m[i]) * by.mean_rate;
    v[i] = v[i] * by.beta2 + g * by.variance_rate * g;
    p[i] -= m[i] * by.step_size / (std::sqrt(v[i]) * by.root_correction + by.eps);
  });
  arrays.parameter.store<T>(run_of(0), p);
  arrays.mean.store<T>(run_of(1), m);
  arrays.variance.store<T>(run_of(2), v);
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    update_strided(Operands arrays, Factors<T> factors, Walk walk) {
  if (thread_number() >= walk.count()) return;
  const Walk::Place place = walk.place(thread_number());
  update(arrays, factors, [&](size_t i) { return walk.run(place, i); });
}

// Tensors with no gaps, each of which has the blocks from its `first_block` to the next one's.
struct Tensors {
  std::array<Operands, kBatchSize> operands;
  std::array<int64_t, kBatchSize> lengths;
  std::array<uint32_t, kBatchSize + 1> first_block;
};
static_assert(sizeof(Tensors) + sizeof(Factors<double>) <= 4096);

template <class T>
__global__ void __launch_bounds__(kBlockThreads) update_many(Tensors tensors, Factors<T> factors) {
  int tensor = 0;
  while (blockIdx.x >= tensors.first_block[tensor + 1]) ++tensor;
  const int64_t block = blockIdx.x - tensors.first_block[tensor];
  const int64_t first = (block * kBlockThreads + threadIdx.x) * kPackSize<T>;
  const int64_t left = tensors.lengths[tensor] - first;
  if (left <= 0) return;
  const Run run{first, 1, left < kPackSize<T> ? static_cast<int>(left) : kPackSize<T>};
  update(tensors.operands[tensor], factors, [&](size_t) { return run; });
}

template <class T>
class Batch final : public Deferred {
 public:
  explicit Batch(const Factors<T>& factors) : factors_(factors) {}

  // False if the update needs a launch of its own.
  bool add(const Loop::Arrays& arrays, const Factors<T>& factors) {
    if (count_ == kBatchSize || depends_on_earlier(arrays)) return false;
    if (count_ > 0 && factors != factors_) return false;
    const int64_t length = arrays[0]->numel();
    tensors_.operands[count_] = Operands(arrays);
    tensors_.lengths[count_] = length;
    tensors_.first_block[count_ + 1] =
        tensors_.first_block[count_] + ceil_div(length, int64_t{kBlockThreads} * kPackSize<T>);
    for (size_t i = 0; i < 4; ++i) touched_[count_][i] = bytes_of(*arrays[i]);
    ++count_;
    return true;
  }

  void launch_on(cudaStream_t stream) override {
    launch(update_many<T>, dim3(tensors_.first_block[count_]), dim3(kBlockThreads), stream,
           tensors_, factors_);
  }

 private:
  static Range bytes_of(const Strided& array) {
    const auto start = reinterpret_cast<intptr_t>(array.data);
    return {start, start + array.bytes()};
  }

  // The updates of one launch run in no order, so they may share nothing but a gradient.
  [[nodiscard]] bool depends_on_earlier(const Loop::Arrays& arrays) const {
    for (size_t i = 0; i < 4; ++i) {
      const Range bytes = bytes_of(*arrays[i]);
      for (int tensor = 0; tensor < count_; ++tensor) {
        for (size_t j = 0; j < (i == 3 ? 3 : 4); ++j) {
          const Range earlier = touched_[tensor][j];
          if (bytes.start < earlier.stop && earlier.start < bytes.stop) return true;
        }
      }
    }
    return false;
  }

  Factors<T> factors_;
  Tensors tensors_{};
  std::array<std::array<Range, 4>, kBatchSize> touched_{};
  int count_ = 0;
};

template <class T>
void adam_as(const Loop::Arrays& arrays, const Factors<T>& factors) {
  const Strided& parameter = *arrays[0];
  const Loop loop(parameter.shape, arrays, 0);
  const Loop::Offsets& steps = loop.inner().strides;
  if (loop.dims().size() > 1 || std::count(steps.begin(), steps.begin() + 4, 1) != 4) {
    const Walk walk(loop, kPackSize<T>);
    return run_threads(parameter, walk.count(), update_strided<T>, Operands(arrays), factors, walk);
  }
  Context::of(parameter).defer(
      [&](Deferred& earlier) {
        auto* batch = dynamic_cast<Batch<T>*>(&earlier);
        return batch != nullptr && batch->add(arrays, factors);
      },
      [&]() -> std::unique_ptr<Deferred> {
        auto batch = std::make_unique<Batch<T>>(factors);
        batch->add(arrays, factors);
        return batch;
      });
}

}  // namespace

void CudaBackend::adam(const Strided& parameter, const Strided& mean, const Strided& variance,
                       const Strided& grad, const AdamStep& step) {
  if (parameter.numel() == 0) return;
  with_float_type(parameter.dtype, [&]<class T>(T) {
    adam_as<T>({&parameter, &mean, &variance, &grad}, Factors<T>(step));
  });
}

}  // namespace shardgrad::detail::cuda
