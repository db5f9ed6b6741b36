// What the kernels and the binding agree on: the arguments and the launch geometry.
#pragma once

#include "common/base.h"
#include "common/mxfp8.h"

namespace cake::gated_act {

// BF16 rows, `stride` elements apart.
struct Input {
  const u16* data;
  i64 stride;

  CAKE_INLINE const u16* at(u32 row, u32 col) const { return data + (row * stride + col); }
};

// The result has `parts` of `rows` x `cols` side by side: the activation, or the gradients of gate
// and of up. What the forward row form reads comes first, to share one line of the constant cache.
struct Args {
  u32 rows, cols;
  Input gated;  // `cols` of gate, then `cols` of up
  mxfp8::Side rowwise, colwise;
  Input grad;
};

struct Form {
  bool backward, rowwise, colwise;

  CAKE_INLINE constexpr int parts() const { return backward ? 2 : 1; }
};

// Whether the scales of either side would have padding.
CAKE_INLINE constexpr bool has_padding(Form form, const Args& args) {
  return (args.rows | form.parts() * args.cols) % mxfp8::SwizzledScales::kTileRows != 0;
}

// A CTA's tile. Each thread loads `cols_per_thread` neighbours from each of `rows_per_thread` rows.
struct Tile {
  int rows, cols, rows_per_thread, cols_per_thread;
  int band;  // see Grid::of_tiles

  CAKE_INLINE constexpr int threads_across() const { return cols / cols_per_thread; }
  CAKE_INLINE constexpr int threads_down() const { return rows / rows_per_thread; }

  CAKE_INLINE constexpr BlockShape block(Form form) const {
    const int transposed_bytes = form.colwise ? form.parts() * rows * cols * sizeof(u16) : 0;
    return {threads_across() * threads_down(), transposed_bytes};
  }

  CAKE_INLINE constexpr Grid grid(const Args& args) const {
    return Grid::of_tiles(ceil_div(args.rows, rows), ceil_div(args.cols, cols), band);
  }

  CAKE_INLINE Fit fit(Form form, const Args& args) const {
    u64 addresses = u64(args.gated.data) | args.gated.stride * sizeof(u16) | u64(args.grad.data) |
                    args.grad.stride * sizeof(u16);
    if (form.rowwise) addresses |= u64(args.rowwise.codes) | u64(args.rowwise.scales);
    if (form.colwise) addresses |= u64(args.colwise.codes) | u64(args.colwise.scales) | args.rows;
    if (addresses % 16 != 0 || grid(args).z > 1) return Fit::kAny;
    const bool has_edges = args.rows % (rows * band) != 0 || args.cols % cols != 0;
    return has_edges || has_padding(form, args) ? Fit::kAligned : Fit::kWhole;
  }

  // Why `form` cannot use this tile, or null if it can.
  CAKE_INLINE constexpr const char* flaw(Form form) const {
    if (!is_power_of_two(rows) || !is_power_of_two(cols) || !is_power_of_two(rows_per_thread)) {
      return "its sizes must be powers of two";
    }
    if (cols < mxfp8::kBlock || (form.colwise && rows < mxfp8::kBlock)) {
      return "it must hold whole blocks of 32";
    }
    if (cols_per_thread != 8 && (cols_per_thread != 4 || form.colwise)) {
      return "a thread takes 8 columns, or 4 in a form with no colwise side";
    }
    const int threads = block(form).threads;
    return threads < kWarpSize || threads > 1024 ? "it must have 32 to 1024 threads" : nullptr;
  }
};

}  // namespace cake::gated_act
