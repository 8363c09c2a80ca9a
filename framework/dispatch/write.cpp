// The path of an op that changes its first inputs in place.
#include "framework/communication/lineage.h"
#include "framework/communication/reshard.h"
#include "framework/dispatch/operands.h"
#include "framework/dispatch/recorded_op.h"
#include "framework/dispatch/reshard_mode.h"

namespace shardgrad::detail {
namespace {

void check_writable(const Value& target, bool is_fill) {
  if (target.read_only) fail<ValueError>("{} is read-only", describe(target.layout));
  if (!is_fill && target.repeats_elements()) {
    fail<ValueError>("cannot write to {}, whose elements share memory; clone() it first",
                     describe(target.layout));
  }
}

// An element-wise kernel may read the very element that it writes, but no other of that array.
bool would_clobber(const Value& target, const Value& source) {
  const Storage& written = *target.storage;
  const Storage& read = *source.storage;
  if (&written != &read && !written.is_shared_outside() && !read.is_shared_outside()) return false;
  for (size_t i = 0; i < target.shards.size(); ++i) {
    const Strided& to = target.shards[i];
    const Strided& from = source.shards[i];
    const bool identical = to.data == from.data && to.dtype == from.dtype &&
                           to.shape == from.shape && to.strides == from.strides;
    if (!identical && to.overlaps(from)) return true;
  }
  return false;
}

void copy_clobbered_operands(OpCall& call, size_t written) {
  for (size_t target = 0; target < written; ++target) {
    for (size_t i = written; i < call.operands.size(); ++i) {
      const Value* source = call.operands[i];
      if (source != nullptr && would_clobber(*call.operands[target], *source)) {
        call.replace_operand(i, compact_copy(*source));
      }
    }
  }
}

// Arithmetic needs the sum of a Partial's parts, so such a target is written to through a mirror.
void place_for_write(OpCall& call) {
  if (const Layout& target = call.operands[0]->layout; !target.mapping.is_whole_or_split()) {
    check_known(target);
    call.replace_operand(0, make_mirror(call.operand(0), target.mapping.reduced()));
  }
  follow_target(call);
  if (!call.choice.keeps_inputs()) reshard_operands(call);
}

}  // namespace

void dispatch_write(const AnyOp& op, size_t written, Inputs inputs) {
  OpCall call(op, inputs);
  call.run([&] {
    for (size_t i = 0; i < written; ++i) {
      static_cast<void>(call.rule.layout(i));  // It must be defined.
      check_writable(*call.operands[i], inputs.size() == 1);
      if (call.operands[i]->storage->links) report_mirror_collectives(*call.operands[i], true);
    }
    if (is_observed() && was_written_earlier(*call.operands[0])) return;
    call.mesh = &call.operands[0]->mesh();
    const Value& first = *call.operands[0];
    std::shared_ptr<RecordedOp> record = first.recipe && written == 1 ? op_to_write(call) : nullptr;
    if (op.type.rule != nullptr) place_for_write(call);
    const std::optional lineage =
        call.mesh->is_all_local() ? std::nullopt : std::optional(call.lineage());
    copy_clobbered_operands(call, written);

    const std::span<const Value* const> targets(call.operands.data(), written);
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): an op's name is a literal.
    for (const Value* target : targets) mark_written(*target->storage, op.name.data());
    call.run_kernel({});
    for (const Value* target : targets) {
      if (lineage) set_lineage(*target, *lineage);
      if (target->storage->links) write_back(*target);
    }
    if (record) finish_write(std::move(record), first);
    call.report(written, {}, true);
  });
}

}  // namespace shardgrad::detail
