// Runs a kernel's threads, one at a time. A warp goes as far as it can before the next one starts,
// and every other launch goes backwards, so a missing barrier changes the result. A thread keeps a
// fiber only while it waits: a kernel with no barrier runs on one.
#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <vector>

#include "tests/cuda/stand_in/device_code.h"
#include "tests/cuda/stand_in/fiber.h"
#include "tests/cuda/stand_in/machine.h"

namespace stand_in {
namespace {

constexpr int kMostThreads = 1024;

/// Sets of lanes. One that exists and is in none of the others is running, or has returned.
struct Warp {
  unsigned exists, runnable, at_warp_barrier, at_block_barrier;
};

struct Thread {
  Fiber* fiber;  // Null unless it waits.
  uint64_t brought, received;
  unsigned mask;
  int source;
};

uint64_t volume(dim3 size) { return uint64_t{size.x} * size.y * size.z; }

template <class Index>
uint3 unflatten(Index index, dim3 size) {
  if (index < size.x) return {static_cast<unsigned>(index), 0, 0};
  return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
          static_cast<unsigned>(index / size.x / size.y)};
}

class Grid {
 public:
  void run(const std::function<void()>& body) {
    body_ = &body;
    backwards_ = !backwards_;
    warp_count_ = static_cast<int>((volume(blockDim) + kWarp - 1) / kWarp);
    blocks_begun_ = 0;
    begin_block();
    choose_thread();
    running_ = &host_;
    switch_to(idle_fiber());
  }

  [[nodiscard]] int lane() const { return current_ % kWarp; }

  void meet_block() {
    warp_->at_block_barrier |= 1U << lane();
    wait();
  }

  uint64_t meet_warp(unsigned mask, uint64_t bits, int source) {
    require((mask >> lane() & 1U) != 0, "a lane is missing from its own mask");
    Thread& thread = threads_[current_];
    thread = {.brought = bits, .mask = mask, .source = source};
    warp_->at_warp_barrier |= 1U << lane();
    wait();
    return thread.received;
  }

 private:
  [[noreturn]] static void work();

  void begin_block() {
    const uint64_t block = blocks_begun_++;
    blockIdx = unflatten(backwards_ ? volume(gridDim) - 1 - block : block, gridDim);
    for (int i = 0; i < warp_count_; ++i) {
      const uint64_t lanes = volume(blockDim) - uint64_t{kWarp} * i;
      const unsigned exists = lanes >= kWarp ? ~0U : (1U << lanes) - 1;
      warps_[i] = {exists, exists, 0, 0};
    }
    visit_warp(0);
  }

  void visit_warp(int turn) {
    turn_ = turn;
    first_thread_ = (backwards_ ? warp_count_ - 1 - turn : turn) * kWarp;
    warp_ = &warps_[first_thread_ / kWarp];
  }

  // Frees the first group of lanes that are all waiting for each other.
  void release_lanes() {
    Thread* lanes = &threads_[first_thread_];
    for (unsigned rest = warp_->at_warp_barrier; rest != 0; rest &= rest - 1) {
      const unsigned mask = lanes[std::countr_zero(rest)].mask;
      const unsigned group = mask & warp_->exists;
      if ((group & ~warp_->at_warp_barrier) != 0) continue;
      for (unsigned members = group; members != 0; members &= members - 1) {
        Thread& thread = lanes[std::countr_zero(members)];
        require(thread.mask == mask, "lanes that meet have different masks");
        const bool present = (group >> (thread.source & (kWarp - 1)) & 1U) != 0;
        thread.received = present ? lanes[thread.source & (kWarp - 1)].brought : ~uint64_t{0};
      }
      warp_->at_warp_barrier &= ~group;
      warp_->runnable = group;
      return;
    }
    misuse("not every lane in the mask reached a shuffle");
  }

  // False if every thread has returned.
  bool release_block() {
    const std::span warps(warps_.data(), warp_count_);
    if (std::ranges::all_of(warps, [](const Warp& warp) { return warp.at_block_barrier == 0; })) {
      return false;
    }
    for (Warp& warp : warps) {
      require(warp.at_block_barrier == warp.exists, "not every thread reached __syncthreads");
      warp.runnable = std::exchange(warp.at_block_barrier, 0);
    }
    visit_warp(0);
    return true;
  }

  // False when the grid is done.
  bool choose_thread() {
    while (warp_->runnable == 0) {
      if (warp_->at_warp_barrier != 0) {
        release_lanes();
      } else if (turn_ + 1 < warp_count_) {
        visit_warp(turn_ + 1);
      } else if (!release_block()) {
        if (blocks_begun_ == volume(gridDim)) return false;
        begin_block();
      }
    }
    const int lane = backwards_ ? kWarp - 1 - std::countl_zero(warp_->runnable)
                                : std::countr_zero(warp_->runnable);
    warp_->runnable &= ~(1U << lane);
    current_ = first_thread_ + lane;
    threadIdx = unflatten(static_cast<unsigned>(current_), blockDim);
    return true;
  }

  void wait() {
    threads_[current_].fiber = running_;
    choose_thread();
    Fiber* next = std::exchange(threads_[current_].fiber, nullptr);
    if (next != running_) switch_to(next != nullptr ? *next : idle_fiber());
  }

  Fiber& idle_fiber() {
    if (idle_.empty()) return fibers_.emplace_back(&work);
    Fiber* fiber = idle_.back();
    idle_.pop_back();
    return *fiber;
  }

  void switch_to(Fiber& next) { std::exchange(running_, &next)->switch_to(next); }

  const std::function<void()>* body_ = nullptr;
  bool backwards_ = true;
  uint64_t blocks_begun_ = 0;
  int warp_count_ = 0, turn_ = 0, first_thread_ = 0, current_ = 0;
  Warp* warp_ = nullptr;
  std::array<Warp, kMostThreads / kWarp> warps_{};
  std::array<Thread, kMostThreads> threads_{};

  Fiber host_;
  Fiber* running_ = nullptr;
  std::deque<Fiber> fibers_;
  std::vector<Fiber*> idle_;
};

Grid& the_grid() {
  static auto* grid = new Grid;
  return *grid;
}

void Grid::work() {
  Grid& grid = the_grid();
  while (true) {
    (*grid.body_)();
    Fiber* next = grid.choose_thread() ? std::exchange(grid.threads_[grid.current_].fiber, nullptr)
                                       : &grid.host_;
    if (next == nullptr) continue;  // A thread that has not begun can have this fiber.
    grid.idle_.push_back(grid.running_);
    grid.switch_to(*next);
  }
}

}  // namespace

void launch(const char* name, const void* kernel, dim3 grid, dim3 block, cudaStream_t stream,
            std::function<void()> thread) {
  const Call call("launch");
  const int64_t bytes = std::exchange(operand_bytes, 0);
  if (call.fails()) {
    remember(cudaErrorUnknown);
    return;
  }
  culprit = name;
  require(volume(grid) > 0 && volume(block) > 0, "the grid or the block is empty");
  require(grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535, "the grid is too large");
  require(volume(block) <= kMostThreads && block.z <= 64, "the block is too large");
  require(device_of_stream(stream) == current_device(), "the stream's device is not current");
  count({.name = kernel == nullptr ? name : nullptr, .kernel = kernel, .bytes = bytes});
  enqueue(stream, {only(current_device()), [=, thread = std::move(thread)] {
                     gridDim = grid;
                     blockDim = block;
                     the_grid().run(thread);
                   }});
}

void require_reachable(const volatile void* pointer) {
  const Call call("a kernel's arguments");
  const void* address = const_cast<const void*>(pointer);
  require(address == nullptr || device_of(address) == current_device() || is_pinned(address),
          "a kernel was given a pointer that its device cannot use");
}

void refuse_padding(const char* name) {
  culprit = name;
  misuse("an argument has padding, so its launches would never seem to repeat");
}

int lane() { return the_grid().lane(); }
void meet_block() { the_grid().meet_block(); }
uint64_t meet_warp(unsigned mask, uint64_t bits, int source) {
  return the_grid().meet_warp(mask, bits, source);
}

}  // namespace stand_in
