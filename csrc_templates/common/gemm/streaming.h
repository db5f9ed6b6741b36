// What `StreamingGemm` and its bindings agree on.
#pragma once

#include "common/projection.h"

namespace cake::gemm {

// A CTA's share. The tensor core's tile has two halves of 8 rows, and 8 columns. Where it is gated,
// the halves are the same rows of the gate's weight and of up's.
//
// With several `slices`, that many of its rows hold neighbouring pieces of one row of the weight,
// and as many columns those of one token. Only the products of matching pieces count, but memory
// is read in longer runs and by more CTAs, and that is what few tokens wait for.
struct Share {
  bool gated;
  int row_tiles, token_tiles, slices, warps;

  // The weight rows in half a tile, and the tokens in a tile.
  CAKE_INLINE constexpr int side() const { return 8 / slices; }
  CAKE_INLINE constexpr int features() const { return row_tiles * side() * (gated ? 1 : 2); }
  CAKE_INLINE constexpr int tokens() const { return token_tiles * side(); }
  CAKE_INLINE constexpr BlockShape block() const { return {warps * kWarpSize, 0}; }
  CAKE_INLINE constexpr Grid grid(const Projection& args) const {
    return {ceil_div(args.features, features()), ceil_div(args.tokens, tokens())};
  }
};

}  // namespace cake::gemm
