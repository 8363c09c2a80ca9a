// The stand-in is worth only what it catches. Each test runs a correct use, and then plants a bug.
#include <cublas_v2.h>
#include <doctest/doctest.h>
#include <nccl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "tests/cuda/stand_in/device_code.h"
#include "tests/cuda/stand_in/hooks.h"

namespace {

using doctest::Contains;
using shardgrad::detail::cuda::launch;
using Floats = std::vector<float>;

struct Gpu {
  explicit Gpu(int index = 0) : index(index) {
    cudaSetDevice(index);
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  }
  [[nodiscard]] float* allocate(size_t count) const {
    float* memory = nullptr;
    cudaSetDevice(index);
    cudaMalloc(&memory, count * sizeof(float));
    return memory;
  }
  [[nodiscard]] float* upload(const Floats& values) const {
    float* memory = allocate(values.size());
    cudaMemcpyAsync(memory, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice,
                    stream);
    return memory;
  }
  [[nodiscard]] Floats download(const float* memory, size_t count) const {
    Floats values(count);
    cudaMemcpyAsync(values.data(), memory, count * sizeof(float), cudaMemcpyDeviceToHost, stream);
    cudaStreamSynchronize(stream);
    return values;
  }

  int index;
  cudaStream_t stream = nullptr;
};

Floats counting(size_t count, float first = 0) {
  Floats values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

// Runs `bug` in a process of its own, and returns what that said as it died.
doctest::String last_words(const std::function<void()>& bug) {
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  const pid_t child = fork();
  if (child == 0) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    dup2(ends[1], STDERR_FILENO);
    close(STDOUT_FILENO);
    bug();
    _exit(0);
  }
  close(ends[1]);
  std::string words;
  for (char letter = 0; read(ends[0], &letter, 1) == 1;) words += letter;
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  return status == 0 ? "it survived" : ("it died: " + words).c_str();
}

__global__ void fill(float* out, float value) {
  out[blockIdx.x * blockDim.x + threadIdx.x] = value;
}

__global__ void reverse(float* values, bool barrier) {
  __shared__ float staged[96];
  staged[threadIdx.x] = values[threadIdx.x];
  if (barrier) __syncthreads();
  values[threadIdx.x] = staged[blockDim.x - 1 - threadIdx.x];
}

__global__ void block_sums(float* out, const float* in, unsigned leaver, unsigned late_leaver) {
  __shared__ float sums[32];
  if (threadIdx.x == leaver) return;
  float sum = in[blockIdx.x * blockDim.x + threadIdx.x];
  for (int flip = 16; flip > 0; flip /= 2) sum += __shfl_xor_sync(~0U, sum, flip);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  if (threadIdx.x == late_leaver) return;
  __syncthreads();
  if (threadIdx.x == 0) out[blockIdx.x] = std::accumulate(sums, sums + blockDim.x / 32, 0.F);
}

__global__ void shuffle_in_halves(float* out, int flip) {
  const auto own = static_cast<float>(threadIdx.x);
  out[threadIdx.x] = __shfl_xor_sync(threadIdx.x < 16 ? 0xFFFFU : 0xFFFF0000U, own, flip);
}

__global__ void number_threads(float* out) {
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const unsigned index = block * blockDim.x * blockDim.y * blockDim.z + thread;
  out[index] = static_cast<float>(index);
}

struct Pointer {
  float* to;
};
__global__ void clear_through(Pointer pointer) { *pointer.to = 0; }
__global__ void clear_four(float* out) { reinterpret_cast<float4*>(out)->x = 0; }

struct Pair {
  Pair() {
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    ncclGroupStart();
    for (int rank : {0, 1}) {
      cudaSetDevice(rank);
      ncclCommInitRank(&comms[rank], 2, id, rank);
    }
    ncclGroupEnd();
  }
  ~Pair() {
    for (ncclComm_t comm : comms) ncclCommAbort(comm);
  }
  void each(const std::function<void(int, ncclComm_t, cudaStream_t)>& call) const {
    ncclGroupStart();
    for (int rank : {0, 1}) call(rank, comms[rank], gpus[rank].stream);
    ncclGroupEnd();
  }
  void all_reduce(size_t first_count, size_t second_count) const {
    each([&](int rank, ncclComm_t comm, cudaStream_t stream) {
      ncclAllReduce(in[rank], out[rank], rank == 0 ? first_count : second_count, ncclFloat32,
                    ncclSum, comm, stream);
    });
  }
  [[nodiscard]] Floats result(int rank, size_t count) const {
    return gpus[rank].download(out[rank], count);
  }

  std::array<Gpu, 2> gpus{Gpu(0), Gpu(1)};
  std::array<float*, 2> in{gpus[0].upload({1, 2, 3, 4}), gpus[1].upload({10, 20, 30, 40})};
  std::array<float*, 2> out{gpus[0].allocate(4), gpus[1].allocate(4)};
  std::array<ncclComm_t, 2> comms{};
};

}  // namespace

TEST_CASE("every thread of a grid runs once, in both directions") {
  const Gpu gpu;
  for (int run = 0; run < 2; ++run) {
    float* out = gpu.allocate(720);
    launch(number_threads, dim3(2, 3, 2), dim3(5, 4, 3), gpu.stream, out);
    CHECK(gpu.download(out, 720) == counting(720));
  }
}

TEST_CASE("a shuffle gives NaN from a lane outside its mask") {
  const Gpu gpu;
  float* out = gpu.allocate(32);
  launch(shuffle_in_halves, 1, 32, gpu.stream, out, 5);
  const Floats got = gpu.download(out, 32);
  for (int lane = 0; lane < 32; ++lane) CHECK(got[lane] == (lane ^ 5));
  launch(shuffle_in_halves, 1, 32, gpu.stream, out, 16);
  CHECK(std::isnan(gpu.download(out, 1)[0]));
}

TEST_CASE("a missing barrier changes the result") {
  const Gpu gpu;
  Floats forward = counting(96);
  for (bool barrier : {true, true, false, false}) {
    for (float& value : forward) value += 100;  // Shared memory still holds the last launch's.
    const Floats backward(forward.rbegin(), forward.rend());
    float* values = gpu.upload(forward);
    launch(reverse, 1, 96, gpu.stream, values, barrier);
    CHECK((gpu.download(values, 96) == backward) == barrier);
  }
}

TEST_CASE("a thread that skips a shuffle or a barrier is caught") {
  const Gpu gpu;
  const auto sums = [&](unsigned leaver, unsigned late_leaver) {
    float* out = gpu.allocate(2);
    launch(block_sums, 2, 1024, gpu.stream, out, gpu.upload(counting(2048)), leaver, late_leaver);
    return gpu.download(out, 2);
  };
  CHECK(sums(~0U, ~0U) == Floats{523776, 523776 + 1024 * 1024});
  CHECK(last_words([&] { sums(40, ~0U); }) == Contains("not every lane"));
  CHECK(last_words([&] { sums(~0U, 40); }) == Contains("not every thread"));
}

TEST_CASE("overruns are caught") {
  const Gpu gpu;
  float* values = gpu.allocate(64);
  const auto fill_first = [&](int count) {
    launch(fill, 1, count, gpu.stream, values, 1);
    cudaStreamSynchronize(gpu.stream);
    stand_in::check_gaps();
  };
  CHECK(std::isnan(gpu.download(values, 1)[0]));
  fill_first(64);
  CHECK(last_words([&] { fill_first(65); }) == Contains("past the end of an allocation"));
  CHECK(last_words([&] { (void)gpu.download(values, 65); }) == Contains("past the end of its"));
}

TEST_CASE("memory is out of reach of the host and of other devices") {
  const Gpu other(1), gpu(0);
  float* foreign = other.upload({1});
  float* values = gpu.upload({1});
  REQUIRE(gpu.download(values, 1) == Floats{1});
  CHECK(last_words([&] { std::printf("%f", values[0]); }) == Contains("host code touched"));
  CHECK(last_words([&] {
          launch(clear_through, 1, 1, gpu.stream, Pointer{foreign});
          cudaStreamSynchronize(gpu.stream);
        }) == Contains("another device's memory"));
  float on_host = 0;
  CHECK(last_words([&] { launch(fill, 1, 1, gpu.stream, &on_host, 1); }) == Contains("cannot use"));
}

TEST_CASE("a missing wait for another stream changes the result") {
  const Gpu producer, consumer;
  for (bool waits : {true, false}) {
    float* values = producer.allocate(1);
    launch(fill, 1, 1, producer.stream, values, 7);
    cudaEvent_t filled = nullptr;
    cudaEventCreateWithFlags(&filled, cudaEventDisableTiming);
    cudaEventRecord(filled, producer.stream);
    if (waits) cudaStreamWaitEvent(consumer.stream, filled);
    CHECK((consumer.download(values, 1)[0] == 7) == waits);
    cudaEventDestroy(filled);
  }
}

TEST_CASE("bad launches are caught") {
  const Gpu other(1), gpu(0);
  float* values = gpu.allocate(8);
  const auto launching = [&](dim3 grid, dim3 block, cudaStream_t stream, int offset) {
    return last_words([&] {
      launch(clear_four, grid, block, stream, values + offset);
      cudaStreamSynchronize(stream);
    });
  };
  CHECK(launching(1, 1, gpu.stream, 4) == "it survived");
  CHECK(launching(1, 1, gpu.stream, 1) == Contains("it died"));  // Misaligned.
  CHECK(launching(0, 1, gpu.stream, 0) == Contains("empty"));
  CHECK(launching(dim3(1, 65536), 1, gpu.stream, 0) == Contains("grid is too large"));
  CHECK(launching(1, 1025, gpu.stream, 0) == Contains("block is too large"));
  CHECK(launching(1, 1, other.stream, 0) == Contains("not current"));
  CHECK(launching(1, 1, nullptr, 0) == Contains("default stream"));
}

TEST_CASE("a graph keeps its arguments, runs only when launched, and is captured with no wait") {
  const Gpu gpu;
  float* values = gpu.upload(counting(8));
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t instance = nullptr;
  cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeThreadLocal);
  launch(clear_four, 1, 1, gpu.stream, values + 4);
  CHECK(last_words([&] { cudaStreamSynchronize(gpu.stream); }) == Contains("captures"));
  cudaStreamEndCapture(gpu.stream, &graph);
  cudaGraphInstantiate(&instance, graph, 0);
  cudaGraphDestroy(graph);
  CHECK(gpu.download(values, 8) == counting(8));
  cudaGraphLaunch(instance, gpu.stream);
  cudaGraphExecDestroy(instance);
  CHECK(gpu.download(values, 8) == Floats{0, 1, 2, 3, 0, 5, 6, 7});
}

TEST_CASE("a failed allocation stays as the last error") {
  void* memory = nullptr;
  CHECK(cudaMalloc(&memory, stand_in::kDefaultCapacity + 1) == cudaErrorMemoryAllocation);
  CHECK(cudaGetLastError() == cudaErrorMemoryAllocation);
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE("products are column-major, and a bad leading dimension is caught") {
  const Gpu gpu;
  cublasHandle_t handle = nullptr;
  cublasCreate(&handle);
  cublasSetStream(handle, gpu.stream);
  const auto product = [&](cublasOperation_t op, int64_t lda) {
    const float one = 1, zero = 0;
    float* out = gpu.allocate(4);
    cublasGemmStridedBatchedEx_64(handle, op, CUBLAS_OP_N, 2, 2, 3, &one,
                                  gpu.upload(counting(6, 1)), CUDA_R_32F, lda, 0,
                                  gpu.upload(counting(6, 7)), CUDA_R_32F, 3, 0, &zero, out,
                                  CUDA_R_32F, 2, 0, 1, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    return gpu.download(out, 4);
  };
  CHECK(product(CUBLAS_OP_N, 2) == Floats{76, 100, 103, 136});
  CHECK(product(CUBLAS_OP_T, 3) == Floats{50, 122, 68, 167});
  CHECK(last_words([&] { product(CUBLAS_OP_T, 2); }) == Contains("leading dimension"));
  CHECK(last_words([&] { product(CUBLAS_OP_N, 3); }) == Contains("past the end"));
  cublasDestroy(handle);
}

TEST_CASE("collectives give NCCL's results") {
  const Pair pair;
  pair.all_reduce(4, 4);
  CHECK(pair.result(1, 4) == Floats{11, 22, 33, 44});
  pair.each([&](int rank, ncclComm_t comm, cudaStream_t stream) {
    ncclAllGather(pair.in[rank], pair.out[rank], 2, ncclFloat32, comm, stream);
  });
  CHECK(pair.result(0, 4) == Floats{1, 2, 10, 20});
  pair.each([&](int rank, ncclComm_t comm, cudaStream_t stream) {
    ncclReduceScatter(pair.in[rank], pair.out[rank], 2, ncclFloat32, ncclSum, comm, stream);
  });
  CHECK(pair.result(1, 2) == Floats{33, 44});
  pair.each([&](int rank, ncclComm_t comm, cudaStream_t stream) {
    ncclRecv(pair.out[rank], 2 - rank, ncclFloat32, 1 - rank, comm, stream);
    ncclSend(pair.in[rank], 1 + rank, ncclFloat32, 1 - rank, comm, stream);
  });
  CHECK(pair.result(0, 2) == Floats{10, 20});
  CHECK(pair.result(1, 1) == Floats{1});
}

TEST_CASE("collectives that do not match are caught") {
  const Pair pair;
  CHECK(last_words([&] { pair.all_reduce(4, 3); }) == Contains("counts differ"));
  CHECK(last_words([&] {
          ncclAllReduce(pair.in[0], pair.out[0], 4, ncclFloat32, ncclSum, pair.comms[0],
                        pair.gpus[0].stream);
        }) == Contains("no counterpart"));
}

TEST_CASE("a dead peer holds up a stream until the communicator is aborted") {
  Pair pair;
  cudaStream_t stream = pair.gpus[0].stream;
  stand_in::set_peer(1, stand_in::Peer::silent);
  pair.all_reduce(4, 4);
  CHECK(cudaStreamQuery(stream) == cudaErrorNotReady);
  CHECK(last_words([&] { cudaStreamSynchronize(stream); }) == Contains("for ever"));
  ncclCommAbort(std::exchange(pair.comms[0], nullptr));
  CHECK(cudaStreamQuery(stream) == cudaSuccess);
  stand_in::set_peer(1, stand_in::Peer::alive);
}

TEST_CASE("a launch into a full queue behind a dead peer is caught") {
  const Pair pair;
  cudaSetDevice(0);
  const auto launch_behind = [&](int count) {
    pair.all_reduce(4, 4);
    for (int i = 0; i < count; ++i) launch(fill, 1, 1, pair.gpus[0].stream, pair.out[0], 1);
  };
  launch_behind(1100);
  stand_in::set_peer(1, stand_in::Peer::silent);
  CHECK(last_words([&] { launch_behind(900); }) == "it survived");
  CHECK(last_words([&] { launch_behind(1100); }) == Contains("queue is full"));
  stand_in::set_peer(1, stand_in::Peer::alive);
}

TEST_CASE("an abort that waits for another communicator's stuck kernel is caught") {
  const Pair first, second;
  const auto abort_both = [&](bool grouped) {
    stand_in::set_peer(1, stand_in::Peer::silent);
    first.all_reduce(4, 4);
    second.all_reduce(4, 4);
    if (grouped) ncclGroupStart();
    for (const Pair* pair : {&first, &second}) ncclCommAbort(pair->comms[0]);
    if (grouped) ncclGroupEnd();
  };
  CHECK(last_words([&] { abort_both(true); }) == "it survived");
  CHECK(last_words([&] { abort_both(false); }) == Contains("for ever"));
}

TEST_CASE("a first collective allocates, and the use of a communicator that failed is caught") {
  const Pair pair;
  stand_in::set_capacity(1, stand_in::allocated_bytes(1) + stand_in::kNcclBufferBytes - 1);
  pair.all_reduce(4, 4);
  stand_in::set_capacity(1, stand_in::kDefaultCapacity);
  CHECK(doctest::String(ncclGetLastError(nullptr)) == Contains("out of memory"));
  CHECK(last_words([&] { pair.all_reduce(4, 4); }) == Contains("can only be aborted"));
}
