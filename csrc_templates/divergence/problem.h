// What the kernels and the binding agree on.
#pragma once

#include "common/held_rows/row.h"

namespace cake::divergence {

enum class Kind { kKl, kReverseKl, kJsd, kTvd, kCosine };

CAKE_INLINE constexpr Kind kind_named(const char* name) {
  return look_up<Kind>("kind", name,
                       {{"kl", Kind::kKl},
                        {"reverse_kl", Kind::kReverseKl},
                        {"jsd", Kind::kJsd},
                        {"tvd", Kind::kTvd},
                        {"cosine", Kind::kCosine}});
}

// The terms of these kinds are not sums that can be normalized afterwards.
CAKE_INLINE constexpr bool has_second_pass(Kind kind) {
  return kind == Kind::kJsd || kind == Kind::kTvd;
}

CAKE_INLINE constexpr Dtype teacher_dtype_named(const char* name, Dtype student) {
  return same(name, "same") ? student : dtype_named(name);
}

struct Pair {
  float student, teacher;
};

// A logit x has the score y = tanh(x * tanh_scale) under a soft cap, and else y = x. Its
// probability is in proportion to 2^(y * exp2_scale).
struct Model {
  float tanh_scale;  // 0 without a cap
  float exp2_scale;
};

// What backward needs of a row.
struct Summary {
  Pair max;    // of the scores
  Pair norm;   // log2 of the sum of exponentials below that; for the cosine, 1 / length
  float mean;  // what the gradient is centred by; see formulas.h
};

// The inputs are the student's logits and the teacher's, and `out` is the student's gradient.
struct Args : held::RowArgs {
  const u8* mask;  // or null
  Model student, teacher;
  Pair mixture;  // 1 - beta and beta
  const float* upstream;
  float *divergence, *entropy;
  Summary* summary;

  CAKE_INLINE bool is_masked(u32 row) const { return mask && !mask[row]; }
  CAKE_INLINE u32 visible_cols(u32 row) const { return is_masked(row) ? 0 : cols; }
};

}  // namespace cake::divergence
