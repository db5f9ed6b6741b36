// What the kernels and the binding agree on: what a program computes, and its arguments.
#pragma once

#include "common/adjustments.h"
#include "common/formats/scale_layouts.h"
#include "common/formats/scales.h"
#include "common/rows/strided.h"

namespace cake::gated_act {

// Which values are written: the activation, its gradients, both, or the input itself.
enum class Stage { kForward, kBackward, kRecompute, kQuantize };

CAKE_INLINE constexpr Stage stage_named(const char* name) {
  using S = Stage;
  return look_up<Stage>("stage", name,
                        {{"fwd", S::kForward},
                         {"bwd", S::kBackward},
                         {"recompute", S::kRecompute},
                         {"quantize", S::kQuantize}});
}

struct Form {
  Stage stage;
  Format format;
  bool rowwise, colwise;
  Dtype dtype = Dtype::kBf16;
  bool interleaved = false, weighted = false, skip_padding = false, adjusted = false;
  bool gated = true;

  CAKE_INLINE constexpr bool backward() const { return stage == Stage::kBackward || recomputes(); }
  CAKE_INLINE constexpr bool recomputes() const { return stage == Stage::kRecompute; }
  CAKE_INLINE constexpr bool has_up() const { return gated && stage != Stage::kQuantize; }
  CAKE_INLINE constexpr bool quantizes() const { return format.quantizes(); }
  CAKE_INLINE constexpr bool sums_rows() const { return backward() && weighted; }

  // The gradients of gate and of up are two parts, side by side. Interleaved, they are one part
  // that is twice as wide, and columns are counted in it.
  CAKE_INLINE constexpr int parts() const { return backward() && gated && !interleaved ? 2 : 1; }
  CAKE_INLINE constexpr int cols_per_gate() const { return backward() && interleaved ? 2 : 1; }
};

// Which rows hold tokens. The rest are padding.
struct Experts {
  const int* bounds;  // each expert's count or, if the rows are sorted, where its rows end
  u32 count;
  u32 alignment;  // of the starts of sorted rows; 0 where each expert has a matrix of its own

  CAKE_INLINE u32 matrices() const { return alignment ? 1 : count; }

  CAKE_INLINE bool is_live(u32 matrix, int row) const {
    if (!alignment) return row < bounds[matrix];
    u32 expert = 0;  // becomes the first that ends after the row
    for (u32 left = count; left > 0;) {
      const u32 half = left / 2;
      const bool ended = bounds[expert + half] <= row;
      expert += ended ? half + 1 : 0;
      left = ended ? left - half - 1 : half;
    }
    return expert < count && (expert == 0 || bounds[expert - 1] <= int(row - row % alignment));
  }
};

// The gradient of a row's weight is a pairwise sum. Kernels sum each kSumCols columns into the
// workspace, and a second pass completes the same tree.
constexpr int kSumCols = 32;

// Each matrix of the result has `parts` of `rows` x `cols`. Strides are in elements. What the
// forward row forms read comes first, to share one line of the constant cache.
struct Args {
  u32 rows, cols;
  u32 gate_stride, up_stride;
  const void *gate, *up;
  Side rowwise;  // with no format, `codes` is the result

  Side colwise;
  u32 padded_rows;  // the colwise side has zeros from `rows` to here
  const void* grad;
  u32 grad_stride;
  Layout layout;
  ScaleRule rule;
  Adjustments adjustments;

  u8* up_grad;               // with no format, the second part
  u8* recomputed;            // dense
  u32 result_stride;         // with no format
  u32 given_stride;          // from one matrix's given scale to the next
  const float* given_scale;  // NVFP4 may have none
  const float* row_weights;
  float *row_weights_grad, *workspace;  // both null if that gradient is not wanted
  Experts experts;
  u32 band;  // see Tile::even_band
  FastDivisor per_band;

  CAKE_INLINE u32 width(Form form) const { return form.parts() * cols; }
  CAKE_INLINE u32 height(Form form) const { return form.colwise ? padded_rows : rows; }
  CAKE_INLINE u32 matrices(Form form) const { return form.skip_padding ? experts.matrices() : 1; }
  CAKE_INLINE u32 sums_per_row() const { return ceil_div(cols, kSumCols); }
};

}  // namespace cake::gated_act
