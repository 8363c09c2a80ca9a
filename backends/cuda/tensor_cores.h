// cuBLAS gives tensor cores their full speed only if every matrix's rows start at multiples of 16
// bytes, and are multiples of 16 bytes long. This brings products of 16-bit floats into that form.
#pragma once

#include "backends/cuda/gemm.h"

namespace shardgrad::detail::cuda {

/// The multiplications from which a product is worth a copy that aligns its rows, and those from
/// which it is worth the several launches that make their length even.
struct Thresholds {
  double to_align = 0x1p24, to_cut = 0x1p32;
};

void multiply_on_tensor_cores(const Product& product, Thresholds thresholds = {});

}  // namespace shardgrad::detail::cuda
