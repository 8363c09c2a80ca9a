// For tests that must give one answer on every layout.
#pragma once

#include "tests/support/tensors.h"

namespace testing {

/// One device, and then meshes on which a matrix is whole, or is split evenly or not.
inline std::vector<DeviceMapping> matrix_layouts() {
  const DeviceMesh grid = cpu_mesh({{"x", 2}, {"y", 2}});
  return {cpu(),
          line(2),
          split_on(line(2), 0),
          split_on(line(3), 1),
          DeviceMapping(grid, {Sharded{1}, Sharded{0}}),
          DeviceMapping(grid, {Sharded{0}, Sharded{0}})};
}

/// Calls `checks` with [[1, 2, 3], [4, 5, 6]] in each of those.
template <class Checks>
void on_each_layout(const Checks& checks) {
  for (const DeviceMapping& on : matrix_layouts()) {
    INFO(to_string(on));
    checks(floats({1, 2, 3, 4, 5, 6}, Shape{2, 3}).to(on));
  }
}

}  // namespace testing
