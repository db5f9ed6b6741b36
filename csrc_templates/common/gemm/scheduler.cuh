// The order of a persistent CTA's tiles.
#pragma once

#include "common/gemm/problem.h"

namespace cake::gemm {

// Clusters take tiles in turn. This is the one of a CTA's turn.
template <const Tiling& kTiling>
CAKE_DEVICE u32 index_of(u32 turn) {
  return (turn * gridDim.x + blockIdx.x) / kTiling.cluster;
}

// Tiles go down a band of rows and then across, so that those at work together share their operands
// in the L2. The CTAs of a cluster have neighbouring rows, and count as one in `down`.
template <const Tiling& kTiling>
CAKE_DEVICE Tile tile_in_bands(u32 index, u32 down, u32 across) {
  constexpr u32 kCluster = kTiling.cluster, kBand = kTiling.band;
  constexpr u32 kTileM = kTiling.tile_m(), kTileN = kTiling.tile_n();
  const u32 top = index / (kBand * across) * kBand;
  const u32 within = index - top * across, height = min(kBand, down - top);
  const u32 rank = blockIdx.x % kCluster;
  return {((top + within % height) * kCluster + rank) * kTileM, within / height * kTileN};
}

template <const Tiling& kTiling>
class TileScheduler {
 public:
  // Whether `live_rows(tile)` says how many of a tile's rows are worth multiplying.
  static constexpr bool kHasShortTiles = false;

  // By one thread before the cluster syncs, and by all once they may read global memory.
  static CAKE_DEVICE void init() {}
  template <class Args>
  static CAKE_DEVICE void prepare(const Args&) {}

  template <class Args>
  CAKE_DEVICE explicit TileScheduler(const Args& args)
      : down_(ceil_div(args.shape().m, kClusterRows)),
        across_(ceil_div(args.shape().n, kTileN)),
        steps_(ceil_div(args.shape().k, kBoxCols)) {}

  CAKE_DEVICE bool has(u32 turn) const { return index_of<kTiling>(turn) < down_ * across_; }
  CAKE_DEVICE u32 steps(u32) const { return steps_; }
  CAKE_DEVICE Tile tile(u32 turn) const {
    return tile_in_bands<kTiling>(index_of<kTiling>(turn), down_, across_);
  }

 private:
  static constexpr int kClusterRows = kTiling.cluster * kTiling.tile_m(), kTileN = kTiling.tile_n();

  const u32 down_, across_, steps_;
};

}  // namespace cake::gemm
