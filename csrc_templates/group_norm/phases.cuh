// What a CTA does with its tile: it loads it, reduces it to its groups' sums, and writes it out.
#pragma once

#include "common/rows/reduce.cuh"
#include "group_norm/exchange.cuh"
#include "group_norm/tile.cuh"

namespace cake::group_norm {

template <bool kChannelsLast, bool kAligned>
class Phases {
 public:
  CAKE_DEVICE Phases(const TileArgs& args, u32 slab, u32 part)
      : args_(args), place_(args, slab, part), team_{args.tiling.log2_group_lanes} {}

  CAKE_DEVICE PartSums part_sums() const {
    return {args_, team_, first_group() + team_.group(), team_.group() < place_.groups};
  }

  CAKE_DEVICE void load() const {
    tile().start_loads(blockIdx.x >= args_.first_evicted);
#pragma unroll 1
    for (u32 channel = threadIdx.x; channel < place_.channels; channel += kThreads)
      tables().weight[channel] = vector_at(args_, args_.weight, place_.first_channel + channel, 1);

    // The warps at the other end take the rest, so that their loads do not wait for the weight.
    const u32 from_end = kThreads - 1 - threadIdx.x;
    if constexpr (kBackward) {
      if (from_end < place_.groups)
        tables().stats[from_end] = args_.stats[first_group() + from_end];
    } else {
#pragma unroll 1
      for (u32 channel = from_end; channel < place_.channels; channel += kThreads)
        tables().bias[channel] = vector_at(args_, args_.bias, place_.first_channel + channel, 0);
    }
    ptx::cp_async_wait_all();
    __syncthreads();
  }

  // The first lane of each team gets its group's sums.
  CAKE_DEVICE Sums reduce() const { return reduce(Sums()); }  // the overload of this pass

  // Takes the whole groups' sums, from the same lanes.
  CAKE_DEVICE void write(Sums total, bool stores_stats) const {
    if (leads_a_group()) finish_group(total, stores_stats);
    __syncthreads();
    tile().write([&](u32 channel) {
      const float weight = tables().weight[channel];
      if (!kBackward) return Affine::of_forward(stats(channel), weight, tables().bias[channel]);
      const Pair means = tables().means[group_of(channel)];
      return Affine::of_backward(stats(channel), weight, means.first, means.second);
    });
  }

 private:
  struct Tables {
    Stats stats[kMaxTileGroups];
    Pair means[kMaxTileGroups];
    float weight[kMaxTileChannels], bias[kMaxTileChannels];
    Pair shares[kMaxTileChannels];  // of the group's sums
  };
  static_assert(sizeof(Tables) == kTableBytes);

  // A center for the team's group: the mean of a few values, which are scattered by the R2
  // sequence. It is near enough to the true mean that the sums about it lose nothing to
  // cancellation.
  CAKE_DEVICE float sample_center() const {
    constexpr int kSamples = 4;
    const u32 first = min(team_.group(), place_.groups - 1) * group_width();
    float samples[kSamples];
#pragma unroll
    for (int i = 0; i < kSamples; ++i) {
      const u32 n = team_.lane() * kSamples + i + 1;
      samples[i] = tile().x_at(first + __umulhi(n * 0xC13FA9A9, group_width()),
                               __umulhi(n * 0x91E10DA5, place_.positions));
    }
    return team_.reduce(sum_pairwise(samples) / kSamples,
                        [](float a, float b) { return (a + b) / 2; });
  }

  CAKE_DEVICE Moments reduce(Moments) const {
    const float center = sample_center();
    if (leads_a_group()) tables().stats[team_.group()].mean = center;
    __syncthreads();

    tile().sum_channels([&](u32 channel) { return stats(channel).mean; },
                        [](Pair& sums, float centered, float) {
                          sums.first += centered;
                          sums.second = fused_multiply_add(centered, centered, sums.second);
                        });
    const Pair sums = sum_groups([](u32, Pair sums) { return sums; });
    return {float(group_width() * place_.positions), center, sums.first, sums.second};
  }

  // A channel's sums are also the tile's part of the gradients of the bias and the weight.
  CAKE_DEVICE Pair reduce(Pair) const {
    tile().sum_channels([&](u32 channel) { return stats(channel).mean; },
                        [](Pair& sums, float centered, float grad) {
                          sums.first += grad;
                          sums.second = fused_multiply_add(grad, centered, sums.second);
                        });
    return sum_groups([&](u32 channel, Pair sums) {
      const float bias_grad = sums.first;
      const float weight_grad = weight_grad_of(stats(channel), sums.first, sums.second);
      if (args_.channel_sums) {
        const u32 channels = args_.shape.channels;
        const u64 row = u64(place_.sample) * args_.tiling.position_parts + place_.position_part;
        float* const to = args_.channel_sums + row * 2 * channels + place_.first_channel + channel;
        to[0] = weight_grad, to[channels] = bias_grad;
      }
      const float weight = tables().weight[channel];
      return Pair{bias_grad * weight, weight_grad * weight};
    });
  }

  // Adds up `share_of(channel, its sums)` over each group, after `sum_channels`.
  template <class ShareOf>
  CAKE_DEVICE Pair sum_groups(ShareOf share_of) const {
    __syncthreads();
#pragma unroll 1
    for (u32 channel = threadIdx.x; channel < place_.channels; channel += kThreads)
      tables().shares[channel] = share_of(channel, tile().channel_total(channel));
    __syncthreads();

    const u32 width = group_width();
    const u32 first = team_.group() * width, end = min(first + width, place_.channels);
    Pair sums{};
#pragma unroll 1
    for (u32 channel = first + team_.lane(); channel < end; channel += team_.lanes())
      sums = sums + tables().shares[channel];
    return team_.reduce(sums, Plus());
  }

  CAKE_DEVICE void finish_group(Moments total, bool stores_stats) const {
    const Stats stats = tables().stats[team_.group()] = stats_of(total, args_.eps);
    if (stores_stats) args_.stats[first_group() + team_.group()] = stats;
  }

  CAKE_DEVICE void finish_group(Pair total, bool) const {
    const float count = float(args_.tiling.group_channels.value) * args_.shape.positions;
    tables().means[team_.group()] = {total.first / count, total.second / count};
  }

  static CAKE_DEVICE Tables& tables() {
    __shared__ Tables tables;
    return tables;
  }

  CAKE_DEVICE Tile<kChannelsLast, kAligned> tile() const { return {args_, place_}; }
  CAKE_DEVICE bool leads_a_group() const {
    return team_.lane() == 0 && team_.group() < place_.groups;
  }
  CAKE_DEVICE u32 first_group() const {  // among those of all samples
    return place_.sample * args_.shape.groups + place_.first_group;
  }
  CAKE_DEVICE u32 group_width() const {  // within the tile
    return min(args_.tiling.group_channels.value, place_.channels);
  }
  CAKE_DEVICE u32 group_of(u32 channel) const {
    return args_.tiling.group_channels.divide(channel);
  }
  CAKE_DEVICE const Stats& stats(u32 channel) const { return tables().stats[group_of(channel)]; }

  const TileArgs& args_;
  const Place place_;
  const GroupTeam team_;
};

}  // namespace cake::group_norm
