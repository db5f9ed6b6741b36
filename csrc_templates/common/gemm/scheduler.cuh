// The order of a persistent CTA's tiles.
#pragma once

#include "common/gemm/problem.h"

namespace cake::gemm {

struct Tile {
  u32 m, n;  // its first row and column
};

// Clusters take tiles in turn, down a band of rows and then across, so that those at work together
// share their operands in the L2. The CTAs of a cluster have neighbouring rows.
template <const Tiling& kTiling>
class TileScheduler {
 public:
  CAKE_DEVICE explicit TileScheduler(Shape shape)
      : down_(ceil_div(shape.m, kCluster * kTileM)),
        across_(ceil_div(shape.n, kTileN)),
        k_(shape.k) {}

  CAKE_DEVICE u32 k() const { return k_; }
  CAKE_DEVICE bool has(u32 turn) const { return index(turn) < down_ * across_; }

  CAKE_DEVICE Tile tile(u32 turn) const {
    const u32 top = index(turn) / (kBand * across_) * kBand;
    const u32 within = index(turn) - top * across_, height = min<u32>(kBand, down_ - top);
    const u32 rank = blockIdx.x % kCluster;
    return {((top + within % height) * kCluster + rank) * kTileM, within / height * kTileN};
  }

 private:
  static constexpr int kTileM = kTiling.tile_m(), kTileN = kTiling.tile_n();
  static constexpr int kCluster = kTiling.cluster, kBand = kTiling.band;

  static CAKE_DEVICE u32 index(u32 turn) { return (turn * gridDim.x + blockIdx.x) / kCluster; }

  const u32 down_, across_, k_;
};

}  // namespace cake::gemm
