// From the rows' statistics to the loss. One CTA or one cluster does it, so the sum has one order.
#pragma once

#include "cross_entropy/row.cuh"

namespace cake::cross_entropy {

constexpr int kCluster = kStage == Stage::kFinish ? config::cluster : 1;

struct LossSum {
  double loss, counted;

  CAKE_DEVICE LossSum across_warp() const {
    LossSum sum = *this;
    Lanes<>::reduce(Plus(), sum.loss, sum.counted);
    return sum;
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
    float sum = 0, counted = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (const u32 row = first + i * kStep; row < args.rows) {
        counted += count_of(args, targets[i]);
        if (args.stats) sum += finish_row<Math>(args, row, stats[i], targets[i], vocabulary);
      }
    }
    total.loss += sum, total.counted += counted;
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
    const LossSum own = finish_own_rows(args, blockIdx.x, vocabulary).across_warp();
    ptx::cluster_wait();  // its memory may not be reached before a CTA has started
    LossSum* const slot = ptx::map_shared_rank(0, &per_warp[blockIdx.x][threadIdx.x / kWarpSize]);
    if (lane == 0) *slot = own;
    ptx::cluster_sync();
  } else {
#pragma unroll 1
    for (u32 cta = 0; cta < kCluster; ++cta) {
      const LossSum own = finish_own_rows(args, cta, vocabulary).across_warp();
      if (lane == 0) per_warp[cta][threadIdx.x / kWarpSize] = own;
    }
    __syncthreads();
  }
  if (blockIdx.x > 0 || threadIdx.x >= kWarpSize) return;

  static_assert(kWarps == kWarpSize);
  LossSum total{};
#pragma unroll
  for (const auto& warps : per_warp)
    total.loss += warps[lane].loss, total.counted += warps[lane].counted;
  total = total.across_warp();
  if (lane == 0) finish_all(args, total.loss, total.counted, vocabulary);
}

}  // namespace cake::cross_entropy
