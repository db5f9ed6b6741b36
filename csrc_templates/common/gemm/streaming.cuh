// A few tokens times a weight, or times gate's and up's with the activation. Weights go from memory
// straight into the tensor cores' registers.
#pragma once

#include "common/gemm/streaming.h"
#include "common/gpu_math.cuh"

namespace cake::gemm {

// A CTA's tiles, and what becomes of their sums once its warps have shared out the columns.
template <const Share& kShare, Dtype kDtype, class Activation>
class StreamedTiles {
  static_assert(kDtype != Dtype::kFp32, "the kernel takes 16-bit values only");

 public:
  // The CTA takes the features of blockIdx.x, and the tokens from `top`.
  CAKE_DEVICE StreamedTiles(const Projection& args, u32 top, u32 bias_offset = 0)
      : args_(args), top_(top), bias_offset_(bias_offset) {}

 protected:
  static constexpr bool kGated = kShare.gated;
  static constexpr int kRowTiles = kShare.row_tiles, kTokenTiles = kShare.token_tiles;
  static constexpr int kWarps = kShare.warps, kSlices = kShare.slices, kSide = kShare.side();
  static constexpr int kFeatures = kShare.features();

  // Each lane's four sums of a tile: two tokens in each of its two halves.
  struct alignas(16) TileSums {
    float of[4];
  };
  using Sums = TileSums[kRowTiles][kTokenTiles];

  CAKE_DEVICE void store_sums(const Sums& sums) const {
    __shared__ TileSums per_warp[kWarps][kRowTiles * kTokenTiles][kWarpSize];
#pragma unroll
    for (int i = 0; i < kRowTiles * kTokenTiles; ++i) {
      per_warp[warp_][i][lane_] = sums[i / kTokenTiles][i % kTokenTiles];
    }
    __syncthreads();
    for (u32 tile = warp_; tile < kRowTiles * kTokenTiles; tile += kWarps) {
      TileSums total = per_warp[0][tile][lane_];
#pragma unroll
      for (int i = 4; i < 4 * kWarps; ++i)
        total.of[i % 4] += per_warp[i / 4][tile][lane_].of[i % 4];
      finish(tile / kTokenTiles, tile % kTokenTiles, add_slices(total));
    }
  }

  template <Dtype kFactors>
  static CAKE_DEVICE void multiply_run(TileSums& sums, Words<4> top, Words<4> bottom, Words<4> x) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      ptx::mma_m16n8k16<kFactors>(
          sums.of, {top.word[i], bottom.word[i], top.word[i + 1], bottom.word[i + 1]},
          {x.word[i], x.word[i + 1]});
    }
  }

  // Adds the products of matching pieces, and leaves the sums where one slice would have them.
  CAKE_DEVICE TileSums add_slices(TileSums pieces) const {
    if constexpr (kSlices == 1) return pieces;
    TileSums sums{};
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 row = lane_ / 4 * kSlices + slice,
                  col = (lane_ % 4 * 2 + i % 2) * kSlices + slice;
        sums.of[i] += __shfl_sync(~0u, pieces.of[i / 2 * 2 + slice % 2], 4 * row + col / 2);
      }
    }
    return sums;
  }

  // Gate and up are rounded before the activation, as they are where PyTorch makes them.
  CAKE_DEVICE void finish(int row_tile, int token_tile, TileSums total) const {
    if (lane_ / 4 >= kSide || lane_ % 4 * 2 >= kSide) return;
    const u32 token = first_token(token_tile) + lane_ % 4 * 2;
    FloatPair halves[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const u32 col = feature(row_tile, h, lane_ / 4);
      const float bias = bias_of({args_.bias[kGated ? h : 0], bias_offset_}, col);
      halves[h] = GpuMath<kDtype>::rounded({total.of[2 * h] + bias, total.of[2 * h + 1] + bias});
      store(kGated ? args_.projected[h] : args_.out, token, col, halves[h]);
    }
    if constexpr (kGated) {
      const Activation activation(args_.adjustments);
      store(args_.out, token, feature(row_tile, 0, lane_ / 4),
            activation.forward(activation.curve(halves[0]), halves[1]));
    }
  }

  CAKE_DEVICE float bias_of(Bias bias, u32 col) const {
    return widen<kDtype>(bias.data && col < args_.features ? *bias.at(col) : 0u);
  }

  CAKE_DEVICE void store(Rows to, u32 token, u32 col, FloatPair two_tokens) const {
    Run<kDtype, 2> run;
    run.set_pair(0, two_tokens);
#pragma unroll
    for (int i = 0; i < min(kSide, 2); ++i) {
      const bool live = to.data && col < args_.features && token + i < args_.tokens;
      if (live) *to.at(token + i, col) = run.word[0] >> 16 * i;
    }
  }

  // The row of the weight at a line of one half of a tile.
  static CAKE_DEVICE u32 feature(int row_tile, int half, u32 line) {
    return blockIdx.x * kFeatures + (kGated ? row_tile : 2 * row_tile + half) * kSide + line;
  }

  // Past the last feature, that one is read again.
  CAKE_DEVICE const u16* weight_row(int row_tile, int half, u32 line) const {
    return args_.weight[kGated ? half : 0].at(
        min(feature(row_tile, half, line), args_.features - 1));
  }

  CAKE_DEVICE u32 first_token(int tile) const { return top_ + tile * kSide; }

  const Projection& args_;
  const u32 top_, bias_offset_;
  const u32 warp_ = threadIdx.x / kWarpSize, lane_ = threadIdx.x % kWarpSize;
};

template <const Share& kShare, Dtype kDtype, class Activation, int kLoads>
class StreamingGemm : StreamedTiles<kShare, kDtype, Activation> {
  using Base = StreamedTiles<kShare, kDtype, Activation>;
  using Base::args_, Base::first_token, Base::lane_, Base::warp_;
  using Base::kRowTiles, Base::kTokenTiles, Base::kWarps;
  static constexpr int kRun = 32 * Base::kSlices, kStep = kLoads * kRun;

 public:
  using Base::Base;

  // `source(token)` is its row of x.
  //
  // A lane takes 8 neighbouring columns of a run. That is not the tensor core's order, but a
  // sum does not mind, so long as both factors have the same.
  template <class Source>
  CAKE_DEVICE void run(Source source) const {
    typename Base::Sums sums{};
    const u32 line = lane_ / (kRun / 8), first_col = lane_ % (kRun / 8) * 8;
    const u16 *weights[kRowTiles][2], *tokens[kTokenTiles];
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i)
      weights[i / 2][i % 2] = this->weight_row(i / 2, i % 2, line);
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) tokens[t] = args_.x.at(source(first_token(t) + line));

#pragma unroll 1
    for (u32 start = warp_ * kStep; start < args_.depth; start += kWarps * kStep) {
      Words<4> w[kLoads][kRowTiles][2], x[kLoads][kTokenTiles];
#pragma unroll
      for (int l = 0; l < kLoads; ++l) {
        const u32 col = start + l * kRun + first_col;
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) {
          w[l][i / 2][i % 2] = ptx::load_if<Access::kReadOnce, 16>(
              col < args_.depth, weights[i / 2][i % 2] + col, ptx::evict_first_if(true));
        }
#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t) {
          const bool live = col < args_.depth && first_token(t) + line < args_.tokens;
          x[l][t] = ptx::load_if<Access::kReadWrite, 16>(live, tokens[t] + col);
        }
      }
#pragma unroll
      for (int l = 0; l < kLoads; ++l) {
#pragma unroll
        for (int i = 0; i < kRowTiles * kTokenTiles; ++i) {
          const int r = i / kTokenTiles, t = i % kTokenTiles;
          Base::template multiply_run<kDtype>(sums[r][t], w[l][r][0], w[l][r][1], x[l][t]);
        }
      }
    }
    this->store_sums(sums);
  }
};

}  // namespace cake::gemm
