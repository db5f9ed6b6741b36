// From the rows' statistics to the loss. One CTA or one cluster does it, so the sum has one order.
#pragma once

#include "common/ptx_hopper.cuh"
#include "cross_entropy/row.cuh"

namespace cake::cross_entropy {

constexpr int kCluster = kStage == Stage::kFinish ? config::cluster : 1;

struct LossSum {
  double loss;
  u32 counted;

  CAKE_DEVICE LossSum of_warp() const {
    double sum = loss;
#pragma unroll
    for (int i = 1; i < kWarpSize; i *= 2) sum += __shfl_xor_sync(~0u, sum, i);
    return {sum, __reduce_add_sync(~0u, counted)};
  }
};

// With no statistics it only counts the targets.
CAKE_DEVICE LossSum finish_own_rows(const Args& args, u32 cta, i64 vocabulary) {
  constexpr int kAtOnce = kCluster == 1 ? 4 : 1, kStep = kCluster * kFinishThreads;
  LossSum total{};
#pragma unroll 1
  for (u32 first = cta * kFinishThreads + threadIdx.x; first < args.rows;
       first += kAtOnce * kStep) {
    i64 targets[kAtOnce];
    Stats stats[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const u32 row = min(first + i * kStep, args.rows - 1);
      targets[i] = args.target[row];
      if (args.stats) stats[i] = args.stats[row];
    }
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (const u32 row = first + i * kStep; row < args.rows) {
        total.counted += targets[i] != args.ignore_index;
        if (args.stats) sum += finish_row<Math>(args, row, stats[i], targets[i], vocabulary);
      }
    }
    total.loss += sum;
  }
  return total;
}

// Where a cluster does not fit, one CTA takes the rows of each of its CTAs in turn, for the same
// bits.
template <bool kClustered>
CAKE_DEVICE void finish(const Args& args) {
  constexpr int kWarps = kFinishThreads / kWarpSize;
  __shared__ LossSum per_warp[kCluster][kWarps];  // those of the first CTA are used
  const u32 lane = threadIdx.x % kWarpSize;
  if constexpr (kClustered) ptx::cluster_arrive_relaxed();
  const i64 vocabulary = vocabulary_of(args);
  if constexpr (kClustered) {
    const LossSum own = finish_own_rows(args, blockIdx.x, vocabulary).of_warp();
    ptx::cluster_wait();  // its memory may not be reached before a CTA has started
    LossSum* const slot = ptx::map_shared_rank(0, &per_warp[blockIdx.x][threadIdx.x / kWarpSize]);
    if (lane == 0) *slot = own;
    ptx::cluster_sync();
  } else {
#pragma unroll 1
    for (u32 cta = 0; cta < kCluster; ++cta) {
      const LossSum own = finish_own_rows(args, cta, vocabulary).of_warp();
      if (lane == 0) per_warp[cta][threadIdx.x / kWarpSize] = own;
    }
    __syncthreads();
  }
  if (blockIdx.x > 0 || threadIdx.x >= kWarpSize) return;

  static_assert(kWarps == kWarpSize);
  LossSum total{};
#pragma unroll
  for (const auto& of_cta : per_warp)
    total.loss += of_cta[lane].loss, total.counted += of_cta[lane].counted;
  total = total.of_warp();
  if (lane == 0) finish_all(args, total.loss, total.counted, vocabulary);
}

}  // namespace cake::cross_entropy
