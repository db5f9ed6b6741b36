// The warpgroup that fills the pipeline. A producer names its scheduler, the registers that it
// needs, and how many of its threads copy by `cp_async`.
#pragma once

#include "common/gemm/scale_copier.cuh"
#include "common/gemm/scheduler.cuh"

namespace cake::gemm {

template <const Tiling& kTiling>
CAKE_DEVICE void load_a(const Pipeline<kTiling>& pipeline, const Operands& operands, u32 m, u32 k) {
  if constexpr (!kTiling.transposed_a) {
    ptx::tma_load<1>(pipeline.stage().a, operands.a, {0, m, k}, pipeline.full());
  } else {
#pragma unroll
    for (int left = 0; left < kTiling.tile_m(); left += kBoxCols)
      ptx::tma_load<1>(pipeline.stage().a[left], operands.a, {0, k, m + left}, pipeline.full());
  }
}

// The CTAs of a cluster share out B's boxes, and each multicasts its own.
template <const Tiling& kTiling>
CAKE_DEVICE void load_b(const Pipeline<kTiling>& pipeline, const Operands& operands, u32 layer,
                        u32 n, u32 k) {
  constexpr int kCluster = kTiling.cluster, kBoxes = Stage<kTiling>::kBoxes;
  constexpr int kBoxRows = Stage<kTiling>::kBoxRows, kPerMatrix = kTiling.tile_n() / kBoxRows;
  constexpr bool kTransposed = kTiling.transposed_b();
#pragma unroll
  for (u32 i = 0; i < kBoxes; i += kCluster) {
    const u32 box = i + blockIdx.x % kCluster;
    if (kBoxes % kCluster && box >= kBoxes) break;
    const u32 first = n + box % kPerMatrix * kBoxRows;
    ptx::tma_load<kCluster, kTiling.reads_b_once>(
        pipeline.stage().b[box], operands.b[box / kPerMatrix],
        {layer, kTransposed ? k : first, kTransposed ? first : k}, pipeline.full());
  }
}

// The steps of a tile whose rows of A lie together, for whole warps. One thread of the first loads
// both operands by TMA.
template <const Tiling& kTiling, class Args>
CAKE_DEVICE void load_tile(Pipeline<kTiling>& pipeline, const Args& args, Tile tile, u32 layer) {
  const Shape shape = args.shape();
  const bool is_first_warp = ptx::uniform(threadIdx.x) == 0;
  ScaleCopier<kTiling> scales(args, tile, layer, [&](u32 row) { return min(row, shape.m - 1); });
#pragma unroll 1
  for (u32 k = 0; k < shape.k; k += kBoxCols, pipeline.advance()) {
    pipeline.acquire();
    if (is_first_warp && ptx::elect_one()) {
      pipeline.full().arrive_expect_tx(sizeof(Stage<kTiling>));
      load_a(pipeline, args.operands, tile.m, k);
      load_b(pipeline, args.operands, layer, tile.n, k);
    }
    scales.copy(pipeline);
    if (kTiling.block_scaled) pipeline.full().arrive_after_cp_async();
  }
}

template <const Tiling& kTiling>
struct DenseProducer {
  using Scheduler = TileScheduler<kTiling>;
  static constexpr int kCopyingThreads = ScaleCopier<kTiling>::kThreads;
  static constexpr int kRegisters = kTiling.block_scaled ? 40 : 24;

  template <class Args>
  static CAKE_DEVICE void run(const Args& args) {
    if (ptx::uniform(threadIdx.x) >= max(kCopyingThreads, 1)) return;
    const Scheduler scheduler(args);
    Pipeline<kTiling> pipeline;
    for (u32 turn = 0; scheduler.has(turn); ++turn)
      load_tile(pipeline, args, scheduler.tile(turn), 0);
  }
};

}  // namespace cake::gemm
