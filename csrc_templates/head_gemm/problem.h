// What the kernel and the binding agree on.
#pragma once

#include "common/gemm/problem.h"
#include "common/projection.h"
#include "common/rows/token_stats.h"

namespace cake::head_gemm {

constexpr int kPartialCols = 256;

enum class Stage { kLogits, kPartials, kHiddenGrad, kWeightGrad };

CAKE_INLINE constexpr Stage stage_named(const char* name) {
  return look_up<Stage>("stage", name,
                        {{"logits", Stage::kLogits},
                         {"partials", Stage::kPartials},
                         {"hidden_grad", Stage::kHiddenGrad},
                         {"weight_grad", Stage::kWeightGrad}});
}

// The weight's gradient sums over the tokens, and so reads the logits' gradient as its transpose.
CAKE_INLINE constexpr gemm::Tiling with_layouts(Stage stage, gemm::Tiling tiling) {
  const bool is_gradient = stage == Stage::kHiddenGrad || stage == Stage::kWeightGrad;
  tiling.b_layout = is_gradient ? gemm::BLayout::kKN : gemm::BLayout::kNK;
  tiling.transposed_a = stage == Stage::kWeightGrad;
  return tiling;
}

struct Args {
  gemm::Operands operands;
  gemm::Shape size;  // if every row counted
  Rows a, b;

  // The rows that count come first in the batch. This call's begin at its row `first`.
  const int* counted;
  int first;

  const u16* bias;  // may be null
  // The result is in 16 bits, times any factor; or else in FP32, where it may be added.
  Rows out;
  const float* factor;
  float* sums;
  bool adds;
  const i64* tokens;  // for the gradient of hidden: each row's place among `token_count` in `sums`
  u32 token_count;

  const i64* target;
  u32 vocab_start;
  LogitTransform transform;
  TokenPartial* partials;

  CAKE_INLINE gemm::Shape shape() const { return size; }
};

}  // namespace cake::head_gemm
