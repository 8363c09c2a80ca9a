// The CUDA kernel of the op in own_op.cpp.
#include <cuda_runtime.h>
#include <shardgrad/framework/define_op.h>

namespace {

// One thread for each sequence and channel. Neighbouring threads read neighbouring values.
__global__ void decaying_sum(float* y, const float* x, const float* decay, int64_t sequences,
                             int64_t steps, int64_t channels) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (thread >= sequences * channels) return;
  const int64_t d = thread % channels;
  const int64_t first = thread / channels * steps * channels + d;
  float sum = 0;
  for (int64_t t = 0; t < steps; ++t) {
    sum = x[first + t * channels] + decay[d] * sum;
    y[first + t * channels] = sum;
  }
}

}  // namespace

void decaying_sum_on_gpu(const shardgrad::KernelContext& shard) {
  const shardgrad::Shape shape = shard.input(0).spec().shape;
  const unsigned threads = 256;
  const auto blocks = static_cast<unsigned>((shape[0] * shape[2] + threads - 1) / threads);
  const auto stream = static_cast<cudaStream_t>(shard.stream());
  decaying_sum<<<blocks, threads, 0, stream>>>(
      static_cast<float*>(shard.output(0).data()), static_cast<const float*>(shard.input(0).data()),
      static_cast<const float*>(shard.input(1).data()), shape[0], shape[1], shape[2]);
}
