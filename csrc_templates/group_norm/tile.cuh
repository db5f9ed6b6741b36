// A CTA's tile in shared memory, and how its threads go through it in either layout.
#pragma once

#include "common/ptx_async.cuh"
#include "group_norm/sums.cuh"

namespace cake::group_norm {

constexpr u32 kThreads = config::threads;

// Where a tile lies. Its channels and groups are counted from its first.
struct Place {
  u32 sample, first_group, first_channel, first_position, position_part;
  u32 groups, channels, positions;

  CAKE_DEVICE Place(const TileArgs& args, u32 slab, u32 part) {
    const Tiling& tiling = args.tiling;
    sample = tiling.slabs.divide(slab);
    first_group = tiling.slabs.remainder(slab) * tiling.slab_groups;
    groups = min(tiling.slab_groups, args.shape.groups - first_group);

    const u32 skipped = tiling.channel_parts.remainder(part) * tiling.channels;
    first_channel = first_group * tiling.group_channels.value + skipped;
    channels = min(tiling.channels, groups * tiling.group_channels.value - skipped);

    position_part = tiling.channel_parts.divide(part);
    first_position = position_part * tiling.positions;
    positions = min(tiling.positions, args.shape.positions - first_position);
  }
};

// A run is 16 bytes or, unless kAligned, one value. A strand is a few lanes that go along the
// positions, and keep to one channel or, with kChannelsLast, to one run of channels. So a thread's
// sums and factors stay in registers.
template <bool kChannelsLast, bool kAligned>
class Tile {
 public:
  static constexpr int kRun = kAligned ? kRunBytes / sizeof(Element) : 1;
  static constexpr int kStrandChannels = kChannelsLast ? kRun : 1;

  CAKE_DEVICE Tile(const TileArgs& args, const Place& place) : args_(args), place_(place) {}

  CAKE_DEVICE void start_loads(bool evict_first) const {
    const auto policy = ptx::evict_first_if<(config::evict_first_mib > 0)>(evict_first);
    for_each_strand([&](const Strand& strand) {
      load(strand, 0, args_.x, policy);
      if constexpr (kBackward) load(strand, 1, args_.grad, policy);
    });
  }

  // Asks the L2 for an aligned tile, with a request for each of its contiguous rows.
  CAKE_DEVICE void prefetch() const {
    const u32 rows = kChannelsLast ? place_.positions : place_.channels;
    const u32 bytes = (kChannelsLast ? place_.channels : place_.positions) * sizeof(Element);
    const u32 pitch = kChannelsLast ? args_.shape.channels : args_.shape.positions;
    const u64 start =
        args_.shape.offset(place_.sample, place_.first_channel, place_.first_position);
    const auto policy = ptx::evict_first_if(false);
#pragma unroll 1
    for (u32 row = threadIdx.x; row < rows; row += kThreads) {
      const u64 offset = start + u64(row) * pitch;
      ptx::prefetch_to_l2(static_cast<const Element*>(args_.x) + offset, bytes, policy);
      if constexpr (kBackward)
        ptx::prefetch_to_l2(static_cast<const Element*>(args_.grad) + offset, bytes, policy);
    }
  }

  CAKE_DEVICE float x_at(u32 channel, u32 position) const {
    const u32 index = kChannelsLast ? position * args_.tiling.channels + channel
                                    : channel * args_.tiling.positions + position;
    return widen<kDtype>(reinterpret_cast<const Element*>(held(0))[index]);
  }

  // Calls `add(sums, x - mean_of(channel), grad)` for every value. Afterwards, and after a barrier,
  // `channel_total` has each channel's pair of sums.
  template <class MeanOf, class Add>
  CAKE_DEVICE void sum_channels(MeanOf mean_of, Add add) const {
    for_each_strand([&](const Strand& strand) {
      float means[kStrandChannels];
      StrandSums own{};
      Pair* const sums = own.of_channel;
#pragma unroll
      for (int i = 0; i < kStrandChannels; ++i) means[i] = mean_of(strand.channel + i);
      for_each_run(strand, [&](u64, const Values& x, const Values& grad) {
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          add(sums[i % kStrandChannels], x[i] - means[i % kStrandChannels], grad[i]);
      });
#pragma unroll
      for (int distance = kLaneStride; distance < kLanes * kLaneStride; distance *= 2) {
#pragma unroll
        for (Pair& each : own.of_channel) each = each + shuffled(each, distance);
      }
      if (strand.exists && lane() == 0)
        *reinterpret_cast<StrandSums*>(channel_sums(strand.segment) + strand.channel) = own;
    });
  }

  CAKE_DEVICE Pair channel_total(u32 channel) const {
    Pair total{};
#pragma unroll 4
    for (u32 segment = 0; segment < args_.tiling.segments; ++segment)
      total = total + channel_sums(segment)[channel];
    return total;
  }

  // Stores `affine_of(channel)(x, grad)` for every value.
  template <class AffineOf>
  CAKE_DEVICE void write(AffineOf affine_of) const {
    for_each_strand([&](const Strand& strand) {
      Affine affine[kStrandChannels];
#pragma unroll
      for (int i = 0; i < kStrandChannels; ++i) affine[i] = affine_of(strand.channel + i);
      for_each_run(strand, [&](u64 offset, const Values& x, const Values& grad) {
        Values results;
#pragma unroll
        for (int i = 0; i < kRun; ++i) results[i] = affine[i % kStrandChannels](x[i], grad[i]);
        *reinterpret_cast<Packed*>(static_cast<Element*>(args_.out) + offset) = packed(results);
      });
    });
  }

 private:
  static constexpr int kLanes = strand_lanes(kChannelsLast, kAligned);
  // Neighbouring threads take neighbouring runs. With channels last, those are in different
  // strands.
  static constexpr int kLaneStride = kChannelsLast ? kWarpSize / kLanes : 1;
  static constexpr int kRunPositions = kChannelsLast ? 1 : kRun;
  using Packed = If<kAligned, Run<kDtype, kRunBytes / sizeof(Element)>, Element>;
  using Values = float[kRun];

  struct alignas(kStrandChannels > 1 ? 16 : 8) StrandSums {
    Pair of_channel[kStrandChannels];
  };

  // One lane's way: it takes every `step`th of the strand's runs, from `first` up to `end`.
  struct Strand {
    bool exists;
    u32 segment, channel;
    u32 first, step, end;
    u32 slot, slot_step;  // in shared memory
    u64 offset, stride;   // in the tensors
  };

  static CAKE_DEVICE u32 lane() { return threadIdx.x / kLaneStride % kLanes; }
  static CAKE_DEVICE u32 first_strand() {
    return threadIdx.x / (kLanes * kLaneStride) * kLaneStride + threadIdx.x % kLaneStride;
  }

  // Whole warps call `body`. A strand that does not exist has no runs.
  template <class Body>
  CAKE_DEVICE void for_each_strand(Body body) const {
    const Tiling& tiling = args_.tiling;
    const u32 across = tiling.strands_across.value, step = tiling.segments * kLanes;
#pragma unroll 1
    for (u32 base = 0; base < across * tiling.segments; base += kThreads / kLanes) {
      const u32 index = base + first_strand(), col = tiling.strands_across.remainder(index);
      Strand strand;
      strand.segment = tiling.strands_across.divide(index);
      strand.exists = strand.segment < tiling.segments && col * kStrandChannels < place_.channels;
      strand.channel = strand.exists ? col * kStrandChannels : 0;
      strand.first = kChannelsLast ? lane() * tiling.segments + strand.segment
                                   : strand.segment * kLanes + lane();
      strand.step = step;
      strand.end = strand.exists ? place_.positions / kRunPositions : 0;
      strand.offset = args_.shape.offset(place_.sample, place_.first_channel + strand.channel,
                                         place_.first_position + strand.first * kRunPositions);
      if constexpr (kChannelsLast) {
        strand.slot = strand.first * across + col, strand.slot_step = step * across;
        strand.stride = u64(step) * args_.shape.channels;
      } else {
        strand.slot = col * (tiling.positions / kRun) + strand.first, strand.slot_step = step;
        strand.stride = step * kRun;
      }
      body(strand);
    }
  }

  // Calls `body(offset, x, grad)` for a lane's runs.
  template <class Body>
  CAKE_DEVICE void for_each_run(Strand strand, Body body) const {
#pragma unroll 2
    for (u32 run = strand.first; run < strand.end; run += strand.step) {
      Values x, grad{};
      unpack(held(0)[strand.slot], x);
      if constexpr (kBackward) unpack(held(1)[strand.slot], grad);
      body(strand.offset, x, grad);
      strand.slot += strand.slot_step, strand.offset += strand.stride;
    }
  }

  template <class Policy>
  CAKE_DEVICE void load(const Strand& strand, u32 tensor, const void* data, Policy policy) const {
    const Element* from = static_cast<const Element*>(data) + strand.offset;
    Packed* to = held(tensor) + strand.slot;
    if constexpr (kAligned) {
#pragma unroll 1
      for (u32 run = strand.first; run < strand.end; run += strand.step) {
        ptx::cp_async(to, from, policy);
        to += strand.slot_step, from += strand.stride;
      }
    } else {
      constexpr int kAtOnce = 8;
#pragma unroll 1
      for (u32 run = strand.first; run < strand.end; run += kAtOnce * strand.step) {
        u32 values[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i, from += strand.stride) {
          const bool live = run + i * strand.step < strand.end;
          values[i] = ptx::load_if<Access::kReadWrite, sizeof(Element)>(live, from).word[0];
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i, to += strand.slot_step) {
          if (run + i * strand.step < strand.end) *to = values[i];
        }
      }
    }
  }

  static CAKE_DEVICE void unpack(Packed run, Values& values) {
    if constexpr (kAligned) {
#pragma unroll
      for (int i = 0; i < kRun; i += 2)
        values[i] = run.pair(i / 2).low, values[i + 1] = run.pair(i / 2).high;
    } else {
      values[0] = widen<kDtype>(run);
    }
  }

  static CAKE_DEVICE Packed packed(const Values& values) {
    Packed run;
    if constexpr (kAligned) {
#pragma unroll
      for (int i = 0; i < kRun; i += 2) run.set_pair(i / 2, {values[i], values[i + 1]});
    } else {
      run = narrow<kDtype>(values[0]);
    }
    return run;
  }

  // Shared memory holds x, in backward grad, and then each segment's sums.
  CAKE_DEVICE Packed* held(u32 tensor) const {
    extern __shared__ __align__(128) u8 dynamic_shared[];
    return reinterpret_cast<Packed*>(dynamic_shared + tensor * args_.tiling.tile_bytes);
  }
  CAKE_DEVICE Pair* channel_sums(u32 segment) const {
    return reinterpret_cast<Pair*>(held(1 + kBackward)) + segment * args_.tiling.channels;
  }

  const TileArgs& args_;
  const Place& place_;
};

}  // namespace cake::group_norm
