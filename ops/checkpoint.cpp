// The format is described in docs/checkpoints.md.
#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/creation.h>
#include <shardgrad/framework/views.h>
#include <shardgrad/ops/checkpoint.h>

#include <algorithm>
#include <set>

#include "framework/io/shared_file.h"
#include "framework/tensor/random.h"
#include "framework/tensor/thread_state.h"
#include "ops/nn/members.h"
#include "ops/optim/state.h"

namespace shardgrad {
namespace detail {
namespace {

const char* const kVersionKey = "shardgrad_checkpoint";
const char* const kVersion = "1";
const char* const kModel = "model.";
const char* const kOptimizer = "optimizer.";
const char* const kRandom = "random";

Metadata users_metadata(const SafetensorsReader& reader) {
  Metadata metadata = reader.metadata();
  const auto version = metadata.extract(kVersionKey);
  if (!version) reader.file().reject("it is not a checkpoint; read it with load_safetensors");
  if (version.mapped() != kVersion) {
    reader.file().reject("it has format version {}, and this shardgrad reads version {}",
                         in_quotes(version.mapped()), kVersion);
  }
  return metadata;
}

std::string listed(std::string_view kind, std::span<const std::string> items) {
  return items.empty() ? "" : format("; {}: {}", kind, abridged(items));
}

// The module's tensors under their names in the file, or an error that lists every misfit.
std::vector<NamedTensor> match_module(const SafetensorsReader& reader, const nn::Module& module) {
  std::vector<NamedTensor> targets;
  std::vector<std::string> missing, extra, misshapen;
  std::set<std::string> used{kRandom};
  for (const ModuleTensor& member : ModuleAccess::tensors_of(module)) {
    const auto saved = std::ranges::find_if(member.saved_names, [&](const std::string& name) {
      return reader.entries().contains(kModel + name);
    });
    if (saved == member.saved_names.end()) {
      if (member.is_required) missing.push_back(in_quotes(kModel + member.saved_names[0]));
      continue;
    }
    const std::string& name = *used.insert(kModel + *saved).first;
    member.check_loadable();
    if (const Shape& shape = reader.entry(name).shape; shape != member.tensor.shape()) {
      misshapen.push_back(
          format("{} is {}, not {}", in_quotes(name), shape, member.tensor.shape()));
    }
    targets.push_back({name, member.tensor});
  }
  for (const auto& [name, array] : reader.entries()) {
    if (!used.contains(name) && !name.starts_with(kOptimizer)) extra.push_back(in_quotes(name));
  }
  if (!missing.empty() || !extra.empty() || !misshapen.empty()) {
    fail<ValueError>("the file does not fit the module{}{}{}", listed("missing", missing),
                     listed("extra", extra), listed("of another shape", misshapen));
  }
  return targets;
}

// Adds to `targets` the tensors that are to hold the state. It reuses those that the optimizer has.
LoadedState match_optimizer(const SafetensorsReader& reader, const optim::Optimizer& optimizer,
                            std::vector<NamedTensor>& targets) {
  StateDict saved;
  for (const auto& [name, array] : reader.entries()) {
    if (!name.starts_with(kOptimizer)) continue;
    // Numbers are read now. For the rest, one repeated element stands in.
    saved[name.substr(std::string_view(kOptimizer).size())] =
        array.shape.empty() ? reader.read(name)
                            : expand(Tensor(Shape(), array.type->dtype), array.shape);
  }
  const auto make = [&](const std::string& key, const Layout& layout, const Tensor& old) {
    const bool reusable = old.defined() && layout_of(old) == layout && is_exclusive(old);
    targets.push_back({kOptimizer + key, reusable ? old : TensorImpl::make(allocate(layout))});
    return targets.back().tensor;
  };
  return OptimizerState::read(optimizer, saved, make);
}

Draw read_random_state(const SafetensorsReader& reader) {
  if (reader.entry(kRandom).spec() != TensorSpec{DType::int64, {2}}) {
    reader.file().reject("{} must be two int64s", in_quotes(kRandom));
  }
  const auto numbers = reader.read(kRandom).to_vector<int64_t>();
  return {static_cast<uint64_t>(numbers[0]), static_cast<uint64_t>(numbers[1])};
}

// Tells apart the saves of one run, in case a machine has an older copy of the file.
std::string fingerprint(const Metadata& metadata, Draw random, const LoadedState& state) {
  int64_t steps = 0;
  for (const auto& [parameter, entry] : state.parameters) steps = std::max(steps, entry.steps);
  std::string text;
  for (const auto& [key, value] : metadata) text += format("{}={};", key, value);
  return format("step {}, draw {}, metadata {:x}", steps, random.number,
                std::hash<std::string>()(text));
}

Processes processes_of(const nn::Module& module, const optim::Optimizer& optimizer) {
  Tensors all;
  for (const ModuleTensor& member : ModuleAccess::tensors_of(module)) all.push_back(member.tensor);
  for (const optim::ParamGroup& group : optimizer.groups()) {
    all.insert(all.end(), group.parameters.begin(), group.parameters.end());
  }
  return detail::processes_of(all);
}

}  // namespace
}  // namespace detail

using namespace detail;

void save_checkpoint(const std::filesystem::path& path, const nn::Module& module,
                     const optim::Optimizer& optimizer, const Metadata& metadata) {
  const OpScope scope("save_checkpoint");
  Metadata stored = metadata;
  if (!stored.emplace(kVersionKey, kVersion).second) {
    fail<ValueError>("the metadata key {} is the format's own", in_quotes(kVersionKey));
  }
  std::vector<NamedTensor> tensors;
  for (const ModuleTensor& member : ModuleAccess::tensors_of(module)) {
    if (!member.saved_names.empty())
      tensors.push_back({kModel + member.saved_names[0], member.tensor});
  }
  for (const auto& [key, state] : optimizer.state_dict())
    tensors.push_back({kOptimizer + key, state});
  const Draw next = GeneratorState::get();
  const std::vector random{static_cast<int64_t>(next.seed), static_cast<int64_t>(next.number)};
  tensors.push_back({kRandom, tensor(random, {2})});
  write_together(path, std::move(tensors), stored);
}

Metadata load_checkpoint(const std::filesystem::path& path, nn::Module& module,
                         optim::Optimizer& optimizer) {
  const OpScope scope("load_checkpoint");
  const NoGradGuard no_grad;
  const Processes processes = processes_of(module, optimizer);
  std::unique_ptr<SafetensorsReader> reader;
  std::vector<NamedTensor> targets;
  Metadata metadata;
  LoadedState state;
  Draw random{};
  processes.together([&] {
    reader = std::make_unique<SafetensorsReader>(path);
    metadata = users_metadata(*reader);
    targets = match_module(*reader, module);
    state = match_optimizer(*reader, optimizer, targets);
    random = read_random_state(*reader);
  });
  processes.check_same("see different files at that path", fingerprint(metadata, random, state));

  read_together(processes, *reader, targets);
  OptimizerState::adopt(optimizer, std::move(state));
  GeneratorState::set(random);
  return metadata;
}

}  // namespace shardgrad
