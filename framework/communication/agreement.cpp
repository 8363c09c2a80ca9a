#include "framework/communication/agreement.h"

#include "backends/api/backend.h"
#include "backends/base/hash.h"
#include "backends/base/on_host.h"
#include "framework/communication/processes.h"
#include "framework/communication/transfer.h"
#include "framework/context/thread_state.h"

namespace shardgrad::detail {
namespace {

constexpr std::string_view kDataAdvice =
    "Give every process the same values, and the same manual_seed before it makes a model. To "
    "make one tensor of each process's own rows, call data::from_local_rows";

bool is_checked(const Mesh& mesh) {
  return !thread_state.modes.dry_run && Processes(mesh).checks_calls();
}

// Of the elements that `read` puts in a row-major array on the host.
uint64_t hash_of_copy(DType dtype, const Shape& shape, FunctionRef<void(const Strided&)> read) {
  const int64_t count = numel(shape);
  std::string bytes = on_host(count, [&] { return std::string(count * element_size(dtype), 0); });
  if (count > 0) read(host_array(bytes.data(), dtype, shape));
  return hash_of(bytes);
}

uint64_t hash_of_elements(const Strided& array) {
  if (array.backend().is_host() && array.is_contiguous()) {
    const std::byte* const bytes = address_for_host(array, Access::read);
    return hash_of({reinterpret_cast<const char*>(bytes), static_cast<size_t>(array.bytes())});
  }
  return hash_of_copy(array.dtype, array.shape, [&](const Strided& out) { copy(out, array); });
}

uint64_t check_hash(const Mesh& mesh, const TensorSpec& spec, uint64_t hash) {
  Processes(mesh).check_arguments("upload", format("{} with checksum {:016x}", spec, hash),
                                  "put different data on a mesh", kDataAdvice);
  return hash;
}

}  // namespace

uint64_t check_same_data(const Mesh& mesh, const Strided& array) {
  if (!is_checked(mesh)) return 0;
  return check_hash(mesh, {array.dtype, array.shape}, hash_of_elements(array));
}

uint64_t check_same_data(const Mesh& mesh, const ValuePtr& value) {
  if (!is_checked(mesh)) return 0;
  const ValuePtr whole = readable(value);
  if (whole->layout.mapping.is_replicated()) return check_same_data(mesh, whole->shards[0]);
  const auto& [dtype, shape, mapping] = whole->layout;
  const auto read = [&](const Strided& out) { read_window(out, filled(out.rank(), 0), *whole); };
  return check_hash(mesh, {dtype, shape}, hash_of_copy(dtype, shape, read));
}

void check_replicas(const Layout& layout, std::span<const Strided> shards) {
  const Mesh& mesh = *layout.mapping.mesh;
  if (!is_checked(mesh)) return;
  for (size_t axis = 0; axis < mesh.axis_count(); ++axis) {
    if (!layout.mapping.axes[axis].is_replicated() || !spans_processes(mesh, axis)) continue;
    std::vector<uint64_t> hashes(mesh.size());
    for (size_t i = 0; i < shards.size(); ++i) {
      hashes[mesh.local_positions[i]] = hash_of_elements(shards[i]);
    }
    Processes(mesh).sum(hashes);
    const int64_t stride = row_major_strides(mesh.shape)[static_cast<int64_t>(axis)];
    for (int64_t at = 0; at < mesh.size(); ++at) {
      if (mesh.coordinate(at, axis) == 0 || hashes[at] == hashes[at - stride]) continue;
      fail<ValueError>("{} is replicated along {}, but the shards for {} and {} differ",
                       describe(layout), in_quotes(mesh.names[axis]), mesh.devices[at - stride],
                       mesh.devices[at]);
    }
  }
}

void check_same_draw(const Mesh& mesh, Draw draw) {
  if (!is_checked(mesh)) return;
  Processes(mesh).check_arguments(
      "random draw", format("seed {} after {} draws", draw.seed, draw.number),
      "would draw different random numbers",
      "Give manual_seed the same seed in every process: each shard gets its own numbers from it. "
      "For numbers that one process alone draws, use a Generator and a RandomGuard");
}

}  // namespace shardgrad::detail
