// What the decode kernel and the binding agree on.
#pragma once

#include "common/base.h"
#include "common/projection.h"

namespace cake::gated_mlp {

using Args = Projection;

// A CTA's share. A gated tile is 8 rows of the gate's weight and the same rows of up's.
struct Share {
  static constexpr int kTileRows = 16, kTileTokens = 8;

  bool gated;
  int row_tiles, token_tiles, warps;

  CAKE_INLINE constexpr int features() const { return row_tiles * kTileRows / (gated ? 2 : 1); }
  CAKE_INLINE constexpr int tokens() const { return token_tiles * kTileTokens; }
  CAKE_INLINE constexpr BlockShape block() const { return {warps * kWarpSize, 0}; }
  CAKE_INLINE constexpr Grid grid(const Args& args) const {
    return {ceil_div(args.features, features()), ceil_div(args.tokens, tokens())};
  }
};

}  // namespace cake::gated_mlp
