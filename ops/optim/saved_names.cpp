#include "ops/optim/saved_names.h"

#include <algorithm>
#include <numeric>

#include "backends/base/fail.h"
#include "ops/optim/saved_state.h"

namespace shardgrad::detail {
namespace {

constexpr std::string_view kName = "name.", kOrder = "order.";
constexpr std::string_view kWayOut =
    "to load by place alone, erase the entries 'name.*' and 'order.*'";

struct Identity {
  std::string name;  // Empty if it has none.
  int64_t order;     // Among those of its name and shape, by when the program made them.
};

std::vector<size_t> places_by(size_t count, const auto& key) {
  std::vector<size_t> places(count);
  std::iota(places.begin(), places.end(), 0);
  std::ranges::stable_sort(places, {}, key);
  return places;
}

std::vector<Identity> identities_of(const Tensors& parameters) {
  std::vector<Identity> all(parameters.size());
  std::map<std::pair<std::string, std::string>, int64_t> counts;
  for (const size_t i : places_by(all.size(), [&](size_t at) { return parameters[at].id(); })) {
    all[i].name = parameters[i].name().value_or("");
    all[i].order = counts[{all[i].name, to_string(parameters[i].shape())}]++;
  }
  return all;
}

std::vector<Identity> read_identities(const StateDict& saved, size_t count) {
  const auto entry = [&](const std::string& key) -> const Tensor& {
    const auto found = saved.find(key);
    if (found == saved.end() || !found->second.defined()) {
      fail<ValueError>("the optimizer's {} is missing", in_quotes(key));
    }
    return found->second;
  };
  std::vector<Identity> all;
  for (size_t i = 0; i < count; ++i) {
    const std::string name = format("{}{}", kName, i), order = format("{}{}", kOrder, i);
    if (entry(order).dim() != 0) fail<ValueError>("{} must be one number", in_quotes(order));
    all.push_back({text_of(name, entry(name)), entry(order).item<int64_t>()});
  }
  return all;
}

// A model that has become part of another has the same names, after a prefix.
bool may_be_same(const std::string& a, const std::string& b) {
  return a.empty() || b.empty() || a == b || a.ends_with("." + b) || b.ends_with("." + a);
}

bool is_identity_key(std::string_view key) {
  return key.starts_with(kName) || key.starts_with(kOrder);
}

}  // namespace

void add_names(const Tensors& parameters, StateDict& saved) {
  for (size_t i = 0; const auto& [name, order] : identities_of(parameters)) {
    saved[format("{}{}", kName, i)] = text_tensor(name);
    saved[format("{}{}", kOrder, i++)] = number_tensor(order);
  }
}

void erase_names(StateDict& saved) {
  std::erase_if(saved, [](const auto& entry) { return is_identity_key(entry.first); });
}

std::vector<size_t> match_names(const Tensors& parameters, const StateDict& saved) {
  const size_t count = parameters.size();
  const size_t keys =
      std::ranges::count_if(saved, [](const auto& entry) { return is_identity_key(entry.first); });
  if (keys == 0) return {};
  const std::vector<Identity> now = identities_of(parameters), then = read_identities(saved, count);
  if (keys != 2 * count) fail<ValueError>("the state names more than {} parameters", count);

  const auto now_name = [&](size_t at) -> const std::string& { return now[at].name; };
  const auto then_name = [&](size_t at) -> const std::string& { return then[at].name; };
  const std::vector<size_t> places = places_by(count, now_name);
  const std::vector<size_t> saved_places = places_by(count, then_name);
  if (!std::ranges::equal(places, saved_places, {}, now_name, then_name)) {
    for (size_t i = 0; i < count; ++i) {
      if (may_be_same(now[i].name, then[i].name)) continue;
      fail<ValueError>("parameter {} is {}, but the state is of {}; {}", i, in_quotes(now[i].name),
                       in_quotes(then[i].name), kWayOut);
    }
    return {};
  }
  std::vector<size_t> numbers(count);
  for (size_t i = 0; i < count; ++i) {
    if (now[places[i]].order != then[saved_places[i]].order) {
      fail<ValueError>(
          "parameter {}, {}, has the name and shape of another, and they were made or listed in "
          "another order when the state was saved; keep that order, or, {}",
          places[i], describe_parameter(parameters[places[i]]), kWayOut);
    }
    numbers[places[i]] = saved_places[i];
  }
  return numbers;
}

}  // namespace shardgrad::detail
