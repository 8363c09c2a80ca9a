#pragma once

#include <shardgrad/framework/mesh.h>

#include <functional>

namespace testing {

/// Makes the meshes that `Dice` draws. Under MPI it gives one that spans the processes, with the
/// sizes changed if they cannot be dealt out evenly.
inline std::function<shardgrad::DeviceMesh(const std::vector<shardgrad::MeshAxis>&)> mesh_like =
    shardgrad::cpu_mesh;

}  // namespace testing
