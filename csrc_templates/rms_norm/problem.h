// What the kernels and the binding agree on: the arguments and the launch geometry.
#pragma once

#include "common/formats/scale_layouts.h"
#include "common/formats/scales.h"
#include "common/rows/strided.h"

namespace cake::rms_norm {

struct WeightType {
  bool exists;
  Dtype dtype;
};

CAKE_INLINE constexpr WeightType weight_named(const char* name, Dtype x) {
  return look_up<WeightType>(
      "weight", name, {{"same", {true, x}}, {"fp32", {true, Dtype::kFp32}}, {"none", {false, x}}});
}

// In backward, x is what was normalized, `residual` is the sum's gradient, and `out` is x's.
struct Args {
  u32 rows, cols;
  StridedRows x, residual;
  const void* weight;
  float eps, weight_offset;
  StridedRows out, sum;
  u32 rows_ahead;  // of its own, the row that a team of forward prefetches, if there is one

  u8* scales;
  Layout layout;
  ScaleRule rule;
  const float* given_scale;  // NVFP4 may have none

  StridedRows grad;
  float* workspace;  // `partials` rows of sums for the weight's gradient; null if it is not wanted
  u32 partials;
  void* weight_grad;
};

// The sum of squares has one order, whatever the geometry: each group of columns is added pairwise,
// the first level by FMA; group g goes into running sum g % 32, and those 32 are added pairwise.
constexpr u32 kGroupCols = 256;
constexpr u32 kLog2MaxCols = 21;  // so that the groups' sums fit in shared memory
constexpr u32 kMaxCols = 1 << kLog2MaxCols;

// The neighbours that a thread takes at once. A form that moves only 3 bytes a value has no time to
// spare for a block's scale in every 8.
CAKE_INLINE constexpr u32 chunk_cols(Format format, bool adds, Dtype dtype) {
  return format.quantizes() && !adds && dtype != Dtype::kFp32 ? 16 : 8;
}

// A team of threads takes a row: part of a warp, or whole warps. Narrow rows share a CTA.
// In backward it is as large as it may be, since each CTA stores a part of the weight's gradient.
struct Teams {
  static constexpr u32 kLeastThreads = 256, kLeastTeam = 4;

  u32 max_threads, chunks_per_thread;
  u32 chunk_cols, block_cols;  // the latter of the format
  bool backward;

  CAKE_INLINE constexpr BlockShape block(u32 cols) const {
    const u32 chunks = ceil_div(cols, chunk_cols);
    u32 threads = max(block_cols / chunk_cols, kLeastTeam);
    while (threads < min<u32>(chunks, kWarpSize)) threads *= 2;
    if (chunks > kWarpSize) {
      threads = min(round_up(ceil_div(chunks, chunks_per_thread), kWarpSize), max_threads);
    }
    const u32 teams = max((backward ? max_threads : kLeastThreads) / threads, 1u);
    const u32 floats = !backward ? ceil_div(cols, kGroupCols) : teams > 1 ? chunks * chunk_cols : 0;
    return {int(threads), int(teams * floats * sizeof(float)), int(teams)};
  }

  CAKE_INLINE constexpr BlockShape largest_block() const {
    const u32 floats =
        backward ? max_threads * chunks_per_thread * chunk_cols : kMaxCols / kGroupCols;
    return {int(max_threads), int(floats * sizeof(float))};
  }
};

// The kernel that finishes the weight's gradient gives each CTA a warp's width of columns.
constexpr BlockShape kWeightGradBlock{kWarpSize, 0, 16};

}  // namespace cake::rms_norm
