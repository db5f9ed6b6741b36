// The second pass of partial_sums.h on the GPU.
#pragma once

#include "common/rows/partial_sums.h"
#include "common/run.cuh"

namespace cake {

constexpr int kPartialSumThreads = PartialSums::kBlock.threads * PartialSums::kBlock.teams;

template <Dtype kDtype>
CAKE_DEVICE void add_partial_sums(const PartialSums& sums) {
  constexpr int kShares = PartialSums::kBlock.teams, kAtOnce = 18;  // one round for 288 parts
  __shared__ float share_sums[kShares][kWarpSize];
  const auto [parts, count, total] = blockIdx.y ? sums.vector[1] : sums.vector[0];
  const u32 col = blockIdx.x * kWarpSize + threadIdx.x;
  float sum = 0;
#pragma unroll 1
  for (u32 first = threadIdx.y; first < count; first += kAtOnce * kShares) {
    u32 loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const u32 row = first + i * kShares;
      const float* const part = parts + (u64(row) * sums.pitch + col);
      loaded[i] = ptx::load_if<Access::kReadOnly, 4>(row < count && col < sums.cols, part).word[0];
    }
#pragma unroll
    for (const u32 part : loaded) sum += float_from(part);
  }
  share_sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || col >= sums.cols) return;
#pragma unroll
  for (int share = 1; share < kShares; ++share) sum += share_sums[share][threadIdx.x];
  static_cast<Bits<kDtype>*>(total)[col] = narrow<kDtype>(sum);
}

}  // namespace cake
