// Factorisations run on the host, so the host waits for the GPU.
#include "backends/cuda/cuda_backend.h"

#include <deque>
#include <vector>

namespace shardgrad::detail::cuda {

void CudaBackend::factorize(Factorization kind, std::span<const Strided> outputs,
                            std::span<const Strided> inputs) {
  LocalDevice& host = LocalDevice::of(cpu());
  std::deque<Scratch> memory;
  const auto on_host = [&](std::span<const Strided> arrays) {
    std::vector<Strided> copies;
    for (const Strided& array : arrays)
      copies.push_back(*memory.emplace_back(host, array.dtype, array.shape));
    return copies;
  };
  const std::vector<Strided> given = on_host(inputs);
  const std::vector<Strided> found = on_host(outputs);
  for (size_t i = 0; i < inputs.size(); ++i) copy(given[i], inputs[i]);
  host.backend().factorize(kind, found, given);
  for (size_t i = 0; i < outputs.size(); ++i) copy(outputs[i], found[i]);
}

}  // namespace shardgrad::detail::cuda
