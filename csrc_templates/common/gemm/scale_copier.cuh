// How a producer brings a block-scaled stage its scales. By `cp_async`, they may have any strides.
#pragma once

#include "common/gemm/block_scales.h"
#include "common/gemm/pipeline.cuh"

namespace cake::gemm {

// One thread's part, for one tile. For 16-bit operands there is nothing to do.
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

  // Those of the next step.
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

}  // namespace cake::gemm
