#include "framework/autograd/provenance.h"

#include "backends/api/backend.h"
#include "backends/api/staged.h"

namespace shardgrad::detail {
namespace {

// Writes through a raw pointer leave no trace but the values themselves.
uint64_t contents_of(const Value& value) {
  Digest digest(value.layout.dtype, value.layout.shape);
  for (const Strided& shard : value.shards) {
    const Staged bytes = Staged::input(shard, shard.dtype, Staged::Layout::row_major);
    digest.add(std::string_view(bytes->as<const char>(), bytes->bytes()));
  }
  return digest.value();
}

uint64_t address_of(const Value& value) {
  Digest digest(value.storage.get(), value.storage->version.load(), value.layout.shape);
  for (const Strided& shard : value.shards) digest.add(std::tie(shard.data, shard.strides));
  return digest.value();
}

}  // namespace

uint64_t Provenance::of(const ValuePtr& value) {
  const Storage& storage = *value->storage;
  // A pointer that was taken between two runs must not make them look different.
  if (storage.exposed && !outside_.contains(value->storage) && value->mesh().is_all_local() &&
      value->mesh().device_of(0).backend().is_host()) {
    return contents_of(*value);
  }
  const auto made = made_.find(value);
  if (made == made_.end()) {
    if (!is_new(*value)) outside_.insert(value->storage);
    return address_of(*value);
  }
  const auto [provenance, version] = made->second;
  if (version == storage.version) return provenance;
  return Digest(provenance, storage.version - version, writes_[value->storage]).value();
}

void Provenance::note(const ValuePtr& value, uint64_t provenance) {
  made_[value] = {provenance, value->storage->version};
}

void Provenance::note(std::optional<Digest> op, Inputs inputs, size_t written,
                      std::span<const Tensor> outputs) {
  Digest call = op.value_or(Digest());
  uint64_t last = 0;
  for (const Tensor* input : inputs) {
    last = input->defined() ? of(TensorImpl::of(*input)->value) : 0;
    call.add(last);
  }
  for (const Tensor* target : inputs.first(written)) {
    if (!is_new(*value_of(*target))) continue;
    uint64_t& writes = writes_[value_of(*target)->storage];
    writes = Digest(writes, call.value()).value();
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const ValuePtr& value = TensorImpl::of(outputs[i])->value;
    note(value, op ? Digest(call.value(), i).value() : last);
    const auto is_base = [&](const Tensor* input) {
      return input->defined() && TensorImpl::of(*input)->value->storage == value->storage;
    };
    if (std::ranges::none_of(inputs, is_base)) new_.insert(value->storage);
  }
}

void Provenance::end_run() {
  new_.clear();
  const auto is_gone = [](const auto& entry) { return entry.first.expired(); };
  std::erase_if(made_, is_gone);
  std::erase_if(writes_, is_gone);
}

}  // namespace shardgrad::detail
