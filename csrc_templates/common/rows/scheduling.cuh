// How a kernel that holds rows in registers steers the compiler.
#pragma once

#include "common/run.cuh"

namespace cake {

// Makes the compiler widen it again, rather than hold twice the registers across a reduction.
template <int N>
CAKE_DEVICE void forget(Words<N>& run) {
#pragma unroll
  for (u32& word : run.word) asm volatile("" : "+r"(word));
}

// Ends a basic block. Within one, ptxas would put the first load's use, and so the wait for it,
// ahead of the last loads. The branch is never taken: it depends on `index`, which must be below
// 2^31, only so that it stays inside a loop.
CAKE_DEVICE void issue_loads_now(u32 index) {
  __syncwarp();
  if (index + blockDim.z == 0) __trap();
}

}  // namespace cake
