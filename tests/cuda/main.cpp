// The GPU tests' program, on the real libraries or on the stand-in.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>
#include <shardgrad/backends/device.h>
#include <shardgrad/backends/error.h>

#include <cstdio>

int main(int argc, char** argv) {
  if (shardgrad::gpu_count() > 0) return doctest::Context(argc, argv).run();
  try {
    shardgrad::gpu();
  } catch (const shardgrad::DeviceError& error) {
    std::printf("Skipped. The library loads, and finds no GPU: %s\n", error.what());
    return SHARDGRAD_SKIPPED;
  }
  std::puts("gpu_count() is 0, but gpu() did not throw");
  return 1;
}
