// What the kernel and the binding agree on: the arguments and the tiles.
#pragma once

#include "common/base.h"
#include "common/projection.h"
#include "common/tensor_map.h"

namespace cake::gated_gemm {

// In backward, x is the MLP's gradient, weight[0] is down's, `projected` is read, and `out`, if it
// is wanted, is the activation again.
struct Args {
  TensorMap x_map, weight_map[2];
  Projection of;
  Rows gradient[2];  // of gate and of up
};

constexpr int kWarpgroup = 4 * kWarpSize, kConsumers = 2;
constexpr int kStageAlignment = 1024;  // of the swizzle

struct Tiling {
  bool backward, take_turns;
  int consumer_tokens, cols, stages, cluster;

  CAKE_INLINE constexpr int tokens() const {
    return take_turns ? consumer_tokens : kConsumers * consumer_tokens;
  }
  CAKE_INLINE constexpr int features() const { return backward ? cols : cols / 2; }

  // Forward copies a box of each weight's rows. Down's weight lies the other way, in square boxes.
  CAKE_INLINE constexpr int weight_box_rows() const { return backward ? kBoxCols : features(); }
  CAKE_INLINE constexpr int stage_bytes() const { return (tokens() + cols) * kBoxBytes; }

  CAKE_INLINE constexpr BlockShape block() const {
    return {(1 + kConsumers) * kWarpgroup, stages * stage_bytes() + kStageAlignment};
  }
};

}  // namespace cake::gated_gemm
