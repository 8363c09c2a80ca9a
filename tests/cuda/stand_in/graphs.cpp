// Stream capture and graphs. A graph is the work that one stream was given, with its arguments as
// they were then, and a launch queues it all again.
#include <memory>
#include <vector>

#include "tests/cuda/stand_in/machine.h"

struct CUgraph_st {
  cudaStream_t captured;
  std::vector<stand_in::Work> work;
  std::vector<stand_in::Cost> costs;
};

struct CUgraphExec_st {
  CUgraph_st graph;
};

namespace stand_in {
namespace {

thread_local std::unique_ptr<CUgraph_st> current;

}  // namespace

bool capture_work(std::span<const cudaStream_t> streams, const Work& work) {
  if (current == nullptr) return false;
  require(streams.size() == 1 && streams[0] == current->captured, "work escapes a capture");
  require(work.can_run == nullptr, "the stand-in's graphs hold no collective");
  current->work.push_back(work);
  return true;
}

bool capture_cost(const Cost& cost) {
  if (current != nullptr) current->costs.emplace_back(cost).in_graph = true;
  return current != nullptr;
}

void require_no_capture() {
  require(current == nullptr, "this call is not for a thread that captures");
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const Call call(__func__);
  if (call.fails()) return remember(cudaErrorUnknown);
  require(mode == cudaStreamCaptureModeThreadLocal, "the stand-in does not know this mode");
  require_no_capture();
  device_of_stream(stream);
  current = std::make_unique<CUgraph_st>(CUgraph_st{stream});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  const Call call(__func__);
  require(current != nullptr && current->captured == stream, "no capture began on this stream");
  std::unique_ptr<CUgraph_st> ended = std::move(current);
  *pGraph = nullptr;
  if (call.fails()) return remember(cudaErrorUnknown);
  *pGraph = ended.release();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  const Call call(__func__);
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                 unsigned long long flags) {
  const Call call(__func__);
  if (call.fails()) return remember(cudaErrorMemoryAllocation);
  require(graph != nullptr && flags == 0,
          "there is no graph, or the stand-in does not know these flags");
  *pGraphExec = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  const Call call(__func__);
  delete graphExec;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  const Call call(__func__);
  if (call.fails()) return remember(cudaErrorUnknown);
  require_no_capture();
  const CUgraph_st& graph = graphExec->graph;
  require(device_of_stream(stream) == device_of_stream(graph.captured),
          "the stream is another device's");
  for (const Cost& cost : graph.costs) count(cost);
  for (const Work& work : graph.work) enqueue(stream, work);
  return cudaSuccess;
}
