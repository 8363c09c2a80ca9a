// The session in which all of test_mpi's cases run, in the same order in every process.
#pragma once

#include <filesystem>

#include "tests/support/tensors.h"

namespace testing {

const mpi::Session& session();
/// One axis, "x", with this many positions in each process.
DeviceMesh job_line(int64_t each = 1);
/// In a folder that all processes share.
std::filesystem::path shared_path(const std::string& name);

}  // namespace testing
