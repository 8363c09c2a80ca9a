// These need no CUDA, so a program can set them whether or not its build has the back end.
#include <shardgrad/backends/gpu.h>

#include <atomic>
#include <cmath>

#include "backends/api/deferral.h"
#include "backends/base/fail.h"

namespace shardgrad {
namespace {

constinit std::atomic<bool> tf32 = false;
constinit std::atomic<bool> deterministic = true;
constinit std::atomic<bool> cudnn = true;
constinit std::atomic<double> collective_timeout = 600;

// Kernels that were queued before the change must not see it.
void set(std::atomic<bool>& setting, bool value) {
  if (setting != value) detail::flush_queue();
  setting = value;
}

}  // namespace

void set_gpu_tf32(bool allowed) { set(tf32, allowed); }
bool gpu_tf32() { return tf32; }

void set_gpu_deterministic(bool required) { set(deterministic, required); }
bool gpu_deterministic() { return deterministic; }

void set_gpu_cudnn(bool allowed) { set(cudnn, allowed); }
bool gpu_cudnn() { return cudnn; }

void set_gpu_collective_timeout(double seconds) {
  if (std::isnan(seconds) || seconds <= 0) {
    detail::fail<ValueError>("set_gpu_collective_timeout: needs a positive time, not {}", seconds);
  }
  collective_timeout = seconds;
}
double gpu_collective_timeout() { return collective_timeout; }

}  // namespace shardgrad
