// The warpgroup that fills the pipeline. A producer names its scheduler, the registers that it
// needs, and how many of its threads copy by `cp_async`.
#pragma once

#include "common/gemm/block_scales.h"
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
#pragma unroll
  for (u32 i = 0; i < kBoxes; i += kCluster) {
    const u32 box = i + blockIdx.x % kCluster;
    if (kBoxes % kCluster && box >= kBoxes) break;
    const u32 first = n + box % kPerMatrix * kBoxRows;
    ptx::tma_load<kCluster>(pipeline.stage().b[box], operands.b[box / kPerMatrix],
                            {layer, kTransposed ? k : first, kTransposed ? first : k},
                            pipeline.full());
  }
}

// A thread's part in copying the scales of a tile's steps. By `cp_async`, they may have any
// strides.
template <const Tiling& kTiling, bool = kTiling.block_scaled>
class ScaleCopier {
 public:
  static constexpr int kThreads = kWarpgroup;

  // `source(row)` is the row of A's scales that a row of the result takes.
  template <class Args, class Source>
  CAKE_DEVICE ScaleCopier(const Args& args, Tile tile, u32 layer, Source source)
      : scales_(args.scales) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) a_[i] = scales_.a.at(0, source(tile.m + row(i)));
    const u32 n = min(tile.n + (kTiling.has_pair() ? 0 : half() * kScaleBlock), args.shape().n - 1);
    b_ = b_grid().at(layer, n / kScaleBlock);
  }

  // Those of the next step. The thread's other copies so far must be of this stage too.
  CAKE_DEVICE void copy(const Pipeline<kTiling>& pipeline) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (row(i) < kTiling.tile_m()) ptx::cp_async(pipeline.scales().a[row(i)], a_[i]);
      a_[i] += scales_.a.block_stride;
    }
    if (threadIdx.x >= kThreads - 2) ptx::cp_async(pipeline.scales().b[half()], b_);
    b_ += b_grid().block_stride;
  }

 private:
  static constexpr int kOwnRows = ceil_div(kTiling.tile_m(), kThreads);

  static CAKE_DEVICE u32 row(int i) { return threadIdx.x + i * kThreads; }
  static CAKE_DEVICE u32 half() { return threadIdx.x % 2; }
  CAKE_DEVICE const ScaleGrid& b_grid() const { return scales_.b[kTiling.has_pair() ? half() : 0]; }

  const BlockScales& scales_;
  const float *a_[kOwnRows], *b_;
};

template <const Tiling& kTiling>
struct ScaleCopier<kTiling, false> {
  static constexpr int kThreads = 0;

  template <class... Unused>
  CAKE_DEVICE explicit ScaleCopier(const Unused&...) {}
  CAKE_DEVICE void copy(const Pipeline<kTiling>&) {}
};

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
      ptx::tma_load<1>(pipeline.stage().a, args.operands.a, {0, tile.m, k}, pipeline.full());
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
