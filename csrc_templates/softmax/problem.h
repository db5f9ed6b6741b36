// What the binding tells the kernels.
#pragma once

#include "common/held_rows/row.h"

namespace cake::softmax {

enum class Kind { kSoftmax, kLog, kSparse };

CAKE_INLINE constexpr Kind kind_named(const char* name) {
  return look_up<Kind>(
      "kind", name, {{"softmax", Kind::kSoftmax}, {"log", Kind::kLog}, {"sparse", Kind::kSparse}});
}

struct CausalMask {
  u32 queries;  // the rows of a causal matrix, of which the last sees every column; or else 1
  FastDivisor per_matrix;
};

// The inputs are x, or in backward the result and its gradient. The mask comes first, so that all
// that the first load needs is in one line of the constant cache.
struct Args : CausalMask, held::RowArgs {
  // The scale is sign * magnitude. The magnitude is above zero, so that infinities stay infinite.
  float scale, sign, magnitude;

  // The columns of a row that are not masked.
  CAKE_INLINE u32 visible_cols(u32 row) const {
    const u32 next_matrix = (per_matrix.divide(row) + 1) * queries;
    return cols - (next_matrix - 1 - row);
  }
};

}  // namespace cake::softmax
