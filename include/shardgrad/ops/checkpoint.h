// Checkpoints that resume on any mesh. Under MPI, every process makes these calls, and an error in
// one is thrown in all.
#pragma once

#include <shardgrad/ops/nn/module.h>
#include <shardgrad/ops/optim/optimizer.h>

#include <filesystem>

namespace shardgrad {

/// Writes parameters, buffers, optimizer and random state, and the caller's own values, as one
/// safetensors file. That includes the optimizer's parameters outside the module. The path keeps
/// its old file until the new one is whole and on the disk, or if the new one would not load.
void save_checkpoint(const std::filesystem::path& path, const nn::Module& module,
                     const optim::Optimizer& optimizer,
                     const std::map<std::string, std::string>& metadata = {});

/// Loads all of it or nothing, into the layouts that the module has now. Gives back the metadata.
/// State goes to parameters by name. The optimizer must be of the saved kind, with the same
/// options.
std::map<std::string, std::string> load_checkpoint(const std::filesystem::path& path,
                                                   nn::Module& module, optim::Optimizer& optimizer);

}  // namespace shardgrad
