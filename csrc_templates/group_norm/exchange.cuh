// How the parts of a slab hand each other their groups' sums, through the L2. An earlier kernel
// marks every word as missing, so the sums need no flag and no fence.
#pragma once

#include "group_norm/formulas.h"
#include "group_norm/ptx.cuh"

namespace cake::group_norm {

constexpr u32 kMissing = ~0u;  // a NaN that no arithmetic gives

CAKE_DEVICE Sums recentered(Sums sums, float center) {
  const float step = sums.center - center, first = sums.first + sums.count * step;
  return {sums.count, center, first, sums.second + step * (sums.first + first)};
}

// The new center is near the joint mean, so that the variance never comes from a cancellation.
CAKE_DEVICE Sums merged(Sums a, Sums b) {
  const float count = a.count + b.count;
  if (!kBackward) {
    const float share = b.count * ptx::reciprocal_approx(max(count, 1.0f));
    const float center = a.center + (b.center - a.center) * share;
    a = recentered(a, center), b = recentered(b, center);
  }
  return {count, a.center, a.first + b.first, a.second + b.second};
}

// The neighbouring lanes that work on one group. The whole warp must call `reduce`.
struct GroupTeam {
  u32 log2_lanes;

  CAKE_DEVICE u32 lanes() const { return 1u << log2_lanes; }
  CAKE_DEVICE u32 lane() const { return threadIdx.x & (lanes() - 1); }
  CAKE_DEVICE u32 group() const { return threadIdx.x >> log2_lanes; }

  // The first lane gets the result. `combine(own, other)` may call `other` on any of its floats.
  template <class T, class Combine>
  CAKE_DEVICE T reduce(T own, Combine combine) const {
#pragma unroll 1
    for (u32 distance = 1; distance < lanes(); distance *= 2)
      own = combine(own, [&](float value) { return __shfl_xor_sync(~0u, value, distance); });
    return own;
  }
};

// The sums of each part of one group. A team that has no group has no parts.
class PartSums {
 public:
  CAKE_DEVICE PartSums(const TileArgs& args, GroupTeam team, u32 group, bool exists)
      : team_(team),
        parts_(exists ? args.tiling.parts.value : 0),
        sums_(args.part_sums + u64(group) * parts_) {}

  CAKE_DEVICE void post(u32 part, Sums sums) const {
    if (parts_ == 0 || team_.lane() > 0) return;
    ptx::store_relaxed(sums_ + part, {bits_of(sums.count), bits_of(sums.center),
                                      bits_of(sums.first), bits_of(sums.second)});
  }

  CAKE_DEVICE bool lacks(u32 part) const {
    return parts_ > 0 && is_missing(ptx::load_relaxed(sums_ + part));
  }

  // The merged sums, which `post(0, ...)` has left in place of the first part's.
  CAKE_DEVICE Sums total() const { return parts_ > 0 ? *sums_ : Sums{}; }

  // Merges the parts in a fixed order, as they arrive. A lane returns false if it gave up waiting.
  CAKE_DEVICE bool collect(Sums& total) const {
    constexpr int kAtOnce = 4, kPolls = 256, kPauseNanoseconds = 100;
    int polls = 0;
    total = {};
#pragma unroll 1
    for (u32 first = team_.lane(); first < parts_ && polls < kPolls;) {
      Words<4> loaded[kAtOnce]{};
      bool any_missing = false;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const u32 part = first + i * team_.lanes();
        if (part < parts_) loaded[i] = ptx::load_relaxed(sums_ + part);
      }
#pragma unroll
      for (const Words<4>& each : loaded) any_missing |= is_missing(each);
      if (any_missing) {
        ++polls;
        __nanosleep(kPauseNanoseconds);
        continue;
      }
#pragma unroll
      for (const Words<4>& each : loaded) total = merged(total, sums_from(each));
      first += kAtOnce * team_.lanes();
    }
    total = team_.reduce(total, [](Sums own, auto other) {
      return merged(own,
                    {other(own.count), other(own.center), other(own.first), other(own.second)});
    });
    return polls < kPolls;
  }

 private:
  static CAKE_DEVICE bool is_missing(Words<4> v) {
    return max(max(v.word[0], v.word[1]), max(v.word[2], v.word[3])) == kMissing;
  }
  static CAKE_DEVICE Sums sums_from(Words<4> v) {
    return {float_from(v.word[0]), float_from(v.word[1]), float_from(v.word[2]),
            float_from(v.word[3])};
  }

  const GroupTeam team_;
  const u32 parts_;
  Sums* const sums_;
};

}  // namespace cake::group_norm
