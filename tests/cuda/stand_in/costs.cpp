// What the work that devices are given would cost.
#include <utility>

#include "tests/cuda/stand_in/machine.h"

namespace stand_in {
namespace {

bool counting_only = false;
std::vector<Cost>* listener = nullptr;

}  // namespace

void only_count() { counting_only = true; }
bool only_counts() { return counting_only; }

void count(const Cost& cost) {
  if (!capture_cost(cost) && listener != nullptr) listener->push_back(cost);
}

std::vector<Cost> costs_of(const std::function<void()>& queue) {
  struct Listening {
    std::vector<Cost> costs;
    std::vector<Cost>* outer = std::exchange(listener, &costs);
    ~Listening() { listener = outer; }
  } listening;
  queue();
  return listening.costs;
}

}  // namespace stand_in
