#include "framework/io/safetensors.h"

#include <shardgrad/framework/io.h>
#include <strings.h>

#include <algorithm>

#include "framework/tensor/tensor_impl.h"
#include "framework/tensor/thread_state.h"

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
  std::vector<Range> whole;
  for (const int64_t size : entry(name).shape) whole.push_back({0, size});
  return read(name, whole);
}

Tensor SafetensorsReader::read(const std::string& name, const std::vector<Range>& window) const {
  const StoredArray& array = entry(name);
  bool fits = window.size() == array.shape.size();
  Shape start, shape;
  for (const Range& range : window) {
    fits = fits && 0 <= range.start && range.start <= range.stop &&
           range.stop <= array.shape[rank(shape)];
    start.push_back(range.start);
    shape.push_back(fits ? length(range) : 0);
  }
  if (!fits) {
    fail<IndexError>("[{}] is no window of {}, of shape {}", join(window), in_quotes(name),
                     array.shape);
  }
  const ValuePtr value = allocate({array.type->dtype, shape, Mapping{&Mesh::of(cpu())}});
  read_array(value->pieces[0], start, file_, array);
  return TensorImpl::make(value);
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     std::vector<NamedSpec> entries, const Metadata& metadata)
    : file_(path), entries_(std::move(entries)) {
  file_.write(safetensors_header(entries_, metadata));
}

void SafetensorsWriter::write(const Tensor& tensor) {
  if (written_ == entries_.size()) fail<ValueError>("the header has only {} tensors", written_);
  const auto& [name, spec] = entries_[written_];
  if (tensor.spec() != spec) {
    fail<ValueError>("the header has {} as {}, not {}", in_quotes(name), spec, tensor.spec());
  }
  write_array(file_, tensor);
  ++written_;
}

void SafetensorsWriter::commit() {
  if (written_ < entries_.size()) {
    fail<ValueError>("the tensor {} was never written", in_quotes(entries_[written_].name));
  }
  file_.commit();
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
  std::ranges::stable_sort(entries, std::greater(),
                           [](const NamedSpec& entry) { return element_size(entry.spec.dtype); });
  SafetensorsWriter writer(path, entries, metadata);
  for (const NamedSpec& entry : entries) writer.write(tensors.at(entry.name));
  writer.commit();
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
