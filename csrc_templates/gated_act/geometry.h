// How the CUDA kernels divide a call. The binding launches by the same functions.
#pragma once

#include "gated_act/problem.h"

namespace cake::gated_act {

// Whether every thread's accesses are whole and naturally aligned, but for the colwise codes.
CAKE_INLINE bool is_aligned(Form form, const Args& args) {
  u64 bits = u64(args.gate) | u64(args.up) | u64(args.grad) | u64(args.up_grad) |
             u64(args.recomputed) | u64(args.rowwise.codes) | u64(args.colwise.codes);
  bits |= (args.gate_stride | args.up_stride | args.grad_stride | args.result_stride) *
          bytes_of(form.dtype);
  if (form.format.has_byte_scales()) bits |= u64(args.rowwise.scales) | u64(args.colwise.scales);
  return bits % 16 == 0 && args.cols % 8 == 0;
}

// Those are, if this holds too.
CAKE_INLINE bool has_aligned_columns(const Args& args) { return args.padded_rows % 16 == 0; }

// Whether scales of a byte are swizzled and fill their tiles, or the other formats' are floats.
CAKE_INLINE constexpr bool has_simple_scales(Form form, const Args& args) {
  if (!form.format.has_byte_scales()) return args.layout != Layout::kPacked;
  return args.layout == Layout::kSwizzled &&
         (args.rows | form.parts() * args.cols) % ByteScales::kTileRows == 0;
}

// A CTA's tile. In each of `batches`, a thread loads `cols_per_thread` neighbours from each of
// `rows_per_thread` rows.
struct Tile {
  int rows, cols, rows_per_thread, cols_per_thread, batches;
  int band;  // see Grid::of_tiles

  CAKE_INLINE constexpr int threads_across() const { return cols / cols_per_thread; }
  CAKE_INLINE constexpr int threads_down() const { return rows / rows_per_thread / batches; }

  // Whether the tile waits in shared memory for maxima that span its rows.
  static CAKE_INLINE constexpr bool is_staged(Form form) {
    return form.colwise || form.format.scope == Scope::kSquare;
  }

  CAKE_INLINE constexpr BlockShape block(Form form) const {
    const int staged_bytes = form.parts() * rows * cols * bytes_of(form.dtype);
    return {threads_across() * threads_down(), is_staged(form) ? staged_bytes : 0};
  }

  CAKE_INLINE u64 tiles_down(Form form, const Args& args) const {
    return u64(args.matrices(form)) * ceil_div(args.height(form), rows);
  }

  // Bands of about `band` tiles, all alike: a short last one would write a sliver of each column.
  CAKE_INLINE u32 even_band(Form form, const Args& args) const {
    const u64 down = tiles_down(form, args);
    return band == 1 ? 1 : ceil_div(down, max<u64>((down + band / 2) / band, 1));
  }

  CAKE_INLINE Grid grid(Form form, const Args& args) const {
    return Grid::of_tiles(tiles_down(form, args), ceil_div(args.cols, cols), args.band);
  }

  CAKE_INLINE Fit fit(Form form, const Args& args) const {
    if (!is_aligned(form, args) || grid(form, args).z > 1) return Fit::kAny;
    const bool has_edges =
        args.rows % (rows * band) != 0 || args.cols % cols != 0 || args.height(form) != args.rows;
    return has_edges || !has_simple_scales(form, args) ? Fit::kAligned : Fit::kWhole;
  }

  // Why `form` cannot use this tile, or null if it can.
  CAKE_INLINE constexpr const char* broken_rule(Form form) const {
    if (!is_power_of_two(rows) || !is_power_of_two(cols) || !is_power_of_two(rows_per_thread) ||
        !is_power_of_two(batches)) {
      return "its sizes must be powers of two";
    }
    const int length = form.format.block;
    if (cols < kSumCols || (form.rowwise && cols < length) || (form.colwise && rows < length)) {
      return "it must hold whole blocks";
    }
    if (form.format.scope == Scope::kSquare && (rows != length || cols != length)) {
      return "it must be one square block";
    }
    if (cols_per_thread != 8 && (cols_per_thread != 4 || is_staged(form))) {
      return "a thread takes 8 columns, or 4 where blocks lie along rows alone";
    }
    const int threads = block(form).threads;
    return threads < kWarpSize || threads > 1024 ? "it must have 32 to 1024 threads" : nullptr;
  }
};

// fp8_row gives each row a CTA, which goes along it in chunks of 8 columns.
struct RowWalk {
  static constexpr u32 kChunkCols = 8, kMaxSharedBytes = 96 << 10;

  u32 max_threads, chunks_per_thread;  // the latter is how many a thread loads at once

  static CAKE_INLINE constexpr u32 chunks(u32 cols) { return ceil_div(cols, kChunkCols); }
  static CAKE_INLINE constexpr u32 chunk_bytes(Form form) {
    return form.parts() * kChunkCols * bytes_of(form.dtype);
  }

  // These wait in shared memory for the row's maximum. The rest are computed twice.
  static CAKE_INLINE constexpr u32 kept_chunks(Form form, u32 cols) {
    return min(chunks(cols), kMaxSharedBytes / chunk_bytes(form));
  }

  CAKE_INLINE constexpr BlockShape largest_block() const {
    return {int(max_threads), kMaxSharedBytes};
  }

  // The fewest steps, made as even as they can be.
  CAKE_INLINE constexpr BlockShape block(Form form, u32 cols) const {
    const u32 loads = max(ceil_div(chunks(cols), chunks_per_thread), 1u);
    const u32 threads = round_up(ceil_div(loads, ceil_div(loads, max_threads)), kWarpSize);
    return {int(threads), int(kept_chunks(form, cols) * chunk_bytes(form))};
  }
};

// The second pass over the sums gives each row a warp.
constexpr int kRowsPerSumCta = 8;

}  // namespace cake::gated_act
