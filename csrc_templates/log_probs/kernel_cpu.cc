// Log-probabilities on the CPU, with one row a task. The inner loops are written for the
// vectorizer.
#include <string.h>

#include "common/cpu_parallel.h"
#include "log_probs/formulas.h"

namespace cake::log_probs {
namespace {

constexpr u32 kBlockCols = 1024;  // each block has a partial, and those are merged

CAKE_INLINE float largest(const float* values, u32 count, float least) {
#pragma omp simd reduction(max : least)
  for (size_t i = 0; i < count; ++i) least = cake::max(least, values[i]);
  return least;
}

// `target` is its place in the block, if it is below `count`.
TokenPartial partial_of(const Element* block, u32 count, u32 first_class, u32 target,
                        const LogitTransform transform) {
  float logits[kBlockCols], y[kBlockCols];
  for (u32 i = 0; i < count; ++i) {
    logits[i] = widen<kDtype>(block[i]);
    y[i] = transform.y<kDtype, kCapped>(logits[i]);
  }
  TokenPartial partial = TokenPartial::empty();
  partial.max = largest(y, count, kLowest);

  if constexpr (kAllExtras) {
    float scaled[kBlockCols];
    for (u32 i = 0; i < count; ++i) scaled[i] = y[i] * partial.kSumScale;
    partial.sum = sum_pairwise(scaled, count);
    partial.best_logit = largest(logits, count, minus_infinity());
    u32 best = 0;
    while (best + 1 < count && logits[best] != partial.best_logit) ++best;
    partial.predicted = first_class + best;
  }

  if (target < count) partial.target = y[target], y[target] = minus_infinity();
  float exps[kBlockCols], exponents[kBlockCols], squares[kBlockCols];
  for (u32 i = 0; i < count; ++i) {
    const auto [exp, exponent] = transform.term(y[i], partial.max);
    exps[i] = exp, exponents[i] = exp * exponent, squares[i] = exp * exp;
  }
  partial.exp_sum = sum_pairwise(exps, count);
  partial.exponent_sum = sum_pairwise(exponents, count);
  if (kAllExtras) partial.square_sum = sum_pairwise(squares, count);
  return partial;
}

void stats(const Args& args, u32 row) {
  if (args.is_ignored(row)) return;
  const Element* const logits = row_of(args.logits, row);
  TokenPartial total = TokenPartial::empty();
  for (u32 first = 0; first < args.cols; first += kBlockCols) {
    const TokenPartial block =
        partial_of(logits + first, min(kBlockCols, args.cols - first), args.first_class + first,
                   target_col(args, row) - first, args.transform);
    total = total.merged<kAllExtras>(block, args.transform);
  }
  args.partials[row] = total;
}

void finish(const Args& args, u32 row) {
  TokenPartial total = TokenPartial::empty();
  if (!args.is_ignored(row)) {
    for (u32 part = 0; part < args.parts; ++part)
      total = total.merged<true>(args.partial(part, row), args.transform);
  }
  finish_row(args, row, total);
}

// The gradient may replace the logits.
void grad(const Args& args, u32 row) {
  const Element* const from = row_of(args.logits, row);
  Element* const to = row_of(args.grad, row);
  if (args.is_ignored(row)) {
    memset(to, 0, args.cols * sizeof(Element));
    return;
  }
  const LogitTransform transform = args.transform;
  const Gradient<kCapped> gradient = gradient_of(args, row);
  const size_t cols = args.cols;
#pragma omp simd
  for (size_t i = 0; i < cols; ++i)
    to[i] = narrow<kDtype>(gradient.of_rival(transform.y<kDtype, kCapped>(widen<kDtype>(from[i]))));
  if (const u32 target = target_col(args, row); target < cols)
    to[target] = narrow<kDtype>(gradient.of_target());
}

}  // namespace

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  const i64 elements = i64(args.rows) * (kStage == Stage::kFinish ? args.parts : args.cols);
  parallel_for(args.rows, may_use_threads && elements >= kLeastParallelElements, [&](i64 row) {
    if constexpr (kStage == Stage::kStats) stats(args, row);
    if constexpr (kStage == Stage::kFinish) finish(args, row);
    if constexpr (kStage == Stage::kGrad) grad(args, row);
  });
}

}  // namespace cake::log_probs
