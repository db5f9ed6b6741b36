// A group's sums on the GPU, and how lanes put theirs together.
#pragma once

#include "group_norm/formulas.h"

namespace cake::group_norm {

using Sums = If<kBackward, Pair, Moments>;

CAKE_DEVICE Moments recentered(Moments sums, float center) {
  const float step = sums.center - center, first = sums.first + sums.count * step;
  return {sums.count, center, first, sums.second + step * (sums.first + first)};
}

// The new center is near the joint mean, so that the variance never comes from a cancellation.
CAKE_DEVICE Moments operator+(Moments a, Moments b) {
  const float count = a.count + b.count;
  const float share = b.count * ptx::reciprocal_approx(max(count, 1.0f));
  const float center = a.center + (b.center - a.center) * share;
  a = recentered(a, center), b = recentered(b, center);
  return {count, center, a.first + b.first, a.second + b.second};
}

// That of the lane whose number differs by the bit `distance`.
CAKE_DEVICE float shuffled(float value, u32 distance) {
  return __shfl_xor_sync(~0u, value, distance);
}
CAKE_DEVICE Pair shuffled(Pair sums, u32 distance) {
  return {shuffled(sums.first, distance), shuffled(sums.second, distance)};
}
CAKE_DEVICE Moments shuffled(Moments sums, u32 distance) {
  return {shuffled(sums.count, distance), shuffled(sums.center, distance),
          shuffled(sums.first, distance), shuffled(sums.second, distance)};
}

// The neighbouring lanes that work on one group.
struct GroupTeam {
  u32 log2_lanes;

  CAKE_DEVICE u32 lanes() const { return 1u << log2_lanes; }
  CAKE_DEVICE u32 lane() const { return threadIdx.x & (lanes() - 1); }
  CAKE_DEVICE u32 group() const { return threadIdx.x >> log2_lanes; }

  // The whole warp must call this. Each team's first lane gets its result.
  template <class T, class Combine>
  CAKE_DEVICE T reduce(T own, Combine combine) const {
#pragma unroll
    for (u32 distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance < lanes()) own = combine(own, shuffled(own, distance));
    }
    return own;
  }
};

}  // namespace cake::group_norm
