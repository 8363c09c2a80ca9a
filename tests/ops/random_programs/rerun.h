// Runs a drawn program again, in stretches that may be compiled, and notes all that it can see.
//
// Unlike the lockstep, it reads few values and drops each tensor after its last use, so that there
// is something to fuse. It also changes the program: it scales some tensors by numbers that differ
// from run to run, and branches on values that it reads.
#pragma once

#include "tests/ops/random_programs/program.h"

namespace testing {

/// Something that a run saw.
struct Sight {
  std::string text;
  Numbers values = {};
  Tolerance tolerance = {0};
};

/// Calls a stretch of the program, compiled or not.
using Caller = std::function<Tensors(const StepFunction& stretch, const Tensors& inputs)>;

/// `course` decides where the stretches end, what is read and what escapes. `numbers` decides only
/// the numbers and the random draws.
std::vector<Sight> rerun(const Program& program, uint64_t course, uint64_t numbers,
                         const Caller& caller);

/// Empty if two runs saw the same; otherwise the first difference, after what led to it.
std::string first_difference(const std::vector<Sight>& got, const std::vector<Sight>& wanted);

}  // namespace testing
