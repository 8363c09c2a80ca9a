// The CUDA source of a fused kernel.
#pragma once

#include <string>

#include "backends/api/fusion.h"

namespace shardgrad::detail::cuda {

/// All that the source depends on. Sizes, strides and numbers are the kernel's arguments.
struct FusedForm {
  struct Array {
    enum class Kind : uint8_t {
      packed,    // Its rows have no gaps, and are aligned.
      repeated,  // It has one element for each row.
      strided,
      row_totals,     // A reduction's results, with a column for each strip...
      column_totals,  // ...or with a row for each part.
    };
    DType dtype;
    Kind kind;
  };

  std::vector<Instruction> program;  // With no product.
  std::vector<Array> arrays;
  int rank, numbers;
  int team;    // The threads that share a row's strip, or 0 if the kernel has no tiles.
  int packs;   // For each thread.
  bool whole;  // Whether a row's length is a multiple of a pack's.

  [[nodiscard]] std::string key() const;
};

struct KernelSource {
  std::string name, text;
};

/// The kernel takes the `Arguments` of tiles.h, and `Numbers` of an array of `Number`s.
KernelSource source_of(const FusedForm& form);

}  // namespace shardgrad::detail::cuda
