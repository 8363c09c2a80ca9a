#include "framework/io/safetensors.h"

#include <shardgrad/framework/io.h>
#include <strings.h>

#include <algorithm>

#include "framework/context/thread_state.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad {
namespace detail {
namespace {

StateDict load_indexed(const std::filesystem::path& path) {
  const InputFile index(path);
  const auto files = read_safetensors_index(index);
  // Check every file before loading any. Each is opened again later, as there may be thousands.
  for (const auto& [file, names] : files) {
    const SafetensorsReader reader(path.parent_path() / file);
    for (const std::string& name : names) {
      if (reader.entries().contains(name)) continue;
      index.reject("it puts {} in {}, which has no such tensor", in_quotes(name),
                   in_quotes(file.native()));
    }
  }
  StateDict tensors;
  for (const auto& [file, names] : files) {
    const SafetensorsReader reader(path.parent_path() / file);
    for (const std::string& name : names) tensors.emplace(name, reader.read(name));
  }
  return tensors;
}

}  // namespace

const StoredArray& SafetensorsReader::entry(const std::string& name) const {
  const auto found = entries().find(name);
  if (found == entries().end()) file_.reject("it has no tensor {}", in_quotes(name));
  return found->second;
}

Tensor SafetensorsReader::read(const std::string& name) const {
  const StoredArray& array = entry(name);
  const ValuePtr value = allocate({array.type->dtype, array.shape, Mapping{&Mesh::of(cpu())}});
  read_array(value->shards[0], filled(rank(array.shape), 0), file_, array);
  return TensorImpl::make(value);
}

}  // namespace detail

using namespace detail;

void save_safetensors(const std::filesystem::path& path, const StateDict& tensors,
                      const std::map<std::string, std::string>& metadata) {
  const OpScope scope("save_safetensors");
  std::vector<NamedSpec> entries;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined()) fail<ValueError>("the tensor {} is undefined", in_quotes(name));
    entries.push_back({name, tensor.spec()});
  }
  // Wider elements first keeps every tensor aligned.
  std::ranges::stable_sort(entries, std::greater(),
                           [](const NamedSpec& entry) { return element_size(entry.spec.dtype); });
  AtomicFile file(path);
  file.write(safetensors_header(entries, metadata));
  for (const NamedSpec& entry : entries) write_array(file, tensors.at(entry.name));
  file.commit();
}

StateDict load_safetensors(const std::filesystem::path& path) {
  const OpScope scope("load_safetensors");
  if (strcasecmp(path.extension().c_str(), ".json") == 0) return load_indexed(path);
  const SafetensorsReader reader(path);
  StateDict tensors;
  for (const auto& [name, array] : reader.entries()) tensors.emplace(name, reader.read(name));
  return tensors;
}

}  // namespace shardgrad
