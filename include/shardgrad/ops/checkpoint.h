// Checkpoints that resume on any mesh. Under MPI, every process makes these calls, and an error in
// one is thrown in all.
#pragma once

#include <shardgrad/ops/nn/module.h>
#include <shardgrad/ops/optim/optimizer.h>

#include <filesystem>

namespace shardgrad {

/// Writes parameters, buffers, optimizer and random state, and the caller's own values, as one
/// safetensors file. The path keeps its old file until the new one is whole and on the disk.
void save_checkpoint(const std::filesystem::path& path, const nn::Module& module,
                     const optim::Optimizer& optimizer,
                     const std::map<std::string, std::string>& metadata = {});

/// Loads all of it or nothing, into the layouts that the module has now. Gives back the metadata.
std::map<std::string, std::string> load_checkpoint(const std::filesystem::path& path,
                                                   nn::Module& module, optim::Optimizer& optimizer);

}  // namespace shardgrad
