// Adam. Updates that follow each other with the same settings share one launch.
#include "backends/cuda/aligned.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/threads.h"

namespace shardgrad::detail::cuda {
namespace {

// As many as fit in the 4 KiB of a kernel's arguments.
constexpr int kBatchSize = 40;
// The places of the arrays in a walk. The copy may be absent.
constexpr size_t kGrad = 3, kCopy = 4;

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

template <class Elements>
struct Operands {
  Operands() = default;
  explicit Operands(const Loop::Arrays& arrays)
      : parameter(*arrays[0]), mean(*arrays[1]), variance(*arrays[2]), grad(*arrays[kGrad]) {
    if (arrays[kCopy] != nullptr) copy = *arrays[kCopy];
    for (size_t i = 0; i < kGrad; ++i) note_operand(arrays[i]->bytes());  // Read, and written too.
  }

  Elements parameter, mean, variance, grad;
  Floats copy;
};

// `run_of(i)` says where the pack lies in operand i.
template <class T, class Elements, class RunOf>
__device__ void update(const Operands<Elements>& arrays, const Factors<T>& by,
                       const RunOf& run_of) {
  Pack<T> p = arrays.parameter.template load<T>(run_of(0));
  Pack<T> m = arrays.mean.template load<T>(run_of(1));
  Pack<T> v = arrays.variance.template load<T>(run_of(2));
  const Pack<T> grad = arrays.grad.template load<T>(run_of(kGrad));
  for_each_lane<T>([&](int i) {
    p[i] *= by.shrink;
    const T g = by.l2 == 0 ? grad[i] : grad[i] + p[i] * by.l2;
    m[i] += (g - m[i]) * by.mean_rate;
    v[i] = v[i] * by.beta2 + g * by.variance_rate * g;
    p[i] -= m[i] * by.step_size / (std::sqrt(v[i]) * by.root_correction + by.eps);
  });
  arrays.parameter.template store<T>(run_of(0), p);
  arrays.mean.template store<T>(run_of(1), m);
  arrays.variance.template store<T>(run_of(2), v);
  if (arrays.copy.exists()) arrays.copy.template store<T>(run_of(kCopy), p);
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    update_strided(Operands<Floats> arrays, Numbers<Factors<T>> factors, Walk walk) {
  if (thread_number() >= walk.count()) return;
  const Walk::Place place = walk.place(thread_number());
  update(arrays, factors.get(), [&](size_t i) { return walk.run(place, i); });
}

// Tensors with no gaps, each of which has the blocks from its `first_block` to the next one's.
template <class Elements>
struct Tensors {
  std::array<Operands<Elements>, kBatchSize> operands;
  std::array<int64_t, kBatchSize> lengths;
  std::array<uint32_t, kBatchSize + 1> first_block;
  Padding<4> padding;
};
static_assert(sizeof(Tensors<Floats>) + sizeof(Numbers<Factors<double>>) <= 4096);

template <class T, class Elements>
__global__ void __launch_bounds__(kBlockThreads)
    update_many(Tensors<Elements> tensors, Numbers<Factors<T>> factors) {
  int tensor = 0;
  while (blockIdx.x >= tensors.first_block[tensor + 1]) ++tensor;
  const int64_t block = blockIdx.x - tensors.first_block[tensor];
  const int64_t first = (block * kBlockThreads + threadIdx.x) * kPackSize<T>;
  const int64_t left = tensors.lengths[tensor] - first;
  if (left <= 0) return;
  const Run run{first, 1, left < kPackSize<T> ? static_cast<int>(left) : kPackSize<T>};
  update(tensors.operands[tensor], factors.get(), [&](size_t) { return run; });
}

template <class T, class Elements>
class Batch final : public Deferred {
 public:
  explicit Batch(const Factors<T>& factors) : factors_(factors) {}

  // False if the update needs a launch of its own.
  bool add(const Loop::Arrays& arrays, const Factors<T>& factors) {
    if (count_ == kBatchSize || depends_on_earlier(arrays)) return false;
    if (count_ > 0 && factors != factors_) return false;
    const int64_t length = arrays[0]->numel();
    tensors_.operands[count_] = Operands<Elements>(arrays);
    tensors_.lengths[count_] = length;
    tensors_.first_block[count_ + 1] =
        tensors_.first_block[count_] + ceil_div(length, int64_t{kBlockThreads} * kPackSize<T>);
    std::ranges::transform(arrays, touched_[count_].begin(), bytes_of);
    ++count_;
    return true;
  }

  Launch to_launch() override {
    return launch_of(update_many<T, Elements>, dim3(tensors_.first_block[count_]),
                     dim3(kBlockThreads), tensors_, {factors_});
  }

 private:
  static Range bytes_of(const Strided* array) {
    if (array == nullptr) return {0, 0};
    const auto start = reinterpret_cast<intptr_t>(array->data);
    return {start, start + array->bytes()};
  }

  // The updates of one launch run in no order, so they may share nothing but a gradient.
  [[nodiscard]] bool depends_on_earlier(const Loop::Arrays& arrays) const {
    for (size_t i = 0; i < arrays.size(); ++i) {
      const Range bytes = bytes_of(arrays[i]);
      for (int tensor = 0; tensor < count_; ++tensor) {
        for (size_t j = 0; j < arrays.size(); ++j) {
          const Range earlier = touched_[tensor][j];
          const bool overlaps = bytes.start < earlier.stop && earlier.start < bytes.stop;
          if (overlaps && (i != kGrad || j != kGrad)) return true;
        }
      }
    }
    return false;
  }

  Factors<T> factors_;
  Tensors<Elements> tensors_{};
  std::array<std::array<Range, Loop::kMaxArrays>, kBatchSize> touched_{};
  int count_ = 0;
};

template <class T, class Elements>
void add_to_batch(const Loop::Arrays& arrays, const Factors<T>& factors) {
  Context::of(*arrays[0])
      .defer(
          [&](Deferred& earlier) {
            auto* batch = dynamic_cast<Batch<T, Elements>*>(&earlier);
            return batch != nullptr && batch->add(arrays, factors);
          },
          [&]() -> std::unique_ptr<Deferred> {
            auto batch = std::make_unique<Batch<T, Elements>>(factors);
            batch->add(arrays, factors);
            return batch;
          });
}

template <class T>
void adam_as(const Loop::Arrays& arrays, const Factors<T>& factors) {
  const Strided& parameter = *arrays[0];
  const Loop loop(parameter.shape, arrays, 0);
  bool has_gaps = loop.dims().size() > 1;
  for (size_t i = 0; i < arrays.size(); ++i) {
    has_gaps = has_gaps || (arrays[i] != nullptr && loop.inner().strides[i] != 1);
  }
  if (has_gaps) {
    const Walk walk(loop, kPackSize<T>);
    return run_threads(parameter, walk.count(), update_strided<T>, Operands<Floats>(arrays),
                       Numbers<Factors<T>>{factors}, walk);
  }
  if constexpr (std::is_same_v<T, float>) {
    if (std::all_of(arrays.begin(), arrays.begin() + kCopy, [](const Strided* array) {
          return array->dtype == DType::float32 &&
                 reinterpret_cast<uintptr_t>(array->data) % kRowAlignment == 0;
        })) {
      return add_to_batch<T, Aligned<float>>(arrays, factors);
    }
  }
  add_to_batch<T, Floats>(arrays, factors);
}

}  // namespace

void CudaBackend::adam(const Strided& parameter, const Strided& mean, const Strided& variance,
                       const Strided& grad, const Strided* narrow, const AdamStep& step) {
  if (parameter.numel() == 0) return;
  with_float_type(parameter.dtype, [&]<class T>(T) {
    adam_as<T>({&parameter, &mean, &variance, &grad, narrow}, Factors<T>(step));
  });
}

}  // namespace shardgrad::detail::cuda
