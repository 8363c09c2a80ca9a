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
    const std::byte* const first = address_for_host(*bytes, Access::read);
    digest.add(std::string_view(reinterpret_cast<const char*>(first), bytes->bytes()));
  }
  return digest.value();
}

uint64_t address_of(const Value& value) {
  Digest digest(value.storage.get(), value.root()->version.load(), value.layout.shape);
  for (const Strided& shard : value.shards) digest.add(std::tie(shard.data, shard.strides));
  return digest.value();
}

}  // namespace

uint64_t Provenance::of(const ValuePtr& value) {
  const std::shared_ptr<Storage>& storage = value->root();
  // A pointer that was taken between two runs must not make them look different.
  if (storage->exposed && !outside_.contains(storage) && value->mesh().is_all_local() &&
      value->mesh().backend().is_host()) {
    return contents_of(*value);
  }
  const auto made = made_.find(value);
  if (made == made_.end()) {
    if (!is_new(*value)) {
      outside_.insert(storage);
      if (!has_run_ && !storage->exposed) read_.try_emplace(value.get(), value);
    }
    return address_of(*value);
  }
  const auto [provenance, version] = made->second;
  if (version == storage->version) return provenance;
  return Digest(provenance, storage->version - version, writes_[storage]).value();
}

void Provenance::note(const ValuePtr& value, uint64_t provenance) {
  made_[value] = {provenance, value->root()->version};
}

void Provenance::note(const OpEvent& op) {
  const auto value = [](const Tensor& tensor) -> const ValuePtr& {
    return TensorImpl::of(tensor)->value;
  };
  const std::optional<Digest> digest = op.digest();
  Digest call = digest.value_or(Digest());
  uint64_t last = 0;
  for (const Tensor* input : op.inputs) {
    last = input->defined() ? of(value(*input)) : 0;
    call.add(last);
  }
  for (const Tensor* target : op.inputs.first(op.written)) {
    if (!is_new(*value(*target))) continue;
    uint64_t& writes = writes_[value(*target)->root()];
    writes = Digest(writes, call.value()).value();
  }
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    const ValuePtr& output = value(op.outputs[i]);
    note(output, digest ? Digest(call.value(), i).value() : last);
    const auto is_base = [&](const Tensor* input) {
      return input->defined() && value(*input)->root() == output->root();
    };
    if (std::ranges::none_of(op.inputs, is_base)) new_.insert(output->root());
  }
}

bool Provenance::was_overwritten() const {
  return std::ranges::any_of(read_, [](const auto& read) { return read.second.was_overwritten(); });
}

void Provenance::end_run() {
  new_.clear();
  has_run_ = true;
  const auto is_gone = [](const auto& entry) { return entry.first.expired(); };
  std::erase_if(made_, is_gone);
  std::erase_if(writes_, is_gone);
}

}  // namespace shardgrad::detail
