// How the host cuts a call into tiles.
#pragma once

#include <numeric>

#include "group_norm/problem.h"

namespace cake::group_norm {

// A slab is split no finer than this, which bounds the workspace. op.py has the same numbers.
constexpr u32 kLeastPartChannels = 16, kLeastPartBytes = 16 << 10;
constexpr u32 least_part_positions(bool channels_last) { return channels_last ? 32 : 256; }

// With channels last, a slab takes about a cache line of each position, or more.
constexpr u32 kLeastRowBytes = 128;

struct Planner {
  u32 element_bytes, tensors;  // a tile holds x, and in backward grad
  u32 threads, multiprocessors;
  u32 tile_bytes, whole_bytes, part_bytes;  // as family.toml explains

  // Whether every tile can be made of whole runs.
  bool has_runs(const Shape& shape) const {
    if (!shape.channels_last) return shape.positions % run() == 0;
    const u32 unit = groups_for(shape, kRunBytes);
    return shape.channels % run() == 0 && (unit == 1 || unit <= most_groups(shape));
  }

  Tiling plan(const Shape& shape, bool is_aligned) const {
    Tiling tiling;
    const u32 width = shape.group_channels(), unit = slab_unit(shape, is_aligned);
    const u64 group_bytes = u64(width) * shape.positions * element_bytes * tensors;
    // A small call gets smaller tiles, so that every SM has a few.
    const u64 share = shape.elements() * element_bytes * tensors / (3 * multiprocessors);

    u32 groups =
        shape.channels_last ? round_up(ceil_div(kLeastRowBytes / element_bytes, width), unit) : 1;
    groups = max<u64>(groups, min<u64>(tile_bytes, share) / group_bytes);
    groups = min(max(min(groups, most_groups(shape)) / unit, 1u) * unit, shape.groups);
    tiling.slab_groups = groups;
    tiling.channels = groups * width, tiling.positions = shape.positions;
    if (groups * group_bytes > whole_bytes || tiling.channels > most_channels())
      split(shape, is_aligned, min<u64>(part_bytes, share), tiling);

    tiling.group_channels = Divisor::of(width);
    tiling.slabs = Divisor::of(ceil_div(shape.groups, groups));
    tiling.channel_parts = Divisor::of(ceil_div(groups * width, tiling.channels));
    tiling.position_parts = ceil_div(shape.positions, tiling.positions);
    tiling.parts = Divisor::of(tiling.channel_parts.value * tiling.position_parts);
    tiling.tile_bytes = round_up(tiling.channels * tiling.positions * element_bytes, kRunBytes);
    share_out(shape.channels_last, is_aligned, tiling);
    return tiling;
  }

  u32 shared_bytes(const Tiling& tiling) const {
    return tensors * tiling.tile_bytes + tiling.segments * tiling.channels * 2 * sizeof(float);
  }

  u32 most_shared_bytes() const {
    const u32 inputs = max(max(whole_bytes, part_bytes), tensors * kLeastPartBytes);
    return inputs + tensors * kRunBytes +
           max(threads / strand_lanes(true, true) * run(), kMaxTileChannels) * 2 * sizeof(float);
  }

 private:
  u32 run() const { return kRunBytes / element_bytes; }
  u32 most_channels() const { return kMaxTileChannels * 2 / element_bytes; }
  u32 most_groups(const Shape& shape) const {
    return min(most_channels() / shape.group_channels(), kMaxTileGroups);
  }

  // The fewest groups whose channels are a multiple of `bytes`.
  u32 groups_for(const Shape& shape, u32 bytes) const {
    return bytes / std::gcd(bytes, shape.group_channels() * element_bytes);
  }

  // With channels last, a slab is whole sectors if it can be, or else whole runs.
  u32 slab_unit(const Shape& shape, bool is_aligned) const {
    if (!shape.channels_last || !is_aligned) return 1;
    const u32 for_sectors = groups_for(shape, 2 * kRunBytes);
    return for_sectors <= most_groups(shape) ? for_sectors : groups_for(shape, kRunBytes);
  }

  // Into parts of nearly equal size, each of up to `bytes`.
  void split(const Shape& shape, bool is_aligned, u32 bytes, Tiling& tiling) const {
    const auto even = [](u32 total, u32 most, u32 unit) {
      return min(round_up(ceil_div(total, ceil_div(total, most / unit * unit)), unit), total);
    };
    const bool is_last = shape.channels_last;
    const u32 capacity = max(bytes / tensors, kLeastPartBytes) / element_bytes;
    const u32 least_positions = min(least_part_positions(is_last), shape.positions);
    const u32 channels = min(capacity / least_positions, most_channels());
    if (tiling.channels > channels)
      tiling.channels = even(tiling.channels, channels, is_last && is_aligned ? run() : 1);
    if (tiling.positions > capacity / tiling.channels)
      tiling.positions = even(shape.positions, capacity / tiling.channels, is_last ? 1 : 8 * run());
  }

  // Gives the threads their strands, and their teams.
  void share_out(bool is_last, bool is_aligned, Tiling& tiling) const {
    const u32 values = is_aligned ? run() : 1, lanes = strand_lanes(is_last, is_aligned);
    const u32 across = is_last ? tiling.channels / values : tiling.channels;
    const u32 along = ceil_div(is_last ? tiling.positions : tiling.positions / values, lanes);
    tiling.strands_across = Divisor::of(across);
    tiling.segments = max(min(threads / lanes / across, along), 1u);
    tiling.log2_group_lanes = 31 - __builtin_clz(min<u32>(threads / tiling.slab_groups, kWarpSize));
  }
};

}  // namespace cake::group_norm
