// Turns recorded launches into CUDA graphs.
//
// The recording is cut into segments, so that the GPU starts while the host goes on. A segment's
// key is that of all its launches. A new segment is launched piece by piece; one that comes again
// is captured; and from then on its graph is launched. The key holds every address and every
// argument that is not read from memory, so a graph cannot be stale.
//
// Whatever takes the compute stream itself ends a segment: a wait, a copy between devices, and a
// collective. NCCL warns that graphs may deadlock if a process has several GPUs, and a collective
// between processes is in no plan.
#pragma once

#include <exception>
#include <vector>

#include "backends/cuda/context.h"
#include "backends/cuda/lru_cache.h"

namespace shardgrad::detail::cuda {

/// One GPU's recording. Its calls need the context's `queue_mutex_`.
class Recorder {
 public:
  explicit Recorder(Context& context) : context_(context) {}

  /// A thread begins to record.
  void open() { ++recording_threads_; }
  /// It ends, with what `add_last` adds. This throws if any of its launches has failed.
  void close(FunctionRef<void()> add_last);

  void add(Launch launch);
  /// Queues all that has been added.
  void flush();

 private:
  struct Step {
    size_t numbers;  // Where its own start among the segment's.
    std::function<void(Target)> run;
  };

  struct Segment {
    std::vector<Step> steps;
    std::string key, numbers;
  };

  using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

  // What is known of a segment that has been seen.
  struct Replay {
    Graph graph;
    bool tried = false;
  };

  cudaGraphExec_t graph_for(const Segment& segment);
  Graph capture(const Segment& segment);
  void replay(const Segment& segment, cudaGraphExec_t graph);

  Context& context_;
  Segment segment_;
  LruCache<Replay> replays_;
  int recording_threads_ = 0;
  std::exception_ptr failure_;

  // Capture has a stream of its own, since other threads may use or wait for the real one.
  cudaStream_t captured_ = nullptr;
  std::byte* numbers_ = nullptr;  // On the device, for whichever graph runs next.
};

}  // namespace shardgrad::detail::cuda
