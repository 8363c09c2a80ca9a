// How a fused kernel, built as a shared library by the host's compiler, reaches the stand-in. That
// build has no standard headers.
#pragma once

namespace stand_in {

struct Index {
  unsigned x, y, z;
};

struct Services {
  const Index *thread, *block, *block_size;
  int (*lane)();
  void (*meet_block)();
  unsigned long (*meet_warp)(unsigned mask, unsigned long bits, int source);
  float (*widen)(unsigned short half);
  unsigned short (*to_half)(float value);
  unsigned short (*to_bfloat16)(float value);
};

/// The library exports one of these, as `stand_in_kernel`.
struct GeneratedKernel {
  const Services** services;
  unsigned long sizes[2];  // Of its two parameters.
  void (*run)(void* first, void* second);
};

}  // namespace stand_in
