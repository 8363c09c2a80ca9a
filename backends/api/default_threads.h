#pragma once

namespace shardgrad::detail {

/// Like set_num_threads, but a number that the program has chosen stands. The CPU back end defines
/// both, and a launcher of processes calls this one.
void set_default_threads(int count);

}  // namespace shardgrad::detail
