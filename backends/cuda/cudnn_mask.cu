#include "backends/cuda/cudnn_mask.h"

#include "backends/api/backend.h"
#include "backends/cuda/cudnn_graph.h"
#include "backends/cuda/threads.h"

namespace shardgrad::detail::cuda::cudnn {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
// The least that a hidden key's score is lowered by. It is no more than it need be, since cuDNN
// subtracts such scores from each other. Beside this one a float32 still has 7 bits of fraction.
constexpr float kLeastDepth = 65536, kMostDepth = 1e30;
// A row whose largest entry is further from 0 is shifted by it, which leaves its softmax as it is.
// That is exact for every entry that is near enough to the largest to have any weight.
constexpr float kLargestPeak = 8192;

struct MaskRows {
  Walk rows;  // Over the bias, the mask, `first_seen` and the queries' numbers.
  Floats bias;
  Array mask;
  int64_t* first_seen;
  const float* largest;  // The size of the largest element of q, and of k.
  float reach;           // No score is further from 0 than this times those two.
  int team;
  int64_t mask_step, keys, padded_keys;
  int64_t last_visible;  // To the first row.
};

__global__ void __launch_bounds__(kBlockThreads) write_bias(MaskRows job) {
  const Team team(job.team, job.rows.count());
  const Loop::Offsets at = job.rows.offsets(team.task);
  const bool is_boolean = job.mask.dtype() == DType::boolean;
  const int64_t visible = team.active ? std::min(job.keys, job.last_visible + at[3] + 1) : 0;
  const auto entry_at = [&](int64_t key) {
    return job.mask.load<float>(at[1] + key * job.mask_step);
  };
  float shift = 0;
  if (!is_boolean) {
    float peak = kMinusInfinity;
    for (int64_t key = team.member; key < visible; key += team.size) {
      peak = fmaxf(peak, entry_at(key));
    }
    peak = team.combine(Combine::max, peak);
    if (std::isfinite(peak) && std::abs(peak) > kLargestPeak) shift = peak;
  }
  const float depth = 16 * job.reach * job.largest[0] * job.largest[1];
  const float hidden = -fminf(fmaxf(depth, kLeastDepth), kMostDepth);
  int64_t first_seen = INT64_MAX;
  for (int64_t key = team.member; team.active && key < job.padded_keys; key += team.size) {
    float entry = kMinusInfinity;
    if (key < visible) {
      entry = entry_at(key);
      if (is_boolean) entry = entry != 0 ? 0 : float{kMinusInfinity};
    }
    if (entry == kMinusInfinity) {
      entry = hidden;
    } else {
      first_seen = std::min(first_seen, key);
      // A finite entry stays far above a hidden one.
      if (std::isfinite(entry)) entry = fmaxf(entry - shift, 0.75F * hidden);
    }
    job.bias.store(at[0] + key, entry);
  }
  first_seen = team.combine(Combine::min, first_seen);
  if (team.active && team.member == 0) job.first_seen[at[2]] = first_seen;
}

struct QueryRows {
  Walk rows;  // Over `out`, `log_sum`, `first_seen` and the queries' numbers.
  Floats out, log_sum;
  const int64_t* first_seen;
  int64_t out_step, width;
  int64_t last_visible;  // To the first query.
};

__global__ void __launch_bounds__(kBlockThreads) clear_rows(QueryRows job) {
  if (thread_number() >= job.rows.count()) return;
  const Loop::Offsets at = job.rows.offsets(thread_number());
  if (job.first_seen[at[2]] <= job.last_visible + at[3]) return;
  job.log_sum.store(at[1], float{kMinusInfinity});
  for (int64_t i = 0; i < job.width; ++i) job.out.store(at[0] + i * job.out_step, 0.0F);
}

Shape with_width(const Shape& shape, int64_t width) {
  return {shape[0], shape[1], shape[2], width};
}

}  // namespace

MaskBias::MaskBias(const Attention& attention, const Strided& mask)
    : padded_(*mask.device, DType::bfloat16,
              with_width(mask.shape,
                         round_up(mask.shape[3], kAlignment / element_size(DType::bfloat16)))),
      first_seen_(*mask.device, DType::int64, with_width(mask.shape, 1)),
      bias_(padded_->sliced(3, 0, mask.shape[3])) {
  const Scratch largest(*mask.device, DType::float32, {2, 1, 1, 1});
  for (const int64_t i : {0, 1}) {
    const Strided& values = i == 0 ? attention.q : attention.k;
    mask.backend().reduce(largest->sliced(0, i, 1), Combine::max,
                          {Formula::abs, DType::float32, {values}}, values.shape);
  }
  const std::optional<int64_t> first_query = attention.first_query;
  const Strided queries = counter(first_seen_->shape, 2);
  const bool is_causal = first_query && mask.shape[2] > 1;
  const MaskRows job{
      .rows = Walk(Loop(first_seen_->shape, {&bias_, &mask, &*first_seen_, &queries}, 0)),
      .bias = bias_,
      .mask = mask,
      .first_seen = operand<int64_t>(*first_seen_),
      .largest = operand<float>(*largest),
      .reach = static_cast<float>(attention.scale * attention.q.shape[3]),
      .team = Team::size_for(padded_->shape[3]),
      .mask_step = mask.strides[3],
      .keys = mask.shape[3],
      .padded_keys = padded_->shape[3],
      .last_visible = is_causal ? *first_query : mask.shape[3]};
  run_threads(mask, job.rows.count() * job.team, write_bias, job);
}

void MaskBias::clear_blind_rows(const Attention& attention) const {
  const Strided& out = attention.out;
  const Shape shape = with_width(out.shape, 1);
  const Strided log_sum = attention.log_sum.viewed(shape);
  const Strided queries = counter(shape, 2);
  const QueryRows job{.rows = Walk(Loop(shape, {&out, &log_sum, &*first_seen_, &queries}, 1)),
                      .out = out,
                      .log_sum = log_sum,
                      .first_seen = operand<int64_t>(*first_seen_),
                      .out_step = out.strides[3],
                      .width = out.shape[3],
                      .last_visible = attention.first_query.value_or(bias_.shape[3])};
  run_threads(out, job.rows.count(), clear_rows, job);
}

}  // namespace shardgrad::detail::cuda::cudnn
