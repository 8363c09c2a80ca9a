// Checks that hold for every kind of communicator.
#pragma once

#include <span>

#include "backends/api/communicator.h"

namespace testing {

/// Runs all_gather, all_to_all and reduce_scatter on seeded cuts whose ranges have any lengths,
/// many of them 0, and compares each element with the one that its position implies.
void check_uneven_cuts(shardgrad::detail::Communicator& communicator,
                       std::span<const shardgrad::Device> members);

}  // namespace testing
