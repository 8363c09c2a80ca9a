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

}  // namespace

void refuse_inverted_mask(const Tensor& mask) {
  if (!mask.defined() || mask.dtype() != DType::boolean || thread_state.modes.dry_run) return;
  // PyTorch's layer takes no mask of four dimensions.
  if (mask.dim() < 2 || mask.dim() > 3 || mask.numel() == 0 || mask.size(-1) != mask.size(-2)) {
    return;
  }
  // Reading waits for a GPU, so the layers of a model read the mask that they share only once.
  const ValuePtr& value = value_of(mask);
  if (value->mesh().is_meta() || value->shards.empty() ||
      find_copy(*value, DType::uint8, Mapping{&Mesh::of(cpu())}, Keep::until_changed)) {
    return;
  }

  const OpScope scope("MultiheadAttention");
  const auto copy = std::make_shared<std::vector<uint8_t>>(mask.to_vector<uint8_t>());
  if (looks_inverted(*copy, mask.size(-1))) {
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
