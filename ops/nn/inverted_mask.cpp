#include "ops/nn/inverted_mask.h"

#include "backends/api/backend.h"
#include "framework/context/thread_state.h"
#include "framework/storage/copy_cache.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {
namespace {

// In a causal, windowed or packed mask a query sees itself and, mostly, the key before it. One that
// only leaves out each query's own key shows the key before, and so passes.
bool looks_inverted(const std::vector<uint8_t>& mask, int64_t size) {
  const auto sees = [&](int64_t query, int64_t key) { return mask[query * size + key] != 0; };
  bool hides_all_own = true, shows_all_later = true;
  int64_t first_blind = size;  // To its own key and the one before.
  for (int64_t query = size - 1; query >= 0; --query) {
    hides_all_own = hides_all_own && !sees(query, query);
    if (query > 0 && !sees(query, query) && !sees(query, query - 1)) first_blind = query;
    for (int64_t key = query + 1; shows_all_later && key < size; ++key) {
      shows_all_later = sees(query, key);
    }
  }
  // The second is a causal mask with padding in it.
  return (hides_all_own && first_blind < size) || (shows_all_later && first_blind < size - 1);
}

// With more keys than queries or fewer, it is not known which key is a query's own. But an inverted
// causal mask shows each query only the last keys, and fewer to each in turn.
bool looks_like_future(const std::vector<uint8_t>& mask, int64_t queries, int64_t keys) {
  int64_t seen = keys - 1;
  bool shrinks = false;
  for (int64_t query = 0; query < queries; ++query) {
    const std::span row(&mask[query * keys], keys);
    const int64_t count = keys - std::ranges::count(row, 0);
    if (!std::ranges::is_sorted(row) ||
        (query == 0 ? count > seen : count != std::max<int64_t>(seen - 1, 0)))
      return false;
    shrinks = shrinks || (query > 0 && count < seen);
    seen = count;
  }
  return shrinks;
}

}  // namespace

void refuse_inverted_mask(const Tensor& mask) {
  if (!mask.defined() || mask.dtype() != DType::boolean || thread_state.modes.dry_run) return;
  // PyTorch's layer takes no mask of four dimensions.
  if (mask.dim() < 2 || mask.dim() > 3 || mask.size(-2) < 2 || mask.numel() == 0) return;
  // Reading waits for a GPU, so the layers of a model read the mask that they share only once.
  const ValuePtr& value = value_of(mask);
  if (value->mesh().is_meta() || value->shards.empty() ||
      find_copy(*value, DType::uint8, Mapping{&Mesh::of(cpu())}, Keep::until_changed)) {
    return;
  }

  const OpScope scope("MultiheadAttention");
  const auto copy = std::make_shared<std::vector<uint8_t>>(mask.to_vector<uint8_t>());
  const int64_t queries = mask.size(-2);
  const int64_t keys = mask.size(-1);
  if (queries == keys ? looks_inverted(*copy, keys) : looks_like_future(*copy, queries, keys)) {
    fail<ValueError>(
        "the mask hides queries' own keys, as if true meant hidden, as in PyTorch's layer; here "
        "true means seen, so pass logical_not(mask), or .causal = true; if the mask is as you "
        "mean it, give it four dimensions");
  }
  // To read a split one is a collective, which every process must make.
  if (value->layout.mapping.is_replicated() && !value->mesh().backend().is_host()) {
    add_copy(*value, value_over(host_array(copy->data(), DType::uint8, mask.shape()), copy),
             Keep::until_changed);
  }
}

}  // namespace shardgrad::detail
