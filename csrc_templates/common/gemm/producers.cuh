// The warpgroup that fills the pipeline. A producer names its scheduler, the registers that it
// needs, and how many of its threads copy by `cp_async`.
#pragma once

#include "common/gemm/pipeline.cuh"
#include "common/gemm/scheduler.cuh"

namespace cake::gemm {

// The CTAs of a cluster share out B's boxes, and each multicasts its own.
template <const Tiling& kTiling>
CAKE_DEVICE void load_b(const Pipeline<kTiling>& pipeline, const Operands& operands, u32 layer,
                        u32 n, u32 k) {
  constexpr int kCluster = kTiling.cluster, kBoxes = Stage<kTiling>::kBoxes;
  constexpr int kBoxRows = Stage<kTiling>::kBoxRows, kPerMatrix = kTiling.tile_n() / kBoxRows;
  constexpr bool kTransposed = kTiling.transposed_b();
  for (u32 box = blockIdx.x % kCluster; box < kBoxes; box += kCluster) {
    const u32 first = n + box % kPerMatrix * kBoxRows;
    ptx::tma_load<kCluster>(pipeline.stage().b[box], operands.b[box / kPerMatrix],
                            {layer, kTransposed ? k : first, kTransposed ? first : k},
                            pipeline.full());
  }
}

// One thread loads both operands by TMA.
template <const Tiling& kTiling>
struct DenseProducer {
  using Scheduler = TileScheduler<kTiling>;
  static constexpr int kRegisters = 24, kCopyingThreads = 0;

  template <class Args>
  static CAKE_DEVICE void run(const Args& args) {
    if (threadIdx.x > 0) return;
    const Scheduler scheduler(args);
    Pipeline<kTiling> pipeline;
    for (u32 turn = 0; scheduler.has(turn); ++turn) {
      const Tile tile = scheduler.tile(turn);
      for (u32 k = 0; k < args.shape().k; k += kBoxCols, pipeline.advance()) {
        pipeline.acquire();
        pipeline.full().arrive_expect_tx(sizeof(Stage<kTiling>));
        ptx::tma_load<1>(pipeline.stage().a, args.operands.a, {0, tile.m, k}, pipeline.full());
        load_b(pipeline, args.operands, 0, tile.n, k);
      }
    }
  }
};

}  // namespace cake::gemm
