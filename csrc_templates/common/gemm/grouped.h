// What grouped GEMMs and their bindings agree on. A group is an expert.
#pragma once

#include "common/gemm/problem.h"
#include "common/projection.h"
#include "common/rows/strided.h"

namespace cake::gemm {

constexpr u32 kMaxExperts = 4096;
// The activation's columns in each part of a routing weight's gradient.
constexpr u32 kWeightGradCols = 64;

// What moe_rows.sort has found. The functions keep within the tensors, whatever those hold.
struct Order {
  u32 experts, rows, tokens;
  const int *ends, *slots;
  FastDivisor per_token;

  CAKE_INLINE u32 end_of(u32 expert) const { return min<u32>(ends[expert], rows); }
  CAKE_INLINE u32 start_of(u32 expert) const { return expert ? end_of(expert - 1) : 0; }

  // From `end` on, a row has the slot after the last, and so the token after the last.
  CAKE_INLINE u32 slot_of(u32 row, u32 end) const {
    return row < end ? min<u32>(slots[row], rows) : rows;
  }
  CAKE_INLINE u32 token_of(u32 row, u32 end) const { return per_token.divide(slot_of(row, end)); }

  // Each expert may end in a strip of one row.
  CAKE_INLINE u64 most_strips(u32 strip_rows) const {
    const u32 used = min(experts, rows);
    return used + (rows - used) / strip_rows;
  }
};

// `mlp` is that of the first expert, with all the rows as its tokens.
struct GroupedArgs {
  Operands operands;
  Shape size;  // with all the rows
  Projection mlp;
  Order order;
  i64 expert_stride;  // of the weight, or of its gradient
  u32 bias_stride;
  u32* counter;          // for TileQueue
  const float* weights;  // of each slot
  float* weights_grad;   // each slot's parts

  CAKE_INLINE Shape shape() const { return size; }
};

}  // namespace cake::gemm
