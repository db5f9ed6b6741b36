// What the kernels and the binding agree on: the arguments and the launch geometry.
#pragma once

#include "reproducible_linear/contract.h"

namespace cake::reproducible_linear {

struct Args {
  u32 tokens, features, depth;
  Dtype bias_dtype;
  const void *x, *weight, *bias;  // the last may be null
  i64 x_stride, weight_stride;
  float* out;  // dense
};

struct Tile {
  static constexpr int kStagePadding = 16;

  bool narrow;
  int tokens, features, thread_tokens, thread_features, slices, loads;

  CAKE_INLINE constexpr int slice_threads() const {
    return narrow ? kWarpSize : tokens / thread_tokens * (features / thread_features);
  }

  // What a slice has in shared memory: a piece of each factor's rows and, in turn, its sums.
  CAKE_INLINE constexpr int stage_floats(int rows) const {
    return kPieceCols * rows + kStagePadding;
  }
  CAKE_INLINE constexpr int slice_floats() const {
    return max(stage_floats(tokens) + stage_floats(features), slices > 1 ? tokens * features : 0);
  }

  CAKE_INLINE constexpr BlockShape block() const {
    const int floats = narrow ? 2 * thread_tokens * loads * kDealCols
                              : tokens * features + slices * slice_floats();
    return {slices * slice_threads(), floats * int(sizeof(float))};
  }

  CAKE_INLINE constexpr int cta_tokens() const { return narrow ? thread_tokens : tokens; }
  CAKE_INLINE constexpr int cta_features() const {
    return narrow ? slices * kWarpSize / kChains * thread_features : features;
  }

  CAKE_INLINE constexpr Grid grid(const Args& args) const {
    return Grid::of_tiles(ceil_div(args.tokens, cta_tokens()),
                          ceil_div(args.features, cta_features()), 1);
  }
};

}  // namespace cake::reproducible_linear
