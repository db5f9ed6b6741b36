// A row's results from its merged partials, and the program's constants, for both devices.
#pragma once

#ifndef __CUDACC__
#include <math.h>
#endif

#include "config.h"
#include "log_probs/problem.h"

namespace cake::log_probs {

constexpr Stage kStage = stage_named(config::stage);
constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr bool kCapped = config::capped, kAllExtras = config::all_extras;
using Element = Bits<kDtype>;

CAKE_KERNEL_INLINE Element* row_of(StridedRows rows, u32 row) {
  return rows.at<Element, false>(row, 0);
}

// The target's column in these logits, or one that they do not have.
CAKE_KERNEL_INLINE u32 target_col(const Args& args, u32 row) {
  return target_class(args.target[row]) - args.first_class;
}

CAKE_KERNEL_INLINE Gradient<kCapped> gradient_of(const Args& args, u32 row) {
  return {args.transform, args.softmax[row], args.log_probs_grad ? args.log_probs_grad[row] : 0,
          args.entropy_grad ? args.entropy_grad[row] : 0};
}

// The whole vocabulary, or 0 if the shards do not follow one another, which leaves no target in it.
CAKE_KERNEL_INLINE i64 vocabulary_of(const Args& args) {
  if (!args.has_shards) return args.cols;
  i64 end = 0;
#pragma unroll 1
  for (u32 part = 0; part < args.parts; ++part) {
    if (args.shard(part).start != end) return 0;
    end += args.shard(part).width;
  }
  return end;
}

// The target's term is 1 where it is the maximum, and the rivals' may then be far below a rounding.
CAKE_KERNEL_INLINE float log_of_sum(float target, float rivals) {
  return target == 1 ? log1pf(rivals) : logf(target + rivals);
}

struct RowResults {
  RowSoftmax softmax;
  float log_prob, entropy, mean_logit, log_sum_sq_probs;
  i64 predicted;
};

CAKE_KERNEL_INLINE RowResults results_of(const Args& args, u32 row, TokenPartial whole) {
  if (args.is_ignored(row)) return {{}, 0, 0, 0, 0, args.ignore_index};
  const i64 vocabulary = vocabulary_of(args);
  if (u64(args.target[row]) >= u64(vocabulary)) whole.exp_sum = float_from(0x7FC00000);

  const float scale = args.transform.scale();
  const auto [exp, exponent] = args.transform.term(whole.target, whole.max);
  const float log_sum = log_of_sum(exp, whole.exp_sum);
  const float mean_exponent = (whole.exponent_sum + exp * exponent) / (whole.exp_sum + exp);
  RowResults results{{whole.max, whole.target, whole.exp_sum, mean_exponent}};
  results.log_prob = (whole.target - whole.max) * scale - log_sum;
  results.entropy = log_sum - mean_exponent * float(1 / kLog2E);
  results.mean_logit = whole.sum / (vocabulary * whole.kSumScale) * scale;
  results.log_sum_sq_probs = log_of_sum(exp * exp, whole.square_sum) - 2 * log_sum;
  results.predicted = whole.predicted;
  return results;
}

CAKE_KERNEL_INLINE void finish_row(const Args& args, u32 row, TokenPartial whole) {
  if (args.merged) {
    args.merged[row] = whole;
    if (row == 0 && args.own_shard) *args.own_shard = {args.first_class, args.cols};
    return;
  }
  const RowResults found = results_of(args, row, whole);
  const Results& to = args.results;
  args.softmax[row] = found.softmax;
  to.log_probs[row] = found.log_prob;
  if (to.entropy) to.entropy[row] = found.entropy;
  if (to.predicted) to.predicted[row] = found.predicted;
  if (to.mean_logits) to.mean_logits[row] = found.mean_logit;
  if (to.log_sum_sq_probs) to.log_sum_sq_probs[row] = found.log_sum_sq_probs;
}

}  // namespace cake::log_probs
