// `StreamingGemm` for block-scaled weights. Codes are widened to FP16, which holds them exactly,
// and each block's sums are scaled and added in FP32.
#pragma once

#include "common/formats/encoders.cuh"
#include "common/gemm/fp8.h"
#include "common/gemm/streaming.cuh"
#include "common/global_memory.cuh"

namespace cake::fp8_decode {

using gemm::kScaleBlock;

constexpr Format kFormat = format_named("fp8_block");

// With kQuantizes, the tokens are 16-bit values, and each CTA quantizes what it loads of them.
template <const gemm::Share& kShare, Dtype kDtype, class Activation, int kLoads, bool kQuantizes>
class Fp8StreamingGemm : gemm::StreamedTiles<kShare, kDtype, Activation> {
  using Base = gemm::StreamedTiles<kShare, kDtype, Activation>;
  using Base::args_, Base::first_token, Base::lane_, Base::warp_;
  using Base::kGated, Base::kRowTiles, Base::kSlices, Base::kTokenTiles, Base::kWarps;
  using typename Base::Sums, typename Base::TileSums;

 public:
  // `source(token)` is its row of x.
  template <class Source>
  CAKE_DEVICE Fp8StreamingGemm(const gemm::Fp8Args& args, const Projection& mlp, u32 expert,
                               u32 top, Source source)
      : Base(mlp, top, expert * args.bias_stride), scales_(args.scales) {
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i)
      weights_[i / 2][i % 2] = this->weight_row(i / 2, i % 2, line_);
#pragma unroll
    for (int h = 0; h < kWeights; ++h)
      weight_scales_[h] = scales_.b[h].at(expert, Base::feature(0, 0, 0) / kScaleBlock);
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      const u32 row = source(first_token(t) + line_);
      tokens_[t] = mlp.x.at(row), token_scales_[t] = scales_.a.at(0, row);
    }
  }

  CAKE_DEVICE void run() const {
    Sums sums{};
#pragma unroll 1
    for (u32 start = ptx::uniform(warp_) * kStep; start < args_.depth; start += kWarps * kStep) {
      Block blocks[kBlocks];
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) blocks[b] = load(start + b * kBlockLoads * kRun);
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) multiply(blocks[b], sums);
    }
    this->store_sums(sums);
  }

 private:
  // A lane loads 16 codes, so a slice has 64: a block is two slices, or two loads of the only one.
  static constexpr int kRun = 64 * kSlices, kStep = kLoads * kRun;
  static constexpr int kBlockLoads = kSlices == 1 ? 2 : 1, kBlocks = kLoads / kBlockLoads;
  static constexpr int kWeights = kGated ? 2 : 1;

  using Codes = Words<4>;
  using Values = Run<kDtype, 16>;
  using Encoder = GeneralEncoder<kFormat, kDtype, __CUDA_ARCH__>;

  // A lane's part of one block of a token.
  struct Token {
    Codes codes[kBlockLoads];
    Values values[kBlockLoads];
    float scale;
  };

  struct Block {
    Codes weights[kBlockLoads][kRowTiles][2];
    float weight_scales[kWeights];
    Token tokens[kTokenTiles];
  };

  static CAKE_DEVICE float load_scale(bool live, const float* first, u32 block, u32 stride) {
    return float_from(
        ptx::load_if<Access::kReadWrite, 4>(live, first + u64(block) * stride).word[0]);
  }

  CAKE_DEVICE Block load(u32 start) const {
    Block block;
#pragma unroll
    for (int l = 0; l < kBlockLoads; ++l) {
      const u32 col = start + l * kRun + first_col_;
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        block.weights[l][i / 2][i % 2] = ptx::load_if<Access::kReadOnce, 16>(
            col < args_.depth, weights_[i / 2][i % 2] + col / 2, ptx::evict_first_if(true));
      }
    }
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) block.tokens[t] = load_token(t, start);
    const u32 summed = start + lane_ % 4 * 2 % kSlices * 64;  // the slice of this lane's sums
#pragma unroll
    for (int h = 0; h < kWeights; ++h) {
      block.weight_scales[h] = load_scale(summed < args_.depth, weight_scales_[h],
                                          summed / kScaleBlock, scales_.b[h].block_stride);
    }
    return block;
  }

  CAKE_DEVICE Token load_token(int tile, u32 start) const {
    const u32 depth = first_token(tile) + line_ < args_.tokens ? args_.depth : 0;
    Token token;
#pragma unroll
    for (int l = 0; l < kBlockLoads; ++l) {
      const u32 col = start + l * kRun + first_col_;
      if constexpr (kQuantizes) {
        using Memory = GlobalMemory<Fit::kAligned>;
        token.values[l] = Memory::load_or_zero<kDtype, 16>(tokens_[tile] + col, col < depth);
      } else {
        token.codes[l] = ptx::load_if<Access::kReadWrite, 16>(col < depth, tokens_[tile] + col / 2);
      }
    }
    if constexpr (!kQuantizes) {
      const u32 block = (start + first_col_) / kScaleBlock;
      token.scale = load_scale(block * kScaleBlock < depth, token_scales_[tile], block,
                               scales_.a.block_stride);
    }
    return token;
  }

  static CAKE_DEVICE void quantize(Token& token) {
    auto amax = Encoder::start();
#pragma unroll
    for (const Values& values : token.values) amax.add(values);
    amax.template reduce_lanes<8 / kBlockLoads>();
    const Encoder encoder(amax, ScaleRule{});
#pragma unroll
    for (int l = 0; l < kBlockLoads; ++l) token.codes[l] = encoder.codes(token.values[l]);
    token.scale = float_from(encoder.scale());
  }

  static CAKE_DEVICE Words<4> widened(Codes codes, int half) {
    Words<4> values;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values.word[i] = ptx::widen_e4m3x2_to_f16x2(codes.word[2 * half + i / 2] >> i % 2 * 16);
    return values;
  }

  CAKE_DEVICE void multiply(Block& block, Sums& sums) const {
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      Token& token = block.tokens[t];
      if constexpr (kQuantizes) quantize(token);
      // Lane 4c has the scale of the tile's column c. With slices, a lane's two sums share one.
      float of_token[2];
      of_token[0] = __shfl_sync(~0u, token.scale, lane_ % 4 * 8);
      of_token[1] = kSlices > 1 ? of_token[0] : __shfl_sync(~0u, token.scale, lane_ % 4 * 8 + 4);
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        TileSums part{};
#pragma unroll
        for (int i = 0; i < 2 * kBlockLoads; ++i) {
          const auto& [top, bottom] = block.weights[i / 2][r];
          Base::template multiply_run<Dtype::kFp16>(part, widened(top, i % 2),
                                                    widened(bottom, i % 2),
                                                    widened(token.codes[i / 2], i % 2));
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float factor = of_token[i % 2] * block.weight_scales[kGated ? i / 2 : 0];
          sums[r][t].of[i] = fused_multiply_add(part.of[i], factor, sums[r][t].of[i]);
        }
      }
    }
  }

  const gemm::BlockScales& scales_;
  const u32 line_ = lane_ / (kRun / 16), first_col_ = lane_ % (kRun / 16) * 16;
  const u16 *weights_[kRowTiles][2], *tokens_[kTokenTiles];
  const float *weight_scales_[kWeights], *token_scales_[kTokenTiles];
};

}  // namespace cake::fp8_decode
