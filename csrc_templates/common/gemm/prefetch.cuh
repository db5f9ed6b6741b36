// Asks the L2 for a weight while the kernel before this one still runs, and memory would be idle.
// The L2 is coherent, so that is right even if that kernel writes the weight.
#pragma once

#include "common/projection.h"
#include "common/ptx.cuh"

namespace cake::gemm {

// For a whole CTA: the start of `count` rows from `first`, of a weight or of a pair. Asking for
// much more than is loaded meanwhile only delays the first loads.
template <u32 kEighths, bool kIsPair>
CAKE_DEVICE void prefetch_weight(const Projection& args, u32 first, u32 count, u32 row_bytes) {
  constexpr u32 kLineBytes = 128, kMaxBytes = 4096;
  const u32 bytes = min(row_bytes / 8 * kEighths / kLineBytes * kLineBytes, kMaxBytes);
  if (bytes == 0) return;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < count << kIsPair; i += blockDim.x) {
    const u32 row = first + (i >> kIsPair);
    const Rows weight = kIsPair && i % 2 ? args.weight[1] : args.weight[0];
    if (row < args.features) ptx::prefetch_to_l2(weight.at(row), bytes, ptx::evict_first_if(true));
  }
}

}  // namespace cake::gemm
