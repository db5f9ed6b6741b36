// What the kernel and the binding agree on.
#pragma once

#include "common/gemm/problem.h"
#include "common/projection.h"

namespace cake::gated_gemm {

// In backward, x is the MLP's gradient, weight[0] is down's, `projected` is read, and `out`, if it
// is wanted, is the activation again.
struct Args {
  gemm::Operands operands;
  Projection mlp;

  CAKE_INLINE gemm::Shape shape() const { return {mlp.tokens, mlp.features, mlp.depth}; }
};

CAKE_INLINE constexpr gemm::BLayout weight_layout(bool backward) {
  return backward ? gemm::BLayout::kKN : gemm::BLayout::kPairNK;
}

}  // namespace cake::gated_gemm
