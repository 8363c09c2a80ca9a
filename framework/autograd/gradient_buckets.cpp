#include "framework/autograd/gradient_buckets.h"

#include <algorithm>

#include "framework/context/observer.h"
#include "framework/primitives/copies.h"

namespace shardgrad::detail {
namespace {

bool has_step(const Layout& from, const Mapping& to, ReshardStep::Kind kind) {
  return std::ranges::count(plan_reshard(from, to).steps, kind, &ReshardStep::kind) > 0;
}

}  // namespace

bool GradientBuckets::suits(const Layout& from, const Mapping& to) {
  return Bucket::can_move(from, to) &&
         !(from.mapping.has(Use::sharded) && has_step(from, to, ReshardStep::Kind::all_gather));
}

void GradientBuckets::add(Tensor gradient, const Mapping& target, Receiver receiver,
                          Receiver refund) {
  if (!is_exclusive(gradient)) gradient = row_major_copy(gradient);
  const Layout layout = layout_of(gradient);
  auto entry = std::ranges::find_if(
      filling_, [&](const Entry& each) { return each.bucket.accepts(layout, target); });
  if (entry == filling_.end()) {
    entry = filling_.emplace(entry);
    entry->scatters = has_step(layout, target, ReshardStep::Kind::reduce_scatter);
  }
  entry->receivers.push_back(std::move(receiver));
  entry->refunds.push_back(std::move(refund));
  entry->bucket.add(value_of(gradient.take()), target);
  entry->bytes += whole_bytes(layout);
  if (entry->bytes >= (entry->scatters ? sharded_bucket_bytes(sharded_bytes_) : kLargestBucket)) {
    start(entry);
  }
}

void GradientBuckets::start(Entries::iterator entry) {
  // Whole gradients are held until they have been scattered, so one bucket does that at a time.
  if (entry->scatters) {
    const auto earlier = std::ranges::find(started_, true, &Entry::scatters);
    if (earlier != started_.end()) finish(earlier);
  }
  const int64_t start_ns = is_observed() ? now_ns() : 0;
  entry->bucket.start();
  started_.splice(started_.end(), filling_, entry);
  if (!is_observed()) return;
  const std::vector<ValuePtr>& gradients = entry->bucket.values();
  int64_t bytes = 0;
  std::vector<const Value*> written;
  for (const ValuePtr& gradient : gradients) {
    bytes += gradient->local_bytes();
    written.push_back(gradient.get());
  }
  const std::string_view name = entry->scatters ? "reduce_scatter" : "all_reduce";
  for_each_observer([&](Observer& each) {
    each.on_work({name, gradients[0]->mesh(), start_ns, bytes, {}, written});
  });
}

void GradientBuckets::finish(Entries::iterator entry) {
  entry->bucket.wait();
  hand_over(entry->bucket, entry->receivers);
  started_.erase(entry);
}

// Each value goes once, even if a receiver throws.
void GradientBuckets::hand_over(Bucket& bucket, const Receivers& receivers) {
  for (size_t i = 0; i < bucket.values().size(); ++i) {
    ValuePtr& value = bucket.values()[i];
    if (value && receivers[i]) receivers[i](TensorImpl::make(std::move(value)));
  }
}

void GradientBuckets::finish_older() {
  while (started_.size() > 1) finish(started_.begin());
}

void GradientBuckets::finish() {
  while (!filling_.empty()) start(filling_.begin());
  while (!started_.empty()) finish(started_.begin());
}

void GradientBuckets::give_up() {
  for (Entry& entry : std::exchange(filling_, {})) hand_over(entry.bucket, entry.refunds);
  finish();
}

}  // namespace shardgrad::detail
