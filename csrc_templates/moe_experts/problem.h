// What the kernels and the binding agree on.
#pragma once

#include "common/gemm/grouped.h"

namespace cake::moe_experts {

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

// For a weight's gradient, x is A, weight[0] is B, and `out` is the first expert's.
using Args = gemm::GroupedArgs;

}  // namespace cake::moe_experts
