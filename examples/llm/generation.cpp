#include "llm/generation.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

namespace examples {
namespace {

using End = Continuation::End;

// The tokens that may be drawn. If they could be cut short, the likeliest come first.
Ids candidates(const std::vector<float>& logits, const Sampling& sampling) {
  Ids ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const auto is_likelier = [&](int64_t a, int64_t b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  };
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(ids)) {
    std::ranges::partial_sort(ids, ids.begin() + sampling.top_k, is_likelier);
    ids.resize(sampling.top_k);
  } else if (sampling.top_p < 1) {
    std::ranges::sort(ids, is_likelier);
  }
  return ids;
}

// The prompts end together, with padding before the shorter ones.
Ids padded(const std::vector<Ids>& prompts, Past& past) {
  const size_t longest = std::ranges::max_element(prompts, {}, &Ids::size)->size();
  Ids ids;
  for (const Ids& prompt : prompts) {
    if (prompt.empty()) throw ValueError("a prompt needs at least one token");
    past.padding.push_back(longest - prompt.size());
    ids.resize(ids.size() + past.padding.back());
    ids.insert(ids.end(), prompt.begin(), prompt.end());
  }
  if (std::ranges::max(past.padding) == 0) past.padding.clear();
  return ids;
}

}  // namespace

int64_t sample(std::vector<float> logits, const Ids& text, const Sampling& sampling,
               std::mt19937_64& random) {
  // Counting, which never stops early, vectorises.
  if (std::ranges::count_if(logits, [](float logit) { return !(logit < INFINITY); }) > 0) {
    throw ValueError(
        "the model's logits are not finite: its weights are damaged, or its values "
        "overflow the dtype");
  }
  if (const double penalty = sampling.repetition_penalty; penalty != 1) {
    for (const int64_t id : std::set(text.begin(), text.end())) {
      logits.at(id) *= logits.at(id) < 0 ? penalty : 1 / penalty;
    }
  }
  const auto likeliest = std::ranges::max_element(logits);
  if (sampling.temperature == 0) return likeliest - logits.begin();

  const Ids ids = candidates(logits, sampling);
  std::vector<double> sums;
  sums.reserve(ids.size());
  for (double sum = 0; const int64_t id : ids) {
    sums.push_back(sum += std::exp((logits[id] - *likeliest) / sampling.temperature));
  }
  const auto last_kept =
      std::ranges::lower_bound(sums, std::min(sampling.top_p, 1.0) * sums.back());
  const double draw = std::ldexp(random() >> 11U, -53) * *last_kept;
  return ids[std::upper_bound(sums.begin(), last_kept, draw) - sums.begin()];
}

std::vector<Continuation> continue_prompts(const LanguageModel& model,
                                           const std::vector<Ids>& prompts,
                                           const GenerationOptions& options,
                                           const std::function<void(size_t, int64_t)>& on_token) {
  if (prompts.empty()) return {};
  const NoGradGuard no_grad;
  const int64_t rows = std::ssize(prompts);
  Past past{std::vector<nn::KeyValueCache>(model.layers)};
  Ids unread = padded(prompts, past);
  std::vector<Ids> texts = prompts;
  std::vector<Continuation> results(rows);
  std::vector generators(rows, std::mt19937_64(options.seed));

  const auto goes_on = [&](int64_t row) {
    Continuation& result = results[row];
    if (result.end != End::not_yet) return false;
    if (std::ssize(texts[row]) >= model.context) result.end = End::full_context;
    if (std::ssize(result.ids) >= options.tokens) result.end = End::enough_tokens;
    return result.end == End::not_yet;
  };
  while (true) {
    Ids open_rows;
    for (int64_t row = 0; row < rows; ++row) {
      if (goes_on(row)) open_rows.push_back(row);
    }
    if (open_rows.empty()) return results;

    const Tensor ids =
        tensor(unread, {rows, std::ssize(unread) / rows}, {.on = options.batch_mapping});
    const Tensor logits = model.logits(select(model.features(ids, &past), 1, -1)).to(cpu());
    unread.assign(rows, 0);  // A row that has ended stays in the batch, and reads padding.
    for (const int64_t row : open_rows) {
      const int64_t id =
          sample(logits(row).to_vector<float>(), texts[row], options.sampling, generators[row]);
      if (std::ranges::count(options.end_tokens, id) > 0) {
        results[row].end = End::end_token;
        continue;
      }
      unread[row] = id;
      texts[row].push_back(id);
      results[row].ids.push_back(id);
      if (on_token) on_token(row, id);
    }
  }
}

}  // namespace examples
