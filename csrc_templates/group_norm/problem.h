// What the kernels and the binding agree on.
#pragma once

#include "common/rows/partial_sums.h"
#include "common/rows/strided.h"

namespace cake::group_norm {

// What forward leaves for backward. A group's mean is `mean + rest`, since one float near 1000
// would be too coarse for a spread of 1.
struct Stats {
  float mean, rest, inverse_std;
};

struct Shape {
  u32 samples, channels, positions, groups;
  bool channels_last;

  CAKE_INLINE u32 group_channels() const { return channels / groups; }
  CAKE_INLINE u64 elements() const { return u64(samples) * channels * positions; }

  CAKE_INLINE u64 offset(u32 sample, u32 channel, u32 position) const {
    if (channels_last) return (u64(sample) * positions + position) * channels + channel;
    return (u64(sample) * channels + channel) * positions + position;
  }
};

struct Args {
  Shape shape;
  float eps;
  bool fp32_vectors;          // else the weight, the bias and their gradients have the dtype of x
  const void *x, *grad;       // forward has no `grad`
  const void *weight, *bias;  // null for 1 and for 0
  void* out;                  // the result, or the gradient of x
  Stats* stats;               // [samples, groups]
  void *weight_grad, *bias_grad;

  // The workspace. A row of `channel_sums` is a part of the weight's gradient, then of the bias's.
  // They are null if neither is wanted.
  float* part_sums;
  float* channel_sums;
  u32 most_parts;  // that `part_sums` has room for, of each group

  CAKE_INLINE PartialSums vector_grads(u32 rows) const {
    PartialSums sums{shape.channels, 2 * shape.channels};
    if (weight_grad) sums.vector[sums.vectors++] = {channel_sums, rows, weight_grad};
    if (bias_grad) sums.vector[sums.vectors++] = {channel_sums + shape.channels, rows, bias_grad};
    return sums;
  }
};

// On a GPU, a CTA holds a tile of one sample. A slab is some neighbouring groups, and is one tile
// or is split into parts: by positions and, if it is one wide group, by channels.
constexpr u32 kMaxTileGroups = 64, kMaxTileChannels = 256, kRunBytes = 16;

constexpr int kTableBytes = 5376;       // a CTA's static shared memory
constexpr int kResidentThreads = 1024;  // on an SM, which decides each one's registers

// A number, with the means to divide by it.
struct Divisor : FastDivisor {
  u32 value;

  static CAKE_INLINE Divisor of(u32 value) { return {FastDivisor::of(value), value}; }
  CAKE_INLINE u32 remainder(u32 n) const { return n - divide(n) * value; }
};

struct Tiling {
  u32 channels, positions;  // of a tile that crosses no edge
  u32 slab_groups;
  Divisor group_channels, slabs, parts, channel_parts;  // slabs of a sample, and parts of a slab
  u32 position_parts;

  Divisor strands_across;  // a tile's channels, or with channels last its runs of them
  u32 segments;            // the strands that share a channel
  u32 log2_group_lanes;    // of the team that adds up a group
  u32 tile_bytes;          // of one tensor, rounded up to whole runs
};

// The lanes of a strand; see tile.cuh.
CAKE_INLINE constexpr int strand_lanes(bool channels_last, bool is_aligned) {
  return channels_last ? 4 : is_aligned ? 8 : 16;
}

enum class Stage {
  kWhole,     // a slab is one tile
  kExchange,  // its parts stay in shared memory while they exchange their sums
  kReduce,    // it is too large for that, so one launch stores the parts' sums,
  kApply,     // and once they are merged, another reads it again
};

struct TileArgs : Args {
  Tiling tiling;
  Stage stage;
  u32 prefetch_ahead;  // in tiles; 0 for no prefetch
  u32 first_evicted;   // the first CTA that reads with an evict-first hint
};

struct VectorGrads {
  PartialSums sums;
  bool are_fp32;
};

}  // namespace cake::group_norm
