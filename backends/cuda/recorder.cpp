#include "backends/cuda/recorder.h"

#include <shardgrad/backends/error.h>

namespace shardgrad::detail::cuda {
namespace {

constexpr size_t kLongestSegment = 128, kShortestGraph = 4;
constexpr size_t kMostReplays = 512;
constexpr size_t kNumbersBytes = size_t{16} << 10, kNumbersAlignment = 16;

}  // namespace

void Recorder::close(FunctionRef<void()> add_last) {
  try {
    add_last();
    flush();
  } catch (...) {
    if (!failure_) failure_ = std::current_exception();
  }
  const std::exception_ptr failure = failure_;
  if (--recording_threads_ == 0) failure_ = nullptr;
  if (failure) std::rethrow_exception(failure);
}

void Recorder::add(Launch launch) {
  if (segment_.steps.size() == kLongestSegment ||
      segment_.numbers.size() + launch.numbers.size() > kNumbersBytes) {
    flush();
  }
  std::string& numbers = segment_.numbers;
  const size_t place = numbers.size();
  numbers += launch.numbers;
  numbers.resize(round_up(std::ssize(numbers), kNumbersAlignment));
  segment_.key.append(key_of(place, launch.key.size())).append(launch.key);
  segment_.steps.push_back({place, std::move(launch.run)});
}

void Recorder::flush() {
  if (segment_.steps.empty()) return;
  const Segment segment = std::exchange(segment_, {});
  try {
    const OnDevice on(context_.index());
    if (cudaGraphExec_t graph = graph_for(segment)) return replay(segment, graph);
    for (const Step& step : segment.steps) step.run({context_.pace(context_.compute_).handle});
  } catch (const std::exception& error) {
    if (recording_threads_ == 0) throw;
    // Launches that counted as done are lost. It is kept, since the caller may be another thread,
    // or the pool, which cannot throw.
    if (!failure_) failure_ = std::make_exception_ptr(DeviceError(error.what()));
    std::rethrow_exception(failure_);
  }
}

cudaGraphExec_t Recorder::graph_for(const Segment& segment) {
  if (segment.steps.size() < kShortestGraph) return nullptr;
  Replay* known = replays_.find(segment.key);
  if (known == nullptr) {
    // A graph may be destroyed while it runs: CUDA frees it when it ends.
    if (replays_.size() == kMostReplays) replays_.drop_oldest();
    replays_.add(segment.key, {});
    return nullptr;
  }
  try {
    if (!std::exchange(known->tried, true)) known->graph = capture(segment);
  } catch (const Error&) {  // Nothing has run. If a launch is at fault, it will fail again.
    return nullptr;
  }
  return known->graph.get();
}

Recorder::Graph Recorder::capture(const Segment& segment) {
  if (captured_ == nullptr) {
    check(cudaStreamCreateWithFlags(&captured_, cudaStreamNonBlocking),
          "cudaStreamCreateWithFlags");
  }
  if (numbers_ == nullptr) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, kNumbersBytes), "cudaMalloc");
    numbers_ = static_cast<std::byte*>(memory);
  }
  check(cudaStreamBeginCapture(captured_, cudaStreamCaptureModeThreadLocal),
        "cudaStreamBeginCapture");
  std::exception_ptr failure;
  try {
    for (const Step& step : segment.steps) step.run({captured_, numbers_ + step.numbers});
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(captured_, &graph), "cudaStreamEndCapture");
  const Owned<cudaGraph_t, cudaGraphDestroy> owned(graph);
  if (failure) std::rethrow_exception(failure);
  cudaGraphExec_t instance = nullptr;
  check(cudaGraphInstantiate(&instance, graph, 0), "cudaGraphInstantiate");
  return Graph(instance);
}

// The numbers pass through pinned memory that is not reused until the copy has run, since the host
// may be several steps ahead.
void Recorder::replay(const Segment& segment, cudaGraphExec_t graph) {
  for (size_t i = 0; i < segment.steps.size(); ++i) context_.pace(context_.compute_);
  const Stream compute = context_.pace(context_.compute_);
  context_.upload_on(compute, numbers_, reinterpret_cast<const std::byte*>(segment.numbers.data()),
                     std::ssize(segment.numbers));
  check(cudaGraphLaunch(graph, compute.handle), "cudaGraphLaunch");
}

}  // namespace shardgrad::detail::cuda
