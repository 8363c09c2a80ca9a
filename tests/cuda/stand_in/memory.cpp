// Allocations and copies.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "tests/cuda/stand_in/arena.h"
#include "tests/cuda/stand_in/machine.h"

namespace stand_in {
namespace {

constexpr size_t kAlignment = 256;
constexpr size_t kGap = 256;  // At least this much follows each allocation.
constexpr int kGapsPerWait = 8;
constexpr int kFresh = 0xFF;  // NaN in every floating-point type.

using Extents = std::map<const std::byte*, size_t>;

struct Heap {
  int64_t capacity = kDefaultCapacity;
  int64_t allocated = 0;
  size_t used = kGap;
  std::multimap<size_t, std::byte*> freed;  // By footprint.
};

struct Memory {
  std::array<Heap, kDevices> heaps;
  Extents live, pinned;
  const std::byte* last_checked = nullptr;
};
Memory& memory() {
  static auto* memory = new Memory;
  return *memory;
}

size_t footprint(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment + kGap; }

// The bytes that follow an allocation. They too read as NaN, and differ between neighbours so that
// copying one gap over another shows.
const std::byte* poison(const std::byte* start, size_t bytes) {
  static constexpr auto kPatterns = [] {
    std::array<std::array<uint16_t, kAlignment + kGap>, 7> patterns{};
    for (size_t i = 0; i < patterns.size(); ++i) patterns[i].fill(0x7FF8 + i);
    return patterns;
  }();
  const auto& pattern = kPatterns[reinterpret_cast<uintptr_t>(start) % kPatterns.size()];
  return reinterpret_cast<const std::byte*>(pattern.data()) + bytes % 2;
}

void check_gap(const std::byte* start, size_t bytes) {
  require(std::memcmp(start + bytes, poison(start, bytes), footprint(bytes) - bytes) == 0,
          "something wrote past the end of an allocation, or before the start of the next");
}

void check_next_gaps(size_t count) {
  Memory& all = memory();
  auto next = all.live.upper_bound(all.last_checked);
  for (count = std::min(count, all.live.size()); count > 0; --count, ++next) {
    if (next == all.live.end()) next = all.live.begin();
    reach(only(device_of(next->first)));
    check_gap(next->first, next->second);
    all.last_checked = next->first;
  }
  reach(0);
}

bool holds(const Extents& extents, const void* pointer, size_t bytes) {
  const auto* start = static_cast<const std::byte*>(pointer);
  auto found = extents.upper_bound(start);
  if (found == extents.begin()) return false;
  --found;
  const auto offset = static_cast<size_t>(start - found->first);
  return offset <= found->second && bytes <= found->second - offset;
}

// The devices that one side of a copy touches.
Devices require_side(const void* pointer, size_t bytes) {
  const int device = device_of(pointer);
  if (device >= 0) {
    require_extent(device, pointer, bytes);
    return only(device);
  }
  require(pointer != nullptr, "a pointer is null");
  require(!is_pinned(pointer) || holds(memory().pinned, pointer, bytes),
          "a copy runs past the end of pinned memory");
  return 0;
}

bool is_pageable(const void* pointer) { return device_of(pointer) < 0 && !is_pinned(pointer); }

void enqueue_copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  const Devices touches = require_side(to, bytes) | require_side(from, bytes);
  const auto* source = static_cast<const std::byte*>(from);
  const auto* target = static_cast<const std::byte*>(to);
  require(source + bytes <= target || target + bytes <= source, "the two sides of a copy overlap");
  if (is_pageable(to) || is_pageable(from)) count_host_wait();
  count({.name = "copy", .bytes = static_cast<int64_t>(2 * bytes)});
  if (only_counts() && device_of(to) < 0) std::memset(to, 0, bytes);
  if (is_pageable(from)) {
    enqueue(stream, {touches, [to, staged = std::vector(source, source + bytes)] {
                       std::memcpy(to, staged.data(), staged.size());
                     }});
  } else {
    enqueue(stream, {touches, [=] { std::memcpy(to, from, bytes); }});
  }
}

}  // namespace

bool is_pinned(const void* pointer) { return holds(memory().pinned, pointer, 1); }

void require_extent(int device, const void* pointer, size_t bytes, size_t alignment) {
  require(device_of(pointer) == device, "a pointer is not to this device's memory");
  require(holds(memory().live, pointer, bytes), "an array runs past the end of its allocation");
  require(reinterpret_cast<uintptr_t>(pointer) % alignment == 0, "a pointer is misaligned");
}

void check_some_gaps() { check_next_gaps(kGapsPerWait); }

bool reserve(int device, int64_t bytes) {
  Heap& heap = memory().heaps[device];
  if (bytes > 0 && bytes > heap.capacity - heap.allocated) return false;
  heap.allocated += bytes;
  return true;
}

void check_gaps() {
  const Call call(__func__);
  check_next_gaps(memory().live.size());
}

void set_capacity(int device, int64_t bytes) {
  const Call call(__func__);
  memory().heaps.at(device).capacity = bytes;
}

int64_t allocated_bytes(int device) {
  const Call call(__func__);
  return memory().heaps.at(device).allocated;
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  const Call call(__func__);
  require_no_capture();
  const int device = current_device();
  Heap& heap = memory().heaps[device];
  const auto room = static_cast<size_t>(std::max<int64_t>(heap.capacity - heap.allocated, 0));
  if (call.fails() || size > room) return remember(cudaErrorMemoryAllocation);
  explain_faults();  // Each time, since doctest sets its own handler for each test.
  std::byte* start = arena(device) + heap.used;
  if (const auto reused = heap.freed.extract(footprint(size))) {
    start = reused.mapped();
  } else {
    heap.used += footprint(size);
    require(heap.used <= kArenaBytes, "the stand-in has run out of address space");
  }
  if (!only_counts()) {
    reach(only(device));
    std::memset(start, kFresh, size);
    std::memcpy(start + size, poison(start, size), footprint(size) - size);
    reach(0);
  }
  heap.allocated += static_cast<int64_t>(size);
  memory().live.emplace(start, size);
  *devPtr = start;
  return cudaSuccess;
}

cudaError_t cudaFree(void* devPtr) {
  const Call call(__func__);
  if (call.fails()) return remember(cudaErrorUnknown);
  if (devPtr == nullptr) return cudaSuccess;
  auto* start = static_cast<std::byte*>(devPtr);
  require(memory().live.contains(start), "the pointer is not the start of a live allocation");
  const int device = device_of(start);
  wait_for(device);
  const size_t bytes = memory().live.extract(start).mapped();
  if (!only_counts()) {
    reach(only(device));
    check_gap(start, bytes);
    std::memset(start, kFresh, bytes);
    reach(0);
  }
  Heap& heap = memory().heaps[device];
  heap.allocated -= static_cast<int64_t>(bytes);
  heap.freed.emplace(footprint(bytes), start);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Call call(__func__);
  if (call.fails()) return remember(cudaErrorUnknown);
  const Heap& heap = memory().heaps[current_device()];
  *free = std::max<int64_t>(heap.capacity - heap.allocated, 0);
  *total = heap.capacity;
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** ptr, size_t size) {
  const Call call(__func__);
  *ptr = call.fails() ? nullptr : std::aligned_alloc(kAlignment, footprint(size));
  if (*ptr == nullptr) return remember(cudaErrorMemoryAllocation);
  std::memset(*ptr, kFresh, size);
  memory().pinned.emplace(static_cast<std::byte*>(*ptr), size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const Call call(__func__);
  if (call.fails()) return remember(cudaErrorUnknown);
  if (count == 0) return cudaSuccess;
  const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  require(kind == cudaMemcpyDefault ||
              (from_device == (device_of(src) >= 0) && to_device == (device_of(dst) >= 0)),
          "the direction of a copy does not match its pointers");
  enqueue_copy(dst, src, count, stream);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* dst, int dstDevice, const void* src, int srcDevice,
                                size_t count, cudaStream_t stream) {
  const Call call(__func__);
  if (call.fails()) return remember(cudaErrorUnknown);
  if (count == 0) return cudaSuccess;
  require_extent(dstDevice, dst, count);
  require_extent(srcDevice, src, count);
  enqueue_copy(dst, src, count, stream);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  const Call call(__func__);
  if (call.fails()) return remember(cudaErrorUnknown);
  if (count == 0) return cudaSuccess;
  const int device = device_of_stream(stream);
  require_extent(device, devPtr, count);
  stand_in::count({.name = "memset", .bytes = static_cast<int64_t>(count)});
  enqueue(stream, {only(device), [=] { std::memset(devPtr, value, count); }});
  return cudaSuccess;
}
