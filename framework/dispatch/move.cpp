// The path of `to`: a copy in the layout that the program asked for.
#include "framework/communication/lineage.h"
#include "framework/communication/processes.h"
#include "framework/communication/reshard.h"
#include "framework/dispatch/operands.h"
#include "framework/dispatch/recorded_op.h"
#include "framework/dispatch/sent_parameters.h"

namespace shardgrad::detail {
namespace {

struct Move : PassesGradient {
  static constexpr bool keeps_values = true;
  std::string_view name;
};

}  // namespace

Tensor move(std::string_view name, const Tensor& x, const Mapping& target) {
  const Move op{{}, name};
  const AnyOp any = erased(op);
  const Tensor* input = &x;
  OpCall call(any, {&input, 1});
  call.rule.preferred = target;
  call.mesh = target.mesh;
  return call.run([&] {
    for (const Mesh* mesh : {call.rule.layout(0).mapping.mesh, target.mesh}) {
      if (!mesh->is_all_local()) report_queued_failure(*mesh, false);
    }
    {
      // The result may be written to, so it is never a cached copy itself.
      const CollectivesFor note(x);
      ValuePtr cached = cached_source(call, 0, target);
      if (!cached && is_observed()) cached = SentParameters::find_or_send(x, target);
      call.replace_operand(0, reshard(cached ? cached : call.operand(0), target, Sharing::never));
    }
    if (!target.mesh->is_all_local()) set_lineage(*call.operands[0], call.lineage());
    if (target.mesh->is_meta()) record_copy(*call.operands[0], TensorImpl::of(x)->value);
    Tensor result = TensorImpl::make(call.operand(0));
    call.report(0, {&result, 1}, true);
    call.record({&result, 1});
    return result;
  });
}

}  // namespace shardgrad::detail
