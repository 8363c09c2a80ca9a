// The format is described in docs/checkpoints.md.
#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/creation.h>
#include <shardgrad/framework/views.h>
#include <shardgrad/ops/checkpoint.h>

#include <algorithm>
#include <set>

#include "framework/context/thread_state.h"
#include "framework/graph/leaves.h"
#include "framework/io/shared_file.h"
#include "framework/primitives/random.h"
#include "ops/nn/members.h"
#include "ops/optim/saved_names.h"
#include "ops/optim/saved_state.h"

namespace shardgrad {
namespace detail {
namespace {

const char* const kVersionKey = "shardgrad_checkpoint";
const char* const kModel = "model.";
const char* const kExtra = "extra.";
const char* const kParameter = "parameter.";
const char* const kOptimizer = "optimizer.";
const char* const kRandom = "random";

// The name under which the file has each tensor's value.
using Names = std::unordered_map<const TensorImpl*, std::string>;

// Takes the format's own key out of the metadata.
int take_version(const SafetensorsReader& reader, Metadata& metadata) {
  const auto version = metadata.extract(kVersionKey);
  if (!version) reader.file().reject("it is not a checkpoint; read it with load_safetensors");
  if (version.mapped() != "1" && version.mapped() != "2") {
    reader.file().reject("it has format version {}, and this shardgrad reads versions 1 and 2",
                         in_quotes(version.mapped()));
  }
  return version.mapped() == "1" ? 1 : 2;
}

// Names the optimizer's parameters that the module does not save. Those that share a name, or have
// none, are numbered in the order of their making, which does not depend on the optimizer's.
std::vector<NamedTensor> name_extras(const optim::Optimizer& optimizer, Names& names) {
  Tensors parameters = parameters_of(optimizer);
  std::ranges::sort(parameters, {}, &Tensor::id);
  std::map<std::string, int64_t> counts;
  std::vector<NamedTensor> extras;
  for (const Tensor& parameter : parameters) {
    const auto [entry, is_new] = names.try_emplace(TensorImpl::of(parameter).get());
    if (!is_new) continue;
    const std::optional<std::string> name = parameter.name();
    const std::string suffix = name ? "." + *name : "";
    entry->second = format("{}{}{}", kExtra, counts[suffix]++, suffix);
    extras.push_back({entry->second, parameter});
  }
  return extras;
}

void check_writable(const NamedTensor& entry) {
  if (value_of(entry.tensor)->is_writable()) return;
  fail<ValueError>("{} cannot be written to, so no load could restore it; keep a clone() of it",
                   in_quotes(entry.name));
}

std::string listed(std::string_view kind, std::span<const std::string> items) {
  return items.empty() ? "" : format("; {}: {}", kind, abridged(items));
}

// The tensors whose values the file has, or an error that lists every misfit.
std::vector<NamedTensor> match_values(const SafetensorsReader& reader, int version,
                                      const nn::Module& module, const optim::Optimizer& optimizer,
                                      Names& names) {
  const auto is_saved = [&](const std::string& name) { return reader.entries().contains(name); };
  std::vector<NamedTensor> targets;
  for (const ModuleTensor& member : ModuleAccess::tensors_of(module)) {
    const auto saved = std::ranges::find_if(
        member.saved_names, [&](const std::string& name) { return is_saved(kModel + name); });
    const bool is_found = saved != member.saved_names.end();
    if (!is_found && !member.is_required) continue;
    targets.push_back({kModel + (is_found ? *saved : member.saved_names[0]), member.tensor});
    names[TensorImpl::of(member.tensor).get()] = targets.back().name;
  }
  if (version >= 2) std::ranges::move(name_extras(optimizer, names), std::back_inserter(targets));

  std::vector<std::string> missing, extra, misshapen;
  std::set<std::string_view> used{kRandom};
  for (const NamedTensor& target : targets) {
    const auto& [name, tensor] = target;
    used.insert(name);
    if (!is_saved(name)) {
      missing.push_back(in_quotes(name));
      continue;
    }
    check_writable(target);
    if (const Shape& shape = reader.entry(name).shape; shape != tensor.shape()) {
      misshapen.push_back(format("{} is {}, not {}", in_quotes(name), shape, tensor.shape()));
    }
  }
  for (const auto& [name, array] : reader.entries()) {
    const bool is_optimizers =
        name.starts_with(kOptimizer) || (version >= 2 && name.starts_with(kParameter));
    if (!used.contains(name) && !is_optimizers) extra.push_back(in_quotes(name));
  }
  if (!missing.empty() || !extra.empty() || !misshapen.empty()) {
    fail<ValueError>("the file does not fit the module{}{}{}", listed("missing", missing),
                     listed("extra", extra), listed("of another shape", misshapen));
  }
  return targets;
}

Tensor read_small(const SafetensorsReader& reader, const StoredArray& array) {
  Tensor tensor = unpooled_tensor(array.type->dtype, array.shape);
  read_array(value_of(tensor)->shards[0], filled(rank(array.shape), 0), reader.file(), array);
  return tensor;
}

// The optimizer's state dict. Numbers and text are read; for state, one repeated element stands in.
StateDict outline_state(const SafetensorsReader& reader) {
  StateDict saved;
  for (const auto& [name, array] : reader.entries()) {
    if (!name.starts_with(kOptimizer)) continue;
    const std::string key = name.substr(std::string_view(kOptimizer).size());
    saved[key] = array.shape.empty() || key == "kind"
                     ? read_small(reader, array)
                     : expand(unpooled_tensor(array.type->dtype, {}), array.shape);
  }
  return saved;
}

// For each of the optimizer's parameters, the number under which the file has its state.
std::vector<size_t> match_parameters(const SafetensorsReader& reader,
                                     const optim::Optimizer& optimizer, const Names& names) {
  const auto count = std::ranges::count_if(
      reader.entries(), [](const auto& entry) { return entry.first.starts_with(kParameter); });
  std::map<std::string, size_t> saved;
  for (int64_t number = 0; number < count; ++number) {
    const std::string key = format("{}{}", kParameter, number);
    const std::string name = text_of(key, read_small(reader, reader.entry(key)));
    if (!saved.emplace(name, number).second) {
      reader.file().reject("it lists the parameter {} twice", in_quotes(name));
    }
  }
  std::vector<size_t> numbers;
  std::vector<std::string> missing, extra;
  for (const Tensor& parameter : parameters_of(optimizer)) {
    const std::string& name = names.at(TensorImpl::of(parameter).get());
    if (const auto entry = saved.extract(name)) {
      numbers.push_back(entry.mapped());
    } else {
      missing.push_back(in_quotes(name));
    }
  }
  extra.reserve(saved.size());
  for (const auto& [name, number] : saved) extra.push_back(in_quotes(name));
  if (!missing.empty() || !extra.empty()) {
    fail<ValueError>("the saved optimizer had other parameters{}{}", listed("missing", missing),
                     listed("extra", extra));
  }
  return numbers;
}

// Adds to `targets` the tensors that are to hold the state. It reuses those that the optimizer has.
LoadedState match_optimizer(const SafetensorsReader& reader, int version,
                            const optim::Optimizer& optimizer, const Names& names,
                            std::vector<NamedTensor>& targets) {
  StateDict saved = outline_state(reader);
  // Version 1 has no names, so its parameters are taken to be in the optimizer's order.
  std::vector<size_t> numbers;
  if (version == 1) {
    migrate_state(optimizer, saved);
  } else {
    check_same_kind(optimizer, saved);
    numbers = match_parameters(reader, optimizer, names);
  }
  const auto make = [&](const std::string& key, Layout layout, const Tensor& old) {
    // Version 1 kept a user's state in 16 bits too.
    if (version == 1) layout.dtype = state_type(layout.dtype);
    const bool reusable = old.defined() && layout_of(old) == layout && is_exclusive(old);
    targets.push_back({kOptimizer + key, reusable ? old : TensorImpl::make(allocate(layout))});
    return targets.back().tensor;
  };
  return read_state(optimizer, saved, numbers, make);
}

// Runs a load's checks, so that a file that would fail them never takes a good one's place.
void check_loadable(const optim::Optimizer& optimizer, const StateDict& state,
                    std::span<const NamedTensor> values) {
  OptimizerState::of(optimizer).assignments.check(optimizer.groups());
  for (const NamedTensor& value : values) check_writable(value);
  const auto keep = [](const std::string&, const Layout&, const Tensor& old) { return old; };
  read_state(optimizer, state, {}, keep);
}

Draw read_random_state(const SafetensorsReader& reader) {
  if (reader.entry(kRandom).spec() != TensorSpec{DType::int64, {2}}) {
    reader.file().reject("{} must be two int64s", in_quotes(kRandom));
  }
  const auto numbers = read_small(reader, reader.entry(kRandom)).to_vector<int64_t>();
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
  Tensors all = parameters_of(optimizer);
  for (const ModuleTensor& member : ModuleAccess::tensors_of(module)) all.push_back(member.tensor);
  return detail::processes_of(all);
}

}  // namespace
}  // namespace detail

using namespace detail;

void save_checkpoint(const std::filesystem::path& path, const nn::Module& module,
                     const optim::Optimizer& optimizer, const Metadata& metadata) {
  const OpScope scope("save_checkpoint");
  Metadata stored = metadata;
  if (!stored.emplace(kVersionKey, "2").second) {
    fail<ValueError>("the metadata key {} is the format's own", in_quotes(kVersionKey));
  }
  std::vector<NamedTensor> tensors;
  Names names;
  for (const ModuleTensor& member : ModuleAccess::tensors_of(module)) {
    if (member.saved_names.empty()) continue;
    tensors.push_back({kModel + member.saved_names[0], member.tensor});
    names[TensorImpl::of(member.tensor).get()] = tensors.back().name;
  }
  std::ranges::move(name_extras(optimizer, names), std::back_inserter(tensors));
  StateDict state = optimizer.state_dict();
  erase_names(state);  // The file has its own, which are the keys of the values.
  processes_of(module, optimizer).together([&] { check_loadable(optimizer, state, tensors); });

  for (const auto& [key, value] : state) tensors.push_back({kOptimizer + key, value});
  for (size_t number = 0; const Tensor& parameter : parameters_of(optimizer)) {
    tensors.push_back({format("{}{}", kParameter, number++),
                       text_tensor(names.at(TensorImpl::of(parameter).get()))});
  }
  const Draw next = GeneratorState::get();
  const std::vector random{static_cast<int64_t>(next.seed), static_cast<int64_t>(next.number)};
  tensors.push_back({kRandom, tensor(random, {2}, {.on = cpu()})});
  write_together(path, std::move(tensors), stored);
}

Metadata load_checkpoint(const std::filesystem::path& path, nn::Module& module,
                         optim::Optimizer& optimizer) {
  const OpScope scope("load_checkpoint");
  const Immediately now;  // The old state must stay if the new cannot be made.
  const NoGradGuard no_grad;
  const Processes processes = processes_of(module, optimizer);
  std::unique_ptr<SafetensorsReader> reader;
  std::vector<NamedTensor> targets;
  Metadata metadata;
  LoadedState state;
  Draw random{};
  processes.together([&] {
    reader = std::make_unique<SafetensorsReader>(path);
    metadata = reader->metadata();
    const int version = take_version(*reader, metadata);
    Names names;
    targets = match_values(*reader, version, module, optimizer, names);
    state = match_optimizer(*reader, version, optimizer, names, targets);
    random = read_random_state(*reader);
  });
  processes.check_same("see different files at that path", fingerprint(metadata, random, state));

  Tensors written;
  for (const NamedTensor& target : targets) written.push_back(target.tensor);
  std::ranges::for_each(written, sum_if_partial);
  MasterCopy::keep_through(written, [&] { read_together(processes, *reader, targets); });
  for (auto& [parameter, entry] : state.parameters) entry.master.mark_loaded(entry.parameter);
  adopt_state(optimizer, std::move(state));
  GeneratorState::set(random);
  return metadata;
}

}  // namespace shardgrad
