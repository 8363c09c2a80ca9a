// What a ReshardGuard does: it warns of, or refuses, communication that was not asked for.
#pragma once

#include "framework/dispatch/op_call.h"

namespace shardgrad::detail {

/// For a call whose layouts have been chosen. `found` has where its inputs count as being. Nothing
/// has moved yet, so an op that is refused has cost nothing.
void report_implicit_collectives(const OpCall& call, std::span<const InputSharding> found);

}  // namespace shardgrad::detail
