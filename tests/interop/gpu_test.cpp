// GPU memory, on the stand-in. Its streams run only when someone waits, as late as a GPU's might.
#include <cuda_runtime_api.h>
#include <shardgrad/framework/interop/dlpack.h>
#include <shardgrad/framework/interop/eigen.h>

#include "tests/support/tensors.h"

using namespace testing;

namespace {

// As another library would read it: on a stream that does not wait for ours.
std::vector<float> download(const DLTensor& array) {
  std::vector<float> values(array.shape[0]);
  cudaStream_t stream = nullptr;
  cudaSetDevice(array.device.device_id);
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaMemcpyAsync(values.data(), array.data, values.size() * sizeof(float), cudaMemcpyDeviceToHost,
                  stream);
  cudaStreamSynchronize(stream);
  return values;
}

}  // namespace

TEST_CASE("to_dlpack hands over GPU memory with its values ready") {
  DLManagedTensor* managed = to_dlpack(full({3}, 2.0, {.on = gpu(1)}) + 1);
  const DLTensor& array = managed->dl_tensor;
  CHECK((array.device.device_type == kDLCUDA && array.device.device_id == 1));
  CHECK(download(array) == std::vector<float>{3, 3, 3});

  CHECK_ERROR(DeviceError, from_dlpack(managed), "pass gpu(1)");
  CHECK_ERROR(DeviceError, from_dlpack(managed, gpu(0)), "pass gpu(1)");
  CHECK_VALUES(from_dlpack(managed, gpu(1)) * 2, Numbers{6, 6, 6});
}

TEST_CASE("borrowed GPU memory goes back only once its kernels have run") {
  static std::vector<float> at_deletion;
  const Tensor owner = zeros({3}, {.on = gpu()});
  DLManagedTensor* exported = to_dlpack(owner);
  DLManagedTensor lent{exported->dl_tensor, nullptr,
                       [](DLManagedTensor* self) { at_deletion = download(self->dl_tensor); }};
  from_dlpack(&lent, gpu()).fill_(7);
  CHECK(at_deletion == std::vector<float>{7, 7, 7});
  exported->deleter(exported);
}

TEST_CASE("host memory and GPU memory are not mixed up") {
  CHECK_ERROR(DeviceError, to_eigen<Eigen::VectorXf>(zeros({3}, {.on = gpu()})), "to(cpu())");
  DLManagedTensor* managed = to_dlpack(zeros({3}));
  CHECK_ERROR(DeviceError, from_dlpack(managed, gpu()), "pass cpu()");
  managed->deleter(managed);
}
