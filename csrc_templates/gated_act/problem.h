// What the kernels and the binding agree on: the arguments and the launch geometry.
#pragma once

#include "common/base.h"
#include "common/mxfp8.h"

namespace cake::gated_act {

// BF16 rows, `stride` elements apart.
struct Input {
  const u16* data;
  i64 stride;
};

// The result has `parts` of `rows` x `cols` side by side: the activation, or the gradients of gate
// and of up.
struct Args {
  u32 rows, cols;
  Input gate, up, grad;
  mxfp8::Side rowwise, colwise;
};

struct Form {
  bool backward, rowwise, colwise;

  CAKE_INLINE constexpr int parts() const { return backward ? 2 : 1; }
};

// A CTA's tile. Each thread loads 8 columns of `rows_per_thread` rows.
struct Tile {
  static constexpr int kColsPerThread = 8;

  int rows, cols, rows_per_thread;

  CAKE_INLINE constexpr int threads_across() const { return cols / kColsPerThread; }
  CAKE_INLINE constexpr int threads_down() const { return rows / rows_per_thread; }

  CAKE_INLINE constexpr BlockShape block(Form form) const {
    const int transposed_bytes = form.colwise ? form.parts() * rows * cols * sizeof(u16) : 0;
    return {threads_across() * threads_down(), transposed_bytes};
  }

  CAKE_INLINE constexpr Grid grid(const Args& args) const {
    return Grid::of_tiles(ceil_div(args.rows, rows), ceil_div(args.cols, cols));
  }

  // Why `form` cannot use this tile, or null if it can.
  CAKE_INLINE constexpr const char* flaw(Form form) const {
    if (!is_power_of_two(rows) || !is_power_of_two(cols) || !is_power_of_two(rows_per_thread)) {
      return "its sizes must be powers of two";
    }
    if (cols < mxfp8::kBlock || (form.colwise && rows < mxfp8::kBlock)) {
      return "it must hold whole blocks of 32";
    }
    const int threads = block(form).threads;
    return threads < kWarpSize || threads > 1024 ? "it must have 32 to 1024 threads" : nullptr;
  }
};

}  // namespace cake::gated_act
