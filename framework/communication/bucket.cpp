#include "framework/communication/bucket.h"

#include <algorithm>

#include "framework/communication/lineage.h"

namespace shardgrad::detail {

using Kind = ReshardStep::Kind;

bool Bucket::can_move(const Layout& from, const Mapping& to) {
  if (from.mapping == to || from.mapping.mesh != to.mesh || from.mapping.has(Use::unknown)) {
    return false;
  }
  return std::ranges::all_of(plan_reshard(from, to).steps, [](const ReshardStep& step) {
    return step.kind == Kind::relabel || (step.communicates() && step.kind != Kind::all_to_all);
  });
}

bool Bucket::accepts(const Layout& from, const Mapping& to) const {
  if (values_.empty()) return true;
  const Layout& first = values_[0]->layout;
  if (from.dtype != first.dtype || to.mesh != first.mapping.mesh) return false;
  const auto& steps = plans_[0].steps;
  if (from.mapping == first.mapping && !steps.empty() && to == steps.back().result) return true;
  const auto what = [](const ReshardStep& step) { return std::pair(step.kind, step.axis); };
  return std::ranges::equal(plan_reshard(from, to).steps, steps, {}, what, what);
}

void Bucket::add(ValuePtr value, const Mapping& target) {
  if (values_.empty()) {
    plans_.reserve(8);
    values_.reserve(8);
  }
  plans_.push_back(plan_reshard(value->layout, target));
  values_.push_back(std::move(value));
}

void Bucket::start() {
  for (size_t step = 0; step < plans_[0].steps.size(); ++step) start_step(step);
}

void Bucket::wait() {
  for (const Started& collective : in_flight_) collective->wait();
  in_flight_.clear();
  sources_.clear();
}

void Bucket::start_step(size_t index) {
  const ReshardStep& first = plans_[0].steps[index];
  if (first.communicates()) wait();
  std::vector<ValuePtr> results;
  results.reserve(values_.size());
  SmallVector<Moved, 8> moved;
  for (size_t i = 0; i < values_.size(); ++i) {
    const Value& from = *values_[i];
    const Layout layout = from.layout.on(plans_[i].steps[index].result);
    std::shared_ptr<Value> to;
    if (first.kind == Kind::all_gather || first.kind == Kind::reduce_scatter) {
      to = allocate(layout);
      set_lineage(*to, lineage_of(from));
    } else {
      to = view_of(from, layout);
      to->shards = from.shards;
    }
    moved.push_back({&from, to.get(), lineage_of(from)});
    results.push_back(std::move(to));
  }
  if (first.communicates()) {
    in_flight_ = start_collective(first.collective(), first.axis, moved);
    if (is_under_way()) sources_.swap(values_);
  }
  values_.swap(results);
}

}  // namespace shardgrad::detail
