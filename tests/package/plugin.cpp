#include <shardgrad/shardgrad.h>

using namespace shardgrad;

bool plugin_works() {
#ifdef HAVE_MPI
  const mpi::Session session;
  const DeviceMesh mesh = session.cpu_mesh({{"x", 2}});
#else
  const DeviceMesh mesh = cpu_mesh({{"x", 2}});
#endif
  const Tensor x = ones({5}, {.on = DeviceMapping::from_spec(mesh, {"x"})});
  try {
    static_cast<void>(gpu(gpu_count()));
  } catch (const DeviceError&) {
    return sum(x).item<int>() == 5;
  }
  return false;
}
