// Settings of the CUDA back end, for the whole process.
#pragma once

namespace shardgrad {

/// Lets float32 products, convolutions and attention run on tensor cores, with their inputs rounded
/// to 10 bits of mantissa. Off by default.
void set_gpu_tf32(bool allowed);
[[nodiscard]] bool gpu_tf32();

/// Whether results have the same bits on every run. On by default. Without it, cuDNN may add
/// gradients in any order, and attention's backward needs far less memory.
void set_gpu_deterministic(bool required);
[[nodiscard]] bool gpu_deterministic();

/// Lets 16-bit attention and convolution use cuDNN, in a build that has it. On by default.
void set_gpu_cudnn(bool allowed);
[[nodiscard]] bool gpu_cudnn();

/// How many seconds a read or `synchronize` waits behind an unfinished collective before it takes a
/// peer for dead, and throws DeviceError. 600 by default.
void set_gpu_collective_timeout(double seconds);
[[nodiscard]] double gpu_collective_timeout();

}  // namespace shardgrad
