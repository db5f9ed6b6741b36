// What the kernels and the binding agree on.
#pragma once

#include "common/gemm/problem.h"
#include "common/projection.h"
#include "common/rows/strided.h"

namespace cake::moe_experts {

constexpr u32 kMaxExperts = 4096;
constexpr u32 kWeightGradCols =
    64;  // of the activation, in each part of a routing weight's gradient

enum class Stage { kGateUp, kDown, kGatesGrad, kXGrad, kGateUpWeightGrad, kDownWeightGrad };

CAKE_INLINE constexpr Stage stage_named(const char* name) {
  return look_up<Stage>("stage", name,
                        {{"gate_up", Stage::kGateUp},
                         {"down", Stage::kDown},
                         {"gates_grad", Stage::kGatesGrad},
                         {"x_grad", Stage::kXGrad},
                         {"gate_up_weight_grad", Stage::kGateUpWeightGrad},
                         {"down_weight_grad", Stage::kDownWeightGrad}});
}

struct Form {
  Stage stage;
  Dtype dtype;
  bool transposed, gated, interleaved;

  CAKE_INLINE constexpr Gates gates() const {
    return !gated ? Gates::kNone : interleaved ? Gates::kInterleaved : Gates::kHalves;
  }

  // These sum over an expert's rows. Their result is [hidden, features], or its transpose.
  CAKE_INLINE constexpr bool makes_weight_grad() const {
    return stage == Stage::kGateUpWeightGrad || stage == Stage::kDownWeightGrad;
  }
  CAKE_INLINE constexpr bool stores_transpose() const {
    return (stage == Stage::kGateUpWeightGrad) != transposed;
  }

  // Whether A is in the tokens' order, or else in the experts'.
  CAKE_INLINE constexpr bool gathers() const {
    return stage != Stage::kDown && stage != Stage::kXGrad;
  }

  CAKE_INLINE constexpr gemm::BLayout b_layout() const {
    using gemm::BLayout;
    const bool is_forward = stage == Stage::kGateUp || stage == Stage::kDown;
    const bool is_kn = makes_weight_grad() || is_forward == transposed;
    if (stage == Stage::kGateUp && gates() == Gates::kHalves)
      return is_kn ? BLayout::kPairKN : BLayout::kPairNK;
    return is_kn ? BLayout::kKN : BLayout::kNK;
  }
};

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
};

// `mlp` is that of the first expert, with all the rows as its tokens. For a weight's gradient, x is
// A, weight[0] is B, and `out` is the first expert's.
struct Args {
  gemm::Operands operands;
  gemm::Shape size;  // with all the rows
  Projection mlp;
  Order order;
  i64 expert_stride;  // of the weight, or of its gradient
  u32 bias_stride;
  u32* counter;          // for TileQueue
  const float* weights;  // of each slot
  float* weights_grad;   // each slot's parts

  CAKE_INLINE gemm::Shape shape() const { return size; }
};

}  // namespace cake::moe_experts
