#include "llm/training.h"

#include <algorithm>
#include <cmath>

namespace examples {
namespace {

constexpr int64_t kNoTarget = -100;

// Gives each pass's share of the mean loss to `use`, and returns the mean.
double run_passes(const LanguageModel& model, const Windows& windows, const Passes& passes,
                  const std::function<void(const Tensor&)>& use) {
  const int64_t targets = count_targets(windows);
  double mean = 0;
  for (int64_t first = 0; first < windows.ids.size(0); first += passes.rows) {
    const Slice rows{first, first + passes.rows};
    const Tensor share = [&] {
      const AutocastGuard autocast(passes.autocast);
      return model.loss(windows.ids(rows).to(passes.batch_mapping),
                        windows.next_ids(rows).to(passes.batch_mapping), Reduction::sum) /
             targets;
    }();
    use(share);
    mean += share.item<double>();
  }
  return mean;
}

}  // namespace

Windows windows_of(std::span<const int64_t> ids, int64_t length) {
  const int64_t targets = std::ssize(ids) - 1;
  length = std::min(length, targets);
  const int64_t rows = (targets + length - 1) / length;
  const auto in_rows = [&](std::span<const int64_t> part, int64_t padding) {
    return reshape(pad(tensor(part, {targets}), {0, rows * length - targets}, padding),
                   {rows, length});
  };
  return {in_rows(ids.first(targets), 0), in_rows(ids.last(targets), kNoTarget)};
}

int64_t count_targets(const Windows& windows) {
  return sum(ne(windows.next_ids, kNoTarget)).item<int64_t>();
}

double evaluate(LanguageModel& model, const Windows& windows, const Passes& passes) {
  const NoGradGuard no_grad;
  model.eval();
  return run_passes(model, windows, passes, [](const Tensor&) {});
}

double train_step(LanguageModel& model, optim::Optimizer& optimizer, const Windows& windows,
                  const Passes& passes) {
  model.train();
  const double loss = run_passes(model, windows, passes, [](const Tensor& x) { x.backward(); });
  const auto norm = nn::clip_grad_norm(optimizer.groups()[0].parameters, 1).item<double>();
  if (std::isfinite(loss + norm)) optimizer.step();
  optimizer.zero_grad();
  if (!std::isfinite(loss + norm)) {
    throw ValueError("the loss or its gradient is not finite; the learning rate may be too high");
  }
  return loss;
}

}  // namespace examples
