// Devices and their pools. Each test of a pool has a device that no other uses.
#include "backends/base/sanitizers.h"
#include "tests/backends/arrays.h"

#ifdef SHARDGRAD_ASAN
#include <sanitizer/asan_interface.h>
#endif

namespace shardgrad::detail::test {

TEST_CASE("there is one CPU device for each index") {
  for (const int index : {0, 1, 2, 3, 1000, INT32_MAX}) {
    CHECK(cpu(index).index() == index);
    CHECK(cpu(index) == cpu(index));
    CHECK(cpu(index) != cpu(4));
  }
  CHECK(to_string(cpu(3)) == "cpu:3");
  CHECK_THROWS_AS((void)cpu(-1), ValueError);
}

TEST_CASE("blocks are aligned, counted and reused") {
  const Device device = cpu(101);
  for (const int64_t bytes : {1, 100, 5000, 3 << 20}) {
    reset_peak_memory(device);
    const std::byte* address = nullptr;
    {
      const Block block(LocalDevice::of(device), bytes);
      address = block.data();
      CHECK(reinterpret_cast<uintptr_t>(address) % 64 == 0);
      CHECK(memory_stats(device).live_bytes == bytes);
    }
    CHECK(memory_stats(device).live_bytes == 0);
    CHECK(memory_stats(device).peak_bytes == bytes);
    CHECK(memory_stats(device).cached_bytes >= bytes);
    if (!kAddressSanitizer) CHECK(Block(LocalDevice::of(device), bytes).data() == address);
    LocalDevice::of(device).release_cache();
    CHECK(memory_stats(device).cached_bytes == 0);
  }
}

#ifdef SHARDGRAD_ASAN
TEST_CASE("AddressSanitizer sees through the pool") {
  LocalDevice& device = LocalDevice::of(cpu(103));
  std::byte* first = device.allocate(100);
  CHECK(__asan_region_is_poisoned(first, 128) == first + 100);
  device.free(first, 100);
  CHECK(__asan_address_is_poisoned(first));
  const Block second(device, 100);
  CHECK(__asan_address_is_poisoned(first));
}
#endif

TEST_CASE("a refused allocation changes nothing") {
  const Device device = cpu(102);
  const Block held(LocalDevice::of(device), 600);
  CHECK_THROWS_AS(Block(LocalDevice::of(device), int64_t{1} << 60), OutOfMemory);
  set_memory_limit(device, 1000);
  CHECK_THROWS_AS(Block(LocalDevice::of(device), 401), OutOfMemory);
  CHECK(memory_stats(device).live_bytes == 600);
  CHECK_NOTHROW(Block(LocalDevice::of(device), 400));
  set_memory_limit(device, std::nullopt);
  CHECK_NOTHROW(Block(LocalDevice::of(device), 401));
}

}  // namespace shardgrad::detail::test
