#pragma once

#include <shardgrad/shardgrad.h>

#include <filesystem>

namespace examples {

/// A camera saves a JPEG as its sensor lay, and notes how to turn it. This turns the file's pixels,
/// which are (height, width, channels).
shardgrad::Tensor upright(const shardgrad::Tensor& pixels, const std::filesystem::path& path);

}  // namespace examples
