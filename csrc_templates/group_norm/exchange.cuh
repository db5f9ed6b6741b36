// How the parts of a slab hand each other their groups' sums, through the L2. An earlier kernel
// marks every word as missing, so the sums need no flag and no fence.
#pragma once

#include "common/ptx_async.cuh"
#include "common/rows/reduce.cuh"
#include "group_norm/sums.cuh"

namespace cake::group_norm {

// The sums of each part of one group. A team that has no group has no parts. Groups lie as far
// apart as the workspace allows, which spreads a slab's traffic over the L2.
class PartSums {
 public:
  CAKE_DEVICE PartSums(const TileArgs& args, GroupTeam team, u32 group, bool exists)
      : team_(team),
        parts_(exists ? args.tiling.parts.value : 0),
        slots_(reinterpret_cast<Slot*>(args.part_sums) + u64(group) * args.most_parts) {}

  CAKE_DEVICE void clear(u32 part) const {
    if (parts_ > 0) slots_[part] = filled(kMissing);
  }

  // The tiles that came since the slot was cleared may have pushed it out of the L2.
  CAKE_DEVICE void prefetch(u32 part) const {
    if (parts_ > 0 && team_.lane() == 0) ptx::prefetch_to_l2(slots_ + part);
  }

  CAKE_DEVICE void post(u32 part, Sums sums) const {
    if (parts_ > 0 && team_.lane() == 0) ptx::store_relaxed(slots_ + part, as<Slot>(sums));
  }

  CAKE_DEVICE bool lacks(u32 part) const {
    return parts_ > 0 && is_missing(ptx::load_relaxed(slots_ + part));
  }

  // The merged sums, which `post(0, ...)` has left in place of the first part's.
  CAKE_DEVICE Sums total() const { return parts_ > 0 ? as<Sums>(*slots_) : Sums{}; }

  // Polls delay the posts that they wait for. So where there are many parts, one thread first waits
  // for the part that starts last. The whole CTA must call this.
  CAKE_DEVICE void wait_for_last(u32 parts) const {
    if (parts <= kWarpSize) return;
#pragma unroll 1
    for (int polls = 0; threadIdx.x == 0 && polls < kPolls && lacks(parts - 1); ++polls)
      __nanosleep(kPauseNanoseconds);
    __syncthreads();
  }

  // Merges the parts in a fixed order. A lane returns false if it gave up waiting for one.
  CAKE_DEVICE bool collect(Sums& total) const {
    constexpr int kAtOnce = 16 / kWords;
    int polls = 0;
    total = {};
#pragma unroll 1
    for (u32 first = team_.lane(); first < parts_; first += kAtOnce * team_.lanes()) {
      const auto part = [&](int i) { return first + i * team_.lanes(); };
      Slot loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) loaded[i] = filled(part(i) < parts_ ? kMissing : 0);
#pragma unroll 1
      for (; polls < kPolls; ++polls) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (is_missing(loaded[i])) loaded[i] = ptx::load_relaxed(slots_ + part(i));
        }
        bool any_missing = false;
#pragma unroll
        for (const Slot& each : loaded) any_missing |= is_missing(each);
        if (!any_missing) break;
        __nanosleep(kPauseNanoseconds);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce && part(i) < parts_; ++i) total = total + as<Sums>(loaded[i]);
    }
    total = team_.reduce(total, Plus());
    return polls < kPolls;
  }

 private:
  static constexpr u32 kMissing = ~0u;  // a NaN that no arithmetic gives
  static constexpr int kPolls = 256, kPauseNanoseconds = 100;
  static constexpr int kWords = sizeof(Sums) / sizeof(float);
  using Slot = Words<kWords>;

  static CAKE_DEVICE Slot filled(u32 word) {
    Slot slot;
#pragma unroll
    for (u32& each : slot.word) each = word;
    return slot;
  }

  static CAKE_DEVICE bool is_missing(Slot slot) {
    u32 largest = 0;
#pragma unroll
    for (const u32 word : slot.word) largest = max(largest, word);
    return largest == kMissing;
  }

  template <class To, class From>
  static CAKE_DEVICE To as(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
  }

  const GroupTeam team_;
  const u32 parts_;
  Slot* const slots_;
};

}  // namespace cake::group_norm
