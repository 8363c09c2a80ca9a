// Knows, by their first bytes, the files that people have in place of the one they meant to load.
#pragma once

#include "framework/io/file.h"

namespace shardgrad::detail {

enum class FileKind : uint8_t { safetensors, safetensors_index, npy };

/// FormatError, which says what the file is and what to do, if it is plainly of another kind.
void reject_other_kinds(const InputFile& file, FileKind wanted);

}  // namespace shardgrad::detail
