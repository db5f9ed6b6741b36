// What the kernels and the binding agree on, and the arithmetic that both devices share.
#pragma once

#include "common/rows/softmax.h"

namespace cake::cross_entropy {

enum class Stage { kStats, kFinish, kGrad, kFused, kRescale };

CAKE_INLINE constexpr Stage stage_named(const char* name) {
  using S = Stage;
  return look_up<Stage>("stage", name,
                        {{"stats", S::kStats},
                         {"finish", S::kFinish},
                         {"grad", S::kGrad},
                         {"fused", S::kFused},
                         {"rescale", S::kRescale}});
}

enum class Reduction { kNone, kMean, kSum };

// Of a row's part in one shard. z is a logit after its scale and cap.
struct alignas(16) Stats : Softmax {
  float target_logit;  // its z, or 0 if another shard has it
  float sum;           // of z

  // Label smoothing needs the mean of max - z. Where the sum of z cannot give it, that mean takes
  // the sum's place, and exp_sum is negated to say so. With class weights it always does, and is
  // the mean of weight * (max - z).
  CAKE_KERNEL_INLINE Stats centered(float mean) const {
    return {max, -exp_sum, target_logit, mean};
  }
  CAKE_KERNEL_INLINE bool is_centered() const { return bits_of(exp_sum) >> 31; }
  CAKE_KERNEL_INLINE float mean_distance(float cols) const {
    return is_centered() ? sum : max - sum / cols;
  }
};

// Follows a shard's rows of Stats when they are gathered.
struct alignas(16) Shard {
  i64 start;
  u32 width;
  float mean_weight;  // of its classes, for weighted label smoothing
};

struct Totals {
  float divisor;  // of the loss
  float vocabulary;
};

struct Args {
  u32 rows, cols;
  void* logits;
  i64 logits_stride;
  const i64* target;
  i64 ignore_index, vocab_start;
  float logit_scale, softcap, label_smoothing, z_loss;
  const float* class_weights;  // of the whole vocabulary
  const float* mean_weight;    // theirs, with label smoothing
  u32 weighted_classes;

  Stats* stats;
  u32 shards;  // 0 where there is one, with no Shard after it
  Reduction reduction;
  Softmax* softmax;  // of whole rows; a target out of range makes exp_sum NaN
  Totals* totals;    // for `fused` it may be null: then the divisor is 1
  float* loss;

  const float* upstream;  // null for 1
  u32 upstream_stride;    // 0 or 1
  u32 kept_runs;          // for `fused` on a GPU
  void* grad;
  i64 grad_stride;

  CAKE_INLINE bool is_ignored(u32 row) const { return target[row] == ignore_index; }
  CAKE_INLINE Shard& shard(u32 i) const {
    return reinterpret_cast<Shard&>(stats[i * (rows + 1ull) + rows]);
  }
};

constexpr int kRunBytes = 16, kFinishThreads = 1024;

// The most runs in one of a row's `count` slices, which are whole cache lines.
CAKE_INLINE u32 slice_runs(u32 runs, u32 count) {
  constexpr u32 kLine = 128 / kRunBytes;
  return ceil_div(runs, count * kLine) * kLine;
}

}  // namespace cake::cross_entropy
