// A kernel cannot throw. It leaves a note of bad input in device memory, which the host reads when
// it next waits for that GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <list>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "backends/api/local_device.h"

namespace shardgrad::detail::cuda {

/// The first bad input that a kernel has met, in device memory. The kernel skips it and goes on.
struct Fault {
  enum Kind : uint8_t { none, bad_index, division_by_zero };
  int kind;
  int64_t index, size;
};

/// Those of one GPU. Eager ops share one Fault, which any thread may find. A thread that is
/// recording has its own, one for each op.
class Faults {
 public:
  /// All of the GPU's kernels run on this stream.
  void open(LocalDevice& gpu, cudaStream_t stream);

  /// For a kernel of the current op.
  Fault* slot();
  /// Whether `throw_first` has anything to read.
  [[nodiscard]] bool may_have_any();
  /// Whether that includes this thread's own.
  [[nodiscard]] bool has_recorded();
  /// Clears those that this thread may find, and throws for the first. Their kernels have ended.
  void throw_first();

 private:
  struct Log {
    Fault* slots;
    std::thread::id owner = {};
    std::vector<std::string> ops = {};  // One for each slot in use.
  };
  struct Found {
    Fault fault;
    std::string op;  // Empty if it is not known.
  };

  [[nodiscard]] Fault* allocate(size_t count) const;
  [[nodiscard]] std::optional<Found> take(Fault* slots, std::span<const std::string> ops) const;
  Log* log_of(std::thread::id owner);

  LocalDevice* gpu_ = nullptr;
  cudaStream_t stream_ = nullptr;
  std::mutex mutex_;
  Fault* eager_ = nullptr;
  // The threads that have used it since they last looked. One thread cannot clear another's mark,
  // since that one's kernel may not have been launched yet.
  std::vector<std::thread::id> eager_users_;
  std::list<Log> logs_;
};

}  // namespace shardgrad::detail::cuda
