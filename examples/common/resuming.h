// What --checkpoint does.
#pragma once

#include "common/models.h"

namespace examples {

/// With an empty path, it does nothing.
struct Checkpoint {
  std::string path;
  nn::Module& model;
  optim::Optimizer& optimizer;
  std::string unit;  ///< What the run counts: "epoch" or "step".

  /// Loads the file if it exists, and gives the number of units that are done.
  [[nodiscard]] int64_t resume() const;
  void save(int64_t done) const;
};

}  // namespace examples
