// Cross-entropy on the CPU, with one row a task. The inner loops are written for the vectorizer.
#include <math.h>
#include <string.h>

#include "common/cpu_math.h"
#include "common/cpu_parallel.h"
#include "cross_entropy/formulas.h"

namespace cake::cross_entropy {
namespace {

constexpr u32 kBlockCols = 1024;  // sums are made in blocks, and then added

using Math = CpuMath<kDtype>;

Stats stats_of(const Args& args, u32 row) {
  Stats stats{kLowest};
  if (args.is_ignored(row)) return stats;
  const Element* const logits = row_of(args.logits, args.logits_stride, row);
  const Transform<Math> transform(args);
  for (u32 first = 0; first < args.cols; first += kBlockCols) {
    const int count = min(kBlockCols, args.cols - first);
    float z[kBlockCols], exps[kBlockCols], max = stats.max;
    for (int i = 0; i < count; ++i) z[i] = transform(widen<kDtype>(logits[first + i])).z;
#pragma omp simd reduction(max : max)
    for (int i = 0; i < count; ++i) max = cake::max(max, z[i]);
    for (int i = 0; i < count; ++i) exps[i] = Math::exp(z[i] - max);
    stats = merge<Math>(stats, {max, sum_pairwise(exps, count), 0, sum_pairwise(z, count)});
  }
  if (const u32 col = target_col(args, row); col < args.cols) {
    stats.target_logit = transform(widen<kDtype>(logits[col])).z;
  }
  return stats;
}

float mean_distance(const Args& args, u32 row, float max) {
  const Element* const logits = row_of(args.logits, args.logits_stride, row);
  const Transform<Math> transform(args);
  double sum = 0;
  for (u32 col = 0; col < args.cols; ++col)
    sum += double(max - transform(widen<kDtype>(logits[col])).z) * smoothing_weight(args, col);
  return sum / args.cols;
}

// The gradient may replace the logits.
template <class Function>
void map_row(const Args& args, u32 row, Function function) {
  const Element* const from = row_of(args.logits, args.logits_stride, row);
  Element* const to = row_of(args.grad, args.grad_stride, row);
#pragma omp simd
  for (size_t i = 0; i < args.cols; ++i)
    to[i] = narrow<kDtype>(function(i, widen<kDtype>(from[i])));
}

void write_gradient(const Args& args, u32 row, const Gradient<Math> gradient) {
  Element* const to = row_of(args.grad, args.grad_stride, row);
  if (args.is_ignored(row)) {
    memset(to, 0, args.cols * sizeof(Element));
    return;
  }
  const u32 target = target_col(args, row);
  const float logit =
      target < args.cols ? widen<kDtype>(row_of(args.logits, args.logits_stride, row)[target]) : 0;
  map_row(args, row,
          [=](u32 col, float each) { return gradient(each, gradient.offset(col, false)); });
  if (target < args.cols)
    to[target] = narrow<kDtype>(gradient(logit, gradient.offset(target, true)));
}

void run_row(const Args& args, u32 row) {
  if constexpr (kStage == Stage::kGrad) {
    write_gradient(args, row, {args, row, args.softmax[row], *args.totals});
  } else if constexpr (kStage == Stage::kRescale) {
    const float factor = upstream_of(args, row);
    if (factor != 1 && !args.is_ignored(row))
      map_row(args, row, [=](u32, float each) { return each * factor; });
  } else {
    const Stats stats = args.stats[row] = stats_of(args, row);
    if (needs_centering(args, row, stats))
      args.stats[row] = stats.centered(mean_distance(args, row, stats.max));
    if (kStage == Stage::kFused) write_gradient(args, row, gradient_from<Math>(args, row, stats));
  }
}

void finish(const Args& args) {
  const IeeeArithmetic ieee;
  const i64 vocabulary = vocabulary_of(args);
  double loss = 0, counted = 0;
  for (u32 row = 0; row < args.rows; ++row) {
    counted += count_of(args, args.target[row]);
    if (args.stats)
      loss += finish_row<Math>(args, row, args.stats[row], args.target[row], vocabulary);
  }
  finish_all(args, loss, counted, vocabulary);
}

}  // namespace

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  if (kStage == Stage::kFinish) return finish(args);
  if (args.shards) args.shard(0) = {args.vocab_start, args.cols};
  const bool use_threads = may_use_threads && i64(args.rows) * args.cols >= kLeastParallelElements;
  parallel_for(args.rows, use_threads, [&](i64 row) { run_row(args, row); });
}

}  // namespace cake::cross_entropy
