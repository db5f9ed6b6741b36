// The loss and its gradient, for both devices. `Math` has exp and log, and its `Real` is a
// float or a pair of them.
#pragma once

#include "common/rows/soft_cap.h"
#include "config.h"
#include "cross_entropy/problem.h"

namespace cake::cross_entropy {

constexpr Stage kStage = stage_named(config::stage);
constexpr Dtype kDtype = dtype_named(config::dtype);
using Element = Bits<kDtype>;

CAKE_KERNEL_INLINE float not_a_number() { return float_from(0x7FC00000); }

CAKE_KERNEL_INLINE Element* row_of(void* rows, i64 stride, u32 row) {
  return static_cast<Element*>(rows) + row * stride;
}

// The target's column in this shard, or one that no row has.
CAKE_KERNEL_INLINE u32 target_col(const Args& args, u32 row) {
  const u64 col = u64(args.target[row]) - args.vocab_start;
  return col < args.cols ? col : 1u << 31;
}

CAKE_KERNEL_INLINE float upstream_of(const Args& args, u32 row) {
  return args.upstream ? args.upstream[row * args.upstream_stride] : 1;
}

// A target out of range has the weight 1, so that it spoils no row but its own.
CAKE_KERNEL_INLINE float weight_of(const Args& args, i64 target) {
  return config::weighted && u64(target) < args.weighted_classes ? args.class_weights[target] : 1;
}

// Only label smoothing needs the weight of a class that is not the target.
CAKE_KERNEL_INLINE bool smooths_by_weight(const Args& args) {
  return config::weighted && args.label_smoothing > 0;
}
CAKE_KERNEL_INLINE float smoothing_weight(const Args& args, u32 col) {
  return smooths_by_weight(args) ? args.class_weights[args.vocab_start + col] : 1;
}
CAKE_KERNEL_INLINE float mean_smoothing_weight(const Args& args) {
  return smooths_by_weight(args) ? *args.mean_weight : 1;
}

// From a logit to z.
template <class Math>
class Transform {
 public:
  using Real = typename Math::Real;
  struct Point {
    Real z, slope;  // the latter without logit_scale
  };

  CAKE_KERNEL_INLINE explicit Transform(const Args& args)
      : scale_(config::capped ? args.logit_scale / args.softcap : args.logit_scale),
        cap_(args.softcap) {}

  CAKE_KERNEL_INLINE Point operator()(Real logit) const {
    if (!config::capped) return {logit * scale_, 1};
    const Real t = scaled_tanh<kDtype>(logit, scale_);
    return {cap_ * t, fused_multiply_add(t * -1.0f, t, 1.0f)};
  }

 private:
  float scale_, cap_;
};

template <class Math>
CAKE_KERNEL_INLINE Stats merge(Stats a, Stats b) {
  return {a.merged<Math>(b), a.target_logit + b.target_logit, a.sum + b.sum};
}

// Whether the sum of z has overflowed, or max - mean(z) would lose ten bits or more to
// cancellation, as in a row that is all masked with the lowest float. The row is then read again,
// as it is for class weights, which that sum lacks.
CAKE_KERNEL_INLINE bool needs_centering(const Args& args, u32 row, Stats stats) {
  if (args.label_smoothing == 0) return false;
  const float cols = args.cols;
  const bool is_accurate = fabsf(stats.sum) <= 1024 * (stats.max * cols - stats.sum + cols);
  const bool will_do = !config::weighted && is_accurate && fabsf(stats.sum) <= -kLowest;
  return !will_do && !args.is_ignored(row) && args.cols > 0;
}

// The gradient of one row that is not ignored.
template <class Math>
class Gradient {
 public:
  using Real = typename Math::Real;

  CAKE_KERNEL_INLINE Gradient(const Args& args, u32 row, Softmax softmax, Totals totals)
      : args_(args), transform_(args), max_(softmax.max) {
    const float factor = upstream_of(args, row) / totals.divisor * args.logit_scale;
    const float log_sum = softmax.max + Math::log(softmax.exp_sum);
    exp_factor_ = factor * (1 + 2 * args.z_loss * log_sum) / softmax.exp_sum;
    other_offset_ = factor * -args.label_smoothing / totals.vocabulary;
    target_offset_ = other_offset_ - factor * (1 - args.label_smoothing);
    if (config::weighted) {
      const float weight = weight_of(args, args.target[row]), smoothing = args.label_smoothing;
      const float of_log_sum = weight * (1 - smoothing + 2 * args.z_loss * log_sum) +
                               smoothing * mean_smoothing_weight(args);
      exp_factor_ = factor * of_log_sum / softmax.exp_sum;
      target_offset_ *= weight;
    }
  }

  CAKE_KERNEL_INLINE float offset(u32 col, bool is_target) const {
    return is_target ? target_offset_ : other_offset_ * smoothing_weight(args_, col);
  }

  CAKE_KERNEL_INLINE Real operator()(Real logit, Real offset) const {
    const auto [z, slope] = transform_(logit);
    return fused_multiply_add(Math::exp(z - max_), exp_factor_, offset) * slope;
  }

 private:
  const Args& args_;
  Transform<Math> transform_;
  float max_, exp_factor_, other_offset_, target_offset_;
};

// For `fused`, which has the whole row.
template <class Math>
CAKE_KERNEL_INLINE Gradient<Math> gradient_from(const Args& args, u32 row, Stats stats) {
  const float exp_sum = target_col(args, row) < args.cols ? stats.exp_sum : not_a_number();
  return {
      args, row, {stats.max, exp_sum}, {args.totals ? args.totals->divisor : 1, float(args.cols)}};
}

// The whole vocabulary, or 0 if the shards do not follow one another or the class weights are not
// as many, which leaves no target in it.
CAKE_KERNEL_INLINE i64 vocabulary_of(const Args& args) {
  i64 end = args.shards ? 0 : args.cols;
#pragma unroll 1
  for (u32 i = 0; i < args.shards; ++i) {
    if (args.shard(i).start != end) return 0;
    end += args.shard(i).width;
  }
  return config::weighted && end != args.weighted_classes ? 0 : end;
}

// The mean of max - z over a row's shards, without their sum of z.
CAKE_KERNEL_INLINE float mean_distance_by_shards(const Args& args, u32 row, float max,
                                                 i64 vocabulary) {
  float mean = 0;
#pragma unroll 1
  for (u32 i = 0; i < cake::max(args.shards, 1u); ++i) {
    const Stats part = args.stats[i * (args.rows + 1ull) + row];
    const float cols = args.shards ? args.shard(i).width : vocabulary;
    const float weight = config::weighted && args.shards ? args.shard(i).mean_weight : 1;
    if (cols > 0)
      mean += cols / float(vocabulary) * (weight * (max - part.max) + part.mean_distance(cols));
  }
  return mean;
}

// Writes what backward needs of a row, and returns its loss. `stats` are the first shard's.
template <class Math>
CAKE_KERNEL_INLINE float finish_row(const Args& args, u32 row, Stats stats, i64 target,
                                    i64 vocabulary) {
  bool any_centered = stats.is_centered();
  stats.exp_sum = fabsf(stats.exp_sum);
#pragma unroll 1
  for (u32 i = 1; i < args.shards; ++i) {
    Stats part = args.stats[i * (args.rows + 1ull) + row];
    any_centered |= part.is_centered();
    part.exp_sum = fabsf(part.exp_sum);
    stats = merge<Math>(stats, part);
  }
  if (u64(target) >= u64(vocabulary)) stats.exp_sum = not_a_number();
  args.softmax[row] = {stats.max, stats.exp_sum};

  // A term with no weight is left out, since a masked logit makes it infinite.
  const float log_sum = Math::log(stats.exp_sum), smoothing = args.label_smoothing;
  const float weight = weight_of(args, target);
  float loss = weight * (1 - smoothing) * (stats.max - stats.target_logit + log_sum);
  if (smoothing > 0) {
    const float distance = any_centered ? mean_distance_by_shards(args, row, stats.max, vocabulary)
                                        : stats.mean_distance(vocabulary);
    loss += smoothing * (distance + mean_smoothing_weight(args) * log_sum);
  }
  if (args.z_loss > 0) loss += weight * args.z_loss * (stats.max + log_sum) * (stats.max + log_sum);
  if (target == args.ignore_index) loss = 0;
  if (args.reduction == Reduction::kNone) args.loss[row] = loss;
  return loss;
}

// What a row adds to the mean's divisor.
CAKE_KERNEL_INLINE float count_of(const Args& args, i64 target) {
  return target == args.ignore_index ? 0 : weight_of(args, target);
}

CAKE_KERNEL_INLINE void finish_all(const Args& args, double loss, double counted, i64 vocabulary) {
  const float divisor = args.reduction == Reduction::kMean ? counted : 1;
  *args.totals = {divisor, float(vocabulary)};
  if (args.stats && args.reduction != Reduction::kNone) *args.loss = float(loss) / divisor;
}

}  // namespace cake::cross_entropy
