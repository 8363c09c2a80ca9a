#pragma once

namespace shardgrad::detail {

/// Like set_num_threads, but a number that the program has chosen stands.
void set_default_threads(int count);

}  // namespace shardgrad::detail
