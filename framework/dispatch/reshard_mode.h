// What a ReshardGuard does: it warns of, or refuses, communication that was not asked for.
#pragma once

#include "framework/dispatch/op_call.h"

namespace shardgrad::detail {

/// For a call whose layouts have been chosen. `found` has where its inputs count as being. Nothing
/// has moved yet, so an op that is refused has cost nothing.
void report_implicit_collectives(const OpCall& call, std::span<const InputSharding> found);

/// The same for a mirror that is about to be refreshed or, if `is_written`, to be written back.
void report_mirror_collectives(const Value& mirror, bool is_written);

}  // namespace shardgrad::detail
