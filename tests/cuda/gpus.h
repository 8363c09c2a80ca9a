#pragma once

#include "tests/support/tensors.h"

namespace testing {

/// Goes round the GPUs that there are, so that every test runs on a machine with only one.
inline Device some_gpu(int index) { return gpu(index % gpu_count()); }

/// With `gpus` fewer than the positions, they share GPUs, and cannot use NCCL.
inline DeviceMesh mesh_of_gpus(const std::vector<MeshAxis>& axes, int gpus = 4) {
  const DeviceMesh shape = cpu_mesh(axes);
  std::vector<Device> devices;
  devices.reserve(shape.size());
  for (int i = 0; i < shape.size(); ++i) devices.push_back(some_gpu(i % gpus));
  return {devices, shape.shape(), shape.axis_names()};
}

/// Small whole numbers, whose products and short sums are exact in every dtype.
inline Tensor whole_numbers(Dice& dice, const Shape& shape) {
  return round(dice.uniform(shape, -1.2, 1.2));
}

/// Runs the same program on the CPU and on a GPU.
template <class Program>
void check_like_cpu(double tolerance, const Program& program) {
  const Tensors wanted = program(cpu());
  const Tensors got = program(gpu());
  for (size_t i = 0; i < wanted.size(); ++i) {
    INFO("result ", i);
    CHECK_VALUES(got[i], wanted[i], tolerance);
  }
}

}  // namespace testing
