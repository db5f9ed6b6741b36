// What the block-scaled GEMMs and their bindings agree on, for many tokens and for few.
#pragma once

#include "common/gemm/block_scales.h"
#include "common/gemm/grouped.h"

namespace cake::gemm {

enum class Fp8Stage { kLinear, kGateUp, kGatesGrad };

CAKE_INLINE constexpr Fp8Stage fp8_stage_named(const char* name) {
  using S = Fp8Stage;
  return look_up<S>(
      "stage", name,
      {{"linear", S::kLinear}, {"gate_up", S::kGateUp}, {"gates_grad", S::kGatesGrad}});
}

struct Fp8Form {
  Fp8Stage stage;
  bool grouped;
  Dtype dtype;

  CAKE_INLINE constexpr bool is_gate_up() const { return stage == Fp8Stage::kGateUp; }
  CAKE_INLINE constexpr bool gathers() const { return grouped && stage != Fp8Stage::kLinear; }
  CAKE_INLINE constexpr BLayout b_layout() const {
    return is_gate_up() ? BLayout::kPairNK : BLayout::kNK;
  }
};

// Rows of codes count in pairs, as `size.k` does. `mlp.depth` counts each code. A dense GEMM has
// no `order`.
struct Fp8Args : GroupedArgs {
  BlockScales scales;  // null for tokens or a result that are not codes
};

}  // namespace cake::gemm
