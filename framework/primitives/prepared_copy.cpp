#include "framework/primitives/prepared_copy.h"

#include "backends/api/process_group.h"
#include "framework/communication/agreement.h"
#include "framework/communication/transfer.h"
#include "framework/dispatch/dispatch.h"
#include "framework/storage/shards.h"

namespace shardgrad::detail {
namespace {

struct Upload {
  static constexpr std::string_view name = "copy_";
  ValuePtr source;
  uint64_t checksum;

  [[nodiscard]] auto attributes() const { return std::tie(checksum); }
  static void rule(Rule& rule) { rule.input(0, rule.factors_of(rule.shape(0))); }
  void kernel(const KernelCall& call) const {
    const Strided& out = call.in(0);
    Shape start;
    for (int64_t dim = 0; dim < out.rank(); ++dim) {
      start.push_back(call.range(call.in_layout(0), dim).start);
    }
    if (out.backend().is_host()) return read_window(out, start, *source);
    const ValuePtr packed = unpooled_value(out.dtype, out.shape, out.memory_order());
    read_window(packed->shards[0], start, *source);
    copy(out, packed->shards[0]);
  }
};

bool is_in_host_memory(const Mapping& mapping) {
  const Device device = mapping.mesh->devices[0];
  return !mapping.mesh->is_meta() && device.is_cpu() && ProcessGroup::of(device) == nullptr &&
         mapping.is_whole_or_split();
}

}  // namespace

PreparedCopy::PreparedCopy(Tensor target, Tensor source)
    : target_(std::move(target)), source_(std::move(source)) {
  const Value& to = *value_of(target_);
  const ValuePtr& from = value_of(source_);
  if (from->layout.mapping == to.layout.mapping) return;
  if (thread_state.modes.dry_run || to.mesh().is_meta() ||
      !is_in_host_memory(from->layout.mapping)) {
    source_ = source_.to(target_.mapping()).to(target_.dtype());
    return;
  }
  checksum_ = check_same_data(to.mesh(), from);
  check_room_to_upload(to);
}

void PreparedCopy::commit() const {
  if (!checksum_) {
    target_.copy_(source_);
    return;
  }
  write(Upload{value_of(source_), *checksum_}, 1, target_);
  report_collective(Collective::transfer, "", source_.numel() * element_size(source_.dtype()));
}

}  // namespace shardgrad::detail
