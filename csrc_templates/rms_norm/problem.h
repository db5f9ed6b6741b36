// What the kernels and the binding agree on: the arguments and the launch geometry.
#pragma once

#include "common/formats/scale_layouts.h"
#include "common/formats/scales.h"
#include "common/rows/normalize.h"
#include "common/rows/partial_sums.h"
#include "common/rows/strided.h"

namespace cake::rms_norm {

// RMSNorm; LayerNorm; RMSNorm of each group of columns; and that with a gate.
enum class Kind { kRms, kLayer, kGrouped, kGated };

CAKE_INLINE constexpr Kind kind_named(const char* name) {
  using K = Kind;
  return look_up<Kind>(
      "kind", name,
      {{"rms", K::kRms}, {"layer", K::kLayer}, {"grouped", K::kGrouped}, {"gated", K::kGated}});
}

struct Form {
  Kind kind;
  bool backward, adds;
  Format format;
  Dtype dtype;
  WeightType weight;
  bool bias;

  CAKE_INLINE constexpr bool centers() const { return kind == Kind::kLayer; }
  CAKE_INLINE constexpr bool is_gated() const { return kind == Kind::kGated; }
  CAKE_INLINE constexpr bool is_grouped() const { return kind == Kind::kGrouped || is_gated(); }
  CAKE_INLINE constexpr bool has_bias() const { return centers() && bias; }
  CAKE_INLINE constexpr u32 vectors() const { return weight.exists + has_bias(); }

  // FP32 is fine enough to show the rounding of a large mean, so a second sum corrects it.
  CAKE_INLINE constexpr bool corrects_mean() const { return centers() && dtype == Dtype::kFp32; }
  CAKE_INLINE constexpr u32 reductions() const { return 1 + centers() + corrects_mean(); }

  // The neighbours that a thread takes at once. A form that moves only 3 bytes a value has no time
  // to spare for a block's scale in every 8.
  CAKE_INLINE constexpr u32 chunk_cols() const {
    return format.quantizes() && !adds && dtype != Dtype::kFp32 ? 16 : 8;
  }
};

// `other` is the residual or the gate. In backward, x is what forward normalized and `out` is its
// gradient; `other` is the sum's gradient or the gate, and `other_out` the gate's gradient.
struct Args {
  u32 rows, cols;  // the latter of one group
  StridedRows x, other;
  const void* weight;
  float eps, weight_offset;
  StridedRows out, other_out;
  u32 rows_ahead;  // of its own, the row that a team of forward prefetches, if there is one

  u8* scales;
  Layout layout;
  ScaleRule rule;
  const float* given_scale;  // NVFP4 may have none

  const void* bias;  // in the weight's dtype
  u32 groups;
  FastDivisor per_group;

  StridedRows grad;
  float* workspace;  // `partials` rows of sums for the weight, then the bias; null if not wanted
  u32 partials;
  void* vector_grads[2];

  CAKE_INLINE u32 width() const { return groups * cols; }

  CAKE_INLINE PartialSums partial_sums(Form form) const {
    return {
        width(),
        form.vectors() * width(),
        form.vectors(),
        {{workspace, partials, vector_grads[0]}, {workspace + width(), partials, vector_grads[1]}}};
  }
};

constexpr u32 kLog2MaxCols = 21;  // so that a row's partial sums fit in shared memory
constexpr u32 kMaxCols = 1 << kLog2MaxCols;

// A team of threads takes a row: part of a warp, or whole warps. Narrow rows share a CTA.
// In backward it is as large as it may be, since each CTA stores a part of the weight's gradient.
struct Teams {
  static constexpr u32 kLeastThreads = 256, kLeastTeam = 4;

  Form form;
  u32 max_threads, chunks_per_thread;

  CAKE_INLINE constexpr BlockShape block(u32 cols) const {
    const u32 chunks = ceil_div(cols, form.chunk_cols());
    u32 threads = max(form.format.block / form.chunk_cols(), kLeastTeam);
    while (threads < min<u32>(chunks, kWarpSize)) threads *= 2;
    if (chunks > kWarpSize) threads = whole_warps(chunks);
    const u32 teams = max((form.backward ? max_threads : kLeastThreads) / threads, 1u);
    return shape(threads, teams, cols);
  }

  // Each CTA of a cluster that takes one row.
  CAKE_INLINE constexpr BlockShape block_in_cluster(u32 cols, u32 ctas) const {
    return shape(whole_warps(ceil_div(cols, form.chunk_cols() * ctas)), 1, cols);
  }

  CAKE_INLINE constexpr BlockShape largest_block() const {
    if (!form.backward) return shape(max_threads, 1, kMaxCols);
    return {int(max_threads), int(max_threads * chunks_per_thread * form.chunk_cols() * 4)};
  }

  CAKE_INLINE constexpr u32 whole_warps(u32 chunks) const {
    return min(round_up(ceil_div(chunks, chunks_per_thread), kWarpSize), max_threads);
  }

  CAKE_INLINE constexpr BlockShape shape(u32 threads, u32 teams, u32 cols) const {
    u32 floats = form.reductions() * ceil_div(cols, kSumGroupCols);
    if (form.backward) floats = teams > 1 ? round_up(cols, form.chunk_cols()) : 0;
    return {int(threads), int(teams * floats * sizeof(float)), int(teams)};
  }
};

// A team of up to `threads` in each of `ctas` holds `rows` rows, with `chunks` of each in a thread.
// An SM is to hold `resident` threads.
struct Tile {
  static constexpr u32 kLeastThreads = 128;

  u32 threads, chunks, rows, ctas, resident;
  bool persistent;

  CAKE_INLINE constexpr bool exists() const { return threads > 0 && rows > 0; }
  CAKE_INLINE constexpr u32 cta_threads() const { return max(threads, kLeastThreads); }
  CAKE_INLINE constexpr u32 teams() const { return cta_threads() / max(threads, 1u); }
  CAKE_INLINE constexpr u32 rows_per_cta() const { return teams() * rows; }
  CAKE_INLINE constexpr u32 max_cols(Form form) const {
    return ctas * threads * chunks * form.chunk_cols();
  }

  // With only the warps that a row needs.
  CAKE_INLINE constexpr BlockShape block(Form form, u32 cols) const {
    const u32 needed = round_up(ceil_div(cols, ctas * chunks * form.chunk_cols()), kWarpSize);
    return {int(min(threads, needed)), 0, int(teams())};
  }

  CAKE_INLINE constexpr u32 registers() const {
    return 65536 / max(resident, cta_threads()) / 8 * 8;
  }

  // With as many of its rows as leave registers for the arithmetic, which may be none.
  CAKE_INLINE constexpr Tile fitted(Form form) const {
    const u32 words = chunks * form.chunk_cols() / 4;  // for each byte of an element
    const u32 inputs = (1 + (form.adds || form.is_gated())) * (1 + persistent);
    const u32 for_row = inputs * words * bytes_of(form.dtype);
    const u32 for_vectors = form.vectors() * words * bytes_of(form.weight.dtype);
    const u32 for_arithmetic = form.kind == Kind::kRms || form.kind == Kind::kGrouped ? 24 : 32;
    Tile tile = *this;
    while (tile.rows > 0 && tile.rows * for_row + for_vectors + for_arithmetic > registers())
      tile.rows /= 2;
    return tile;
  }
};

}  // namespace cake::rms_norm
