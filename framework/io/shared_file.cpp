#include "framework/io/shared_file.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "backends/api/backend.h"
#include "backends/api/process_group.h"
#include "framework/communication/reshard.h"
#include "framework/communication/transfer.h"
#include "framework/io/staged_tensor.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {
namespace {

constexpr int64_t kWord = 8, kLargestBlock = int64_t{4} << 20;

// A block and the communicator's copy of it are together no larger than the largest tensor.
Block block_for(std::span<const NamedTensor> tensors) {
  int64_t largest = 0;
  for (const auto& [name, tensor] : tensors) {
    largest = std::max(largest, tensor.numel() * element_size(tensor.dtype()));
  }
  return {LocalDevice::of(cpu()), std::clamp(largest / 2 / kWord * kWord, kWord, kLargestBlock)};
}

// Of the positions that hold the same elements, one speaks for all.
bool is_first_replica(const Mapping& mapping, int64_t position) {
  for (size_t axis = 0; axis < mapping.mesh->axis_count(); ++axis) {
    if (!mapping.axes[axis].is_sharded() && mapping.mesh->coordinate(position, axis) != 0) {
      return false;
    }
  }
  return true;
}

// Brings the blocks of one value to the process that writes, which is the job's first.
class Gatherer {
 public:
  explicit Gatherer(const Value& value) : value_(value) {
    ProcessGroup* job = job_of(value.mesh());
    if (job == nullptr) return;
    std::vector<int> ranks = owners_of(value.mesh());
    if (ranks[0] != 0) {
      ranks.insert(ranks.begin(), 0);
    } else if (ranks.size() == 1 || value.layout.mapping.is_replicated()) {
      return;
    }
    if (!std::ranges::binary_search(ranks, job->rank())) return;
    for (const int rank : ranks) hosts_.push_back(job->on_rank(cpu(), rank));
    communicator_ = job->make_communicator(hosts_);
  }

  [[nodiscard]] bool communicates() const { return communicator_ != nullptr; }

  // Each byte is zero in all processes but one, so a sum of words is the block, bit for bit.
  void gather(const Strided& block, const Shape& start) const {
    if (!communicates()) return read_window(block, start, value_);
    const Strided words = host_array(block.data, DType::int64, {ceil_div(block.bytes(), kWord)});
    std::memset(words.data, 0, words.bytes());
    const std::vector<int64_t>& positions = value_.mesh().local_positions;
    for (size_t shard = 0; shard < positions.size(); ++shard) {
      if (is_first_replica(value_.layout.mapping, positions[shard])) {
        read_overlap(block, start, value_, shard);
      }
    }
    const Exchange exchange{{&words}, {&words}};
    Processes(hosts_).collective("a gather of " + describe(value_.layout), 0, [&] {
      wait_for(communicator_->all_reduce({&exchange, 1}, Combine::sum));
    });
  }

 private:
  const Value& value_;
  std::vector<Device> hosts_;
  std::unique_ptr<Communicator> communicator_;
};

}  // namespace

Processes processes_of(std::span<const Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    const Mesh& mesh = *layout_of(tensor).mapping.mesh;
    if (job_of(mesh) != nullptr) return Processes(hosts_of_job(mesh));
  }
  return {};
}

bool can_write_alone(std::span<const NamedTensor> tensors) {
  std::map<const Mesh*, bool> are_whole;
  for (const auto& [name, tensor] : tensors) {
    const Mapping& mapping = layout_of(tensor).mapping;
    if (job_of(*mapping.mesh) == nullptr) continue;
    are_whole.try_emplace(mapping.mesh, true).first->second &= mapping.is_replicated();
  }
  std::map<int, size_t> meshes_held;
  for (const auto& [mesh, is_whole] : are_whole) {
    const std::vector<int> ranks = owners_of(*mesh);
    if (ranks.size() > 1 && !is_whole) return false;
    for (const int rank : ranks) {
      if (++meshes_held[rank] == are_whole.size()) return true;
    }
  }
  return are_whole.empty();
}

void write_together(const std::filesystem::path& path, std::vector<NamedTensor> tensors,
                    const Metadata& metadata) {
  const Immediately now;  // The host reads the buffer itself.
  // Wider elements first keeps every tensor aligned.
  std::ranges::stable_sort(tensors, std::greater(), [](const NamedTensor& entry) {
    return element_size(entry.tensor.dtype());
  });
  Tensors all;
  for (const NamedTensor& entry : tensors) all.push_back(entry.tensor);
  const Processes processes = processes_of(all);
  std::optional<AtomicFile> file;
  Block buffer;
  processes.together([&] {
    std::vector<NamedSpec> entries;
    for (const auto& [name, tensor] : tensors) {
      check_has_values(layout_of(tensor));
      entries.push_back({name, tensor.spec()});
    }
    buffer = block_for(tensors);
    if (processes.is_first()) file.emplace(path).write(safetensors_header(entries, metadata));
  });

  for (const NamedTensor& entry : tensors) {
    ValuePtr value = value_of(entry.tensor);
    if (const Mapping& mapping = value->layout.mapping; mapping.has(Use::partial)) {
      value = reshard(value, mapping.reduced(), Sharing::allowed);
    }
    const Layout& layout = value->layout;
    const Gatherer gatherer(*value);
    const auto write_block = [&](const Shape& start, const Shape& size) {
      const Strided block = host_array(buffer.data(), layout.dtype, size);
      if (file || gatherer.communicates()) gatherer.gather(block, start);
      processes.together([&] {
        if (file) file->write(block.data, block.bytes());
      });
    };
    for_each_block(layout.shape, buffer.bytes() / element_size(layout.dtype), write_block);
  }
  processes.together([&] {
    if (file) file->commit();
  });
}

void read_together(const Processes& processes, const SafetensorsReader& reader,
                   std::span<const NamedTensor> tensors) {
  for (const NamedTensor& entry : tensors) refresh(*TensorImpl::of(entry.tensor)->value);
  std::vector<StagedTensor> staged;
  processes.together([&] {
    for (const auto& [name, tensor] : tensors) {
      staged.emplace_back(value_of(tensor), reader.file(), reader.entry(name));
    }
  });
  const auto target = [&](size_t i) -> const Value& {
    return *TensorImpl::of(tensors[i].tensor)->value;
  };
  processes.together([&] {
    for (size_t i = 0; i < staged.size(); ++i) {
      if (!target(i).storage->links) staged[i].commit();
    }
  });
  // One at a time, since a mirror may also hold another target's elements, and would send them
  // back.
  for (size_t i = 0; i < staged.size(); ++i) {
    if (!target(i).storage->links) continue;
    refresh(target(i));
    processes.together([&] { staged[i].commit(); });
    write_back(target(i));
  }
}

}  // namespace shardgrad::detail
