// Hands out tiles in order, each to the first cluster that asks. Where tiles differ in cost, taking
// turns would let the clusters drift apart: some finish late, and they share less in the L2.
#pragma once

#include "common/gemm/problem.h"
#include "common/ptx_hopper.cuh"

namespace cake::gemm {

template <const Tiling& kTiling>
class TileQueue {
  // The producer is no more tiles ahead than there are stages, so no entry is reused too soon.
  static constexpr int kCluster = kTiling.cluster, kEntries = 16;
  static_assert(kTiling.stages + 4 <= kEntries);

  struct Entry {
    ptx::Mbarrier ready;
    u32 index;
  };

 public:
  static constexpr int kBytes = kEntries * sizeof(Entry);

  static CAKE_DEVICE void init() {
#pragma unroll
    for (int i = 0; i < kEntries; ++i) entry(i).ready.init(1);
  }

  // One thread of each producer calls this as it begins a turn, even one that has no tile.
  // `counter` starts at zero, and the launch's last claim puts it back to that.
  static CAKE_DEVICE void claim_next(u32 turn, u32* counter, u32 tiles) {
    const u32 clusters = gridDim.x / kCluster;
    Entry& next = entry(turn);
    if constexpr (kCluster == 1) {
      next.index = clusters + atomicInc(counter, tiles + clusters - 1);
      next.ready.arrive_expect_tx(0);
    } else {
      next.ready.arrive_expect_tx(sizeof next.index);
      if (blockIdx.x % kCluster > 0) return;
      const ptx::Words<1> index{clusters + atomicInc(counter, tiles + clusters - 1)};
#pragma unroll
      for (int cta = 0; cta < kCluster; ++cta) ptx::st_async(cta, &next.index, index, next.ready);
    }
  }

  // For whole warps.
  static CAKE_DEVICE u32 index_of(u32 turn) {
    if (turn == 0) return blockIdx.x / kCluster;
    Entry& own = entry(turn - 1);
    own.ready.wait((turn - 1) / kEntries % 2);
    return __shfl_sync(~0u, own.index, 0);
  }

 private:
  static CAKE_DEVICE Entry& entry(u32 turn) {
    __shared__ Entry entries[kEntries];
    return entries[turn % kEntries];
  }
};

}  // namespace cake::gemm
