// What the Hopper GEMM and its binding agree on. It computes A [m, k] times B. Loads move 16-bit
// values, and `k` counts those, so two FP8 codes count as one and a box is one block of 128 wide.
#pragma once

#include "common/base.h"

namespace cake::gemm {

constexpr int kWarpgroup = 4 * kWarpSize, kConsumers = 2;
constexpr int kBoxBytes = 128, kBoxCols = kBoxBytes / sizeof(u16);  // TMA's boxes and their swizzle
constexpr int kMmaRows = 64, kWarpRows = 16;
constexpr int kScaleBlock = 128;
constexpr int kMaxSharedBytes = 227 << 10;
constexpr int kStageAlignment = 1024;  // of the swizzle

struct Operands {
  TensorMap a, b[2], out;  // the last for `BoxStore`
};

struct Shape {
  u32 m, n, k;
};

struct Tile {
  u32 m, n;  // its first row and column
};

enum class BLayout {
  kNK,      // a linear layer's weight
  kKN,      // the same in backward
  kPairNK,  // two weights: a tile holds the same rows of each, as its two halves
  kPairKN,
};

struct Tiling {
  BLayout b_layout;
  // Whether each consumer has tiles of its own, and multiplies during the other's epilogue.
  // Otherwise they share a tile of twice the rows.
  bool ping_pong;
  int consumer_rows, cols;  // of a consumer's accumulators
  int stages, cluster, band;
  bool transposed_a = false;  // whether A is [k, m] in memory
  bool reads_b_once = false;  // so that the L2 is to evict it first
  bool block_scaled = false;  // whether the operands are E4M3 codes, with `args.scales`
  int store_boxes = 0;        // of each warp, for `BoxStore`
  int unroll = 1;             // steps in each pass of a block-scaled main loop

  CAKE_INLINE constexpr bool has_pair() const {
    return b_layout == BLayout::kPairNK || b_layout == BLayout::kPairKN;
  }
  CAKE_INLINE constexpr bool transposed_b() const {
    return b_layout == BLayout::kKN || b_layout == BLayout::kPairKN;
  }

  CAKE_INLINE constexpr int tile_m() const {
    return ping_pong ? consumer_rows : kConsumers * consumer_rows;
  }
  CAKE_INLINE constexpr int tile_n() const { return has_pair() ? cols / 2 : cols; }

  // B comes in two boxes or more, for the CTAs of a cluster to share out.
  CAKE_INLINE constexpr int b_box_rows() const { return transposed_b() ? kBoxCols : cols / 2; }

  CAKE_INLINE constexpr BlockShape block() const {
    const int store_rows = store_boxes * kConsumers * kMmaRows;
    return {(1 + kConsumers) * kWarpgroup, (stages * (tile_m() + cols) + store_rows) * kBoxBytes};
  }

  // What is left of shared memory beside that, the stages' scales and their barriers.
  CAKE_INLINE constexpr int spare_bytes() const {
    const int scale_bytes = block_scaled ? (tile_m() + 2) * sizeof(float) : 0;
    return kMaxSharedBytes - block().shared_bytes - stages * (scale_bytes + 2 * sizeof(u64)) - 16;
  }
};

}  // namespace cake::gemm
