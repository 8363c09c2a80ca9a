// Tensors in files. A malformed file is a FormatError, and a failed system call an IoError.
#pragma once

#include <shardgrad/framework/state_dict.h>

#include <filesystem>
#include <map>
#include <string>

namespace shardgrad {

/// Writes each tensor's global values. Atomic: after a crash or an error the path holds the old
/// file or the new one.
void save_safetensors(const std::filesystem::path& path, const StateDict& tensors,
                      const std::map<std::string, std::string>& metadata = {});
/// Reads a file, or an *.index.json of several, onto the CPU. I8, I16 and U16 become int32, U32 and
/// U64 become int64, and 8-bit floats become bfloat16. A U64 value that does not fit is refused.
[[nodiscard]] StateDict load_safetensors(const std::filesystem::path& path);

/// Atomic too. NumPy has no bfloat16, so that dtype is a ValueError.
void save_npy(const std::filesystem::path& path, const Tensor& tensor);
/// Gives a row-major tensor on the CPU, with integers widened as by `load_safetensors`.
[[nodiscard]] Tensor load_npy(const std::filesystem::path& path);

}  // namespace shardgrad
