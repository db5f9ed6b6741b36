// What the binding tells the kernels.
#pragma once

#include "common/rows/strided.h"

namespace cake::softmax {

enum class Kind { kSoftmax, kLog, kSparse };

CAKE_INLINE constexpr Kind kind_named(const char* name) {
  return look_up<Kind>(
      "kind", name, {{"softmax", Kind::kSoftmax}, {"log", Kind::kLog}, {"sparse", Kind::kSparse}});
}

constexpr int kChunkBytes = 16;
constexpr int kMaxCtas = 16;  // in a cluster

// What the first load needs comes first, in one line of the constant cache.
struct Args {
  u32 rows, cols;
  u32 queries;  // the rows of a causal matrix, of which the last sees every column; or else 1
  FastDivisor per_matrix;
  u32 first_evicted_row;  // from it on, a GPU's loads have an evict-first hint
  StridedRows inputs[2];  // x, or in backward the result and its gradient
  StridedRows out;

  // The scale is sign * magnitude. The magnitude is above zero, so that infinities stay infinite.
  float scale, sign, magnitude;

  // For a GPU.
  u32 log2_ctas;    // of the cluster that holds a row
  u32 kept_chunks;  // of each input, by each thread, in shared memory
  u32 rows_ahead;   // how far ahead the L2 is asked for a row, unless 0

  // The columns of a row that are not masked.
  CAKE_INLINE u32 visible_cols(u32 row) const {
    const u32 next_matrix = (per_matrix.divide(row) + 1) * queries;
    return cols - (next_matrix - 1 - row);
  }
};

}  // namespace cake::softmax
